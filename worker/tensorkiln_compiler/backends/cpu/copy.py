"""A reshape that must copy, as of a returned input. Its loops would work out every index."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import Code, least, load, parts, shape_of
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.candidate import Settings

_PIECE = 4096


class Copy:
    source = "cpu.copy"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if [block.name_hint for block in kernel.blocks] != ["T_reshape"]:
            return []
        is_plain = [str(buffer.dtype) in ("float32", "int32", "int64") for buffer in kernel.buffers]
        return [{}] if is_plain == [True, True] else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        (source, result), machine, code = kernel.buffers, Machine.of(target), Code()
        size, parallel = (
            extents.product(shape_of(result)),
            machine.is_worth_threads(kernel, 4 * kernel.flops),
        )
        with code.loop(parts(size, _PIECE), parallel=parallel) as piece:
            first = piece * _PIECE
            for step, _ in code.strips(code.keep(least(size - first, _PIECE)), machine.lanes):
                code.store(result, first + step, load(source, first + step))
        return code.finish(kernel.func)
