"""Fused attention in 16 bits, by `kernels/attention.cu`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, shared_limit
from tensorkiln_compiler.backends.cuda.scores import add_scores
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    oldest_architecture,
    widest_vector,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention
from tensorkiln_compiler.schedules.candidate import Settings


def accepts(target: Target, dtype: str, depth: int) -> bool:
    fits = depth % 8 == 0 and 0 < depth <= 128
    return fits and dtype in HALVES and oldest_architecture(target) >= 80


class FlashAttention(TemplateRule):
    source = "cuda.attention"
    operators = (Attention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        operator, buffers = operands_of(anchor)
        if not is_aligned(kernel, anchor, 8) or not accepts(
            target, str(buffers[0].dtype), operator.depth
        ):
            return []
        batches, queries = map(kernel.size, anchor.result.shape[:2])
        keys = buffers[1].shape[-2]
        # Few blocks finish soonest when small; many share their loads best when large.
        tiles = batches * operator.heads * -(-queries // 64)
        warps = (2, 4, 1) if tiles < multiprocessors(target) // 4 else (4, 8, 2)
        return [
            {"warps": count, "keys": step}
            for step, count in itertools.product((64, 128, 32), warps)
            if _shared_bytes(operator.depth, keys, count, step) <= shared_limit(target)
        ]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, buffers = operands_of(anchor)
        warps, step = settings["warps"], settings["keys"]
        (batches, queries, _), keys = anchor.result.shape, extents.plain(buffers[1].shape[-2])
        source = attention_source(kernel, anchor, widest_vector(kernel, operator.depth), step)
        source.constants(WARPS=warps)
        add_scores(source, anchor, 2)
        tiles = extents.ceil_div(extents.plain(queries), 16 * warps)
        blocks = extents.product([batches, operator.heads, tiles])
        shared = _shared_bytes(operator.depth, keys, warps, step)
        return source.launch("attention", target, blocks, 32 * warps, shared)


def operands_of(anchor: Anchor) -> tuple[Attention, list[tirx.Var]]:
    assert isinstance(anchor.operator, Attention)
    return anchor.operator, [*anchor.operands("dots"), anchor.operands("mixed")[1]]


def is_aligned(kernel: FusedKernel, anchor: Anchor, count: int) -> bool:
    """Whether every row of Q, K and V starts at a multiple of so many elements."""
    operator, buffers = operands_of(anchor)
    return all(
        extents.is_static(buffer.shape[-1])
        and kernel.size(buffer.shape[-1]) % count == first % count == 0
        for buffer, (_, first) in zip(buffers, operator.sources, strict=True)
    )


def attention_source(kernel: FusedKernel, anchor: Anchor, vector: int, step: int) -> CudaSource:
    """It knows where Q, K and V lie, for a kernel that takes `step` keys at a time."""
    operator, buffers = operands_of(anchor)
    (batches, queries, _), keys = anchor.result.shape, extents.plain(buffers[1].shape[-2])
    source, roles = CudaSource(kernel, [anchor.result], vector), ("query", "key", "value")
    source.operands(**dict(zip(roles, buffers, strict=True)))
    for role, buffer, (_, first) in zip(roles, buffers, operator.sources, strict=True):
        stride = extents.plain(buffer.shape[-1])
        length = "queries()" if role == "query" else "keys()"
        place = f"(batch * {length} + position) * {stride} + {first} + head * DEPTH"
        if len(buffer.shape) == 4:
            own = extents.plain(buffer.shape[1])
            head = f"batch * {own} + head / {operator.heads // own}"
            place = f"(({head}) * {length} + position) * DEPTH"
        source.constants(**{f"{role.upper()}_STRIDE": stride})
        source.members(
            f"INLINE auto {role}_at(Index batch, int head, int position) const {{",
            f"  return {role}() + {place};",
            "}",
        )
    is_whole = extents.is_static(keys) and keys % step == 0
    source.constants(HEADS=operator.heads, DEPTH=operator.depth, KEYS=step, WHOLE_TILES=is_whole)
    source.sizes(batches=batches, queries=queries, keys=keys)
    return source


def _shared_bytes(depth: int, keys: extents.Extent, warps: int, step: int) -> int:
    padded = -(-depth // 16) * 16
    buffers = 1 if extents.is_static(keys) and extents.plain(keys) <= step else 2
    loading = (16 * warps + buffers * 2 * step) * (2 * padded + 16)
    return max(loading, 16 * warps * (padded + 8) * 4) + 16
