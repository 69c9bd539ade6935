"""exp, sin and their like over tensors of one shape, whose rows fill no whole number of vectors.

The tensors are taken as flat, so that only the very last elements are left over.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import s_tir, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    load,
    quotient,
    remainder,
    shape_of,
    unravel,
)
from tensorkiln_compiler.backends.cpu.epilogue import Elementwise
from tensorkiln_compiler.backends.cpu.functions import calls_functions
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import branches, is_spatial, loads
from tensorkiln_compiler.schedules.candidate import Settings

# Each step of a function waits for the one before it, so several vectors go together.
_VECTORS = 4


class FlatFunctions:
    source = "cpu.flat_functions"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not calls_functions(kernel.func.body) or len(kernel.written & {*kernel.buffers}) != 1:
            return []
        shape, lanes = shape_of(kernel.buffers[-1]), Machine.of(target).lanes
        if not shape or (extents.is_static(shape[-1]) and shape[-1] % lanes == 0):
            return []
        if any(str(buffer.dtype) != "float32" for buffer in kernel.buffers):
            return []
        is_flat = all(_is_flat(block, shape) for block in kernel.blocks)
        return [{}] if is_flat and not all(map(_is_scalar, kernel.buffers[:-1])) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        machine, code, result = Machine.of(target), Code(), kernel.buffers[-1]
        source, shape = (
            next(each for each in kernel.buffers if not _is_scalar(each)),
            shape_of(result),
        )
        blocks, size = Elementwise(kernel, source), extents.product(shape)
        parallel = machine.is_worth_threads(kernel, 16 * kernel.size(size))
        width = _VECTORS * machine.lanes
        whole = quotient(size, width)

        def store(at: Value) -> None:
            code.store(
                result, at, blocks.evaluate(result, unravel(at, shape), at, load(source, at))
            )

        with code.loop(whole, parallel=parallel) as strip, code.lanes(width) as lane:
            store(strip * width + lane)
        for step, _ in code.strips(remainder(size, width), machine.lanes):
            store(whole * width + step)
        return code.finish(kernel.func)


def _is_scalar(buffer: Buffer) -> bool:
    return all(map(extents.is_one, buffer.shape))


def _is_flat(block: s_tir.SBlock, shape: Sequence[extents.Extent]) -> bool:
    """Whether it reads only scalars, and each tensor at the element that it writes."""
    if not is_spatial(block) or not isinstance(block.body, tirx.BufferStore):
        return False
    store, axes = block.body, [axis.var for axis in block.iter_vars]
    used = [(store.buffer, store.indices), *((x.source, x.indices) for x in loads(store.value))]
    return not branches(store.value) and all(
        _is_scalar(buffer)
        or (extents.same_shape(buffer.shape, shape) and extents.same_shape(indices, axes))
        for buffer, indices in used
    )
