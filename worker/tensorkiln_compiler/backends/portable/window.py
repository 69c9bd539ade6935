"""Short reductions with many results, such as pooling and depthwise convolution: a thread each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.portable.writer import Writer
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Depthwise, Pool
from tensorkiln_compiler.schedules.candidate import Settings

_LONGEST = 64


class ShortReduction:
    source = "portable.short_reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        reductions = [block for block in kernel.blocks if block.init is not None]
        if len(reductions) != 1 or not isinstance(reductions[0].body, tirx.BufferStore):
            return []
        axes, anchor = reductions[0].iter_vars, find_anchor(kernel)
        kinds = [axis.iter_type == tirx.IterVar.CommReduce for axis in axes]
        lengths = [
            extents.plain(x.dom.extent)
            for x, is_reduced in zip(axes, kinds, strict=True)
            if is_reduced
        ]
        # Its other axes must be those of its result, and each reduced one must start at zero.
        own = [axis.var for axis in axes[: len(axes) - len(lengths)]]
        stored = reductions[0].body.indices
        is_plain = len(own) == len(stored) and all(map(tirx.Var.same_as, own, stored))
        starts_at_zero = all(extents.equal(axis.dom.min, 0) for axis in axes)
        if not (is_plain and starts_at_zero and extents.is_static(*lengths)):
            return []
        if math.prod(lengths) > _LONGEST and not (
            anchor and isinstance(anchor.operator, Depthwise | Pool)
        ):
            return []
        most = int(target.resolved["max_num_threads"])
        return [{"threads": count} for count in dict.fromkeys(min(n, most) for n in (128, 256, 64))]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        code = Writer(kernel)
        block = code.reduction
        reduced = [x for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
        with code.each_result(settings["threads"]) as (position, element):
            total = code.array(1, str(code.result.dtype))
            so_far = code.load(total, 0)
            code.store(total, 0, code.evaluate(block, block.init.value, element, so_far))
            with ExitStack() as loops:
                taps = [loops.enter_context(code.loop(axis.dom.extent)) for axis in reduced]
                code.store(total, 0, code.evaluate(block, block.body.value, element + taps, so_far))
            code.store_result(position, element, so_far)
        return code.finish()
