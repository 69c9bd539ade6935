"""Fused attention in fp32, by `kernels/fma_attention.cu`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.attention import attention_source, is_aligned, operands_of
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, shared_limit
from tensorkiln_compiler.backends.cuda.scores import add_scores
from tensorkiln_compiler.backends.cuda.source import multiprocessors, widest_vector
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention, ScoreStep
from tensorkiln_compiler.schedules.candidate import Settings

_FEW_KEYS, _MANY_QUERIES = 256, 2048
# Queries for each multiprocessor.
_BUSY, _VERY_BUSY = 128, 480


def suits_fmas(dtype: str, depth: int, scores: Sequence[Extent]) -> bool:
    """A warp walks through all the keys, so few queries over many keys are better left apart."""
    *rows, keys = scores
    known = math.prod(extents.plain(size) for size in rows if extents.is_static(size))
    is_short = extents.is_static(keys) and extents.plain(keys) <= _FEW_KEYS
    is_busy = is_short or known >= _MANY_QUERIES or extents.equal(rows[-1], keys)
    return dtype == "float32" and depth % 4 == 0 and 0 < depth <= 128 and is_busy


class FmaAttention(TemplateRule):
    source = "cuda.fma_attention"
    operators = (Attention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        operator, buffers = operands_of(anchor)
        if str(buffers[0].dtype) != "float32" or not is_aligned(kernel, anchor, 4):
            return []
        batches, queries = map(kernel.size, anchor.result.shape[:2])
        load = batches * operator.heads * queries / multiprocessors(target)
        # More queries for a lane take fewer reads of shared memory, but leave fewer warps.
        most = 8 if operator.depth <= 64 else 4
        wanted = 2 if load < _BUSY else 4 if load < _VERY_BUSY else 8
        best = min(wanted, most, extents.power_below(max(queries // 12, 1)))
        counts = sorted((n for n in (1, 2, 4, 8) if n <= most), key=lambda n: abs(n - best))
        return [
            {"rows": rows, "warps": warps, "keys": step}
            for warps, rows in itertools.product((4, 2), counts)
            for step in ((64, 32) if rows <= 2 else (32, 64))
            if _shared_bytes(operator.depth, 4 * rows * warps, step) <= shared_limit(target)
        ]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, (batches, queries, _) = operands_of(anchor)[0], anchor.result.shape
        rows, warps, step = settings["rows"], settings["warps"], settings["keys"]
        source = attention_source(
            kernel, anchor, min(widest_vector(kernel, operator.depth), 4), step
        )
        source.constants(ROWS=rows, WARPS=warps, MAY_HIDE=_may_hide(operator.steps))
        add_scores(source, anchor, step // 8)
        tiles = extents.ceil_div(extents.plain(queries), 4 * rows * warps)
        blocks = extents.product([batches, operator.heads, tiles])
        shared = _shared_bytes(operator.depth, 4 * rows * warps, step)
        return source.launch("fma_attention", target, blocks, 32 * warps, shared)


def _may_hide(steps: Sequence[ScoreStep]) -> bool:
    """Whether a score that is minus infinity for a dot product of zero is so for any other."""
    return not any(op == "divide" and operands[1] is None for op, operands in steps)


def _shared_bytes(depth: int, queries: int, step: int) -> int:
    return 4 * ((queries + 2 * step) * (depth // 4 | 1) * 4 + queries * (step + 4)) + 16
