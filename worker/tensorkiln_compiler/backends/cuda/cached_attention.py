"""Attention over a cache, by `kernels/cached_attention.cu`."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import Printer
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.source import CudaSource
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.cache import CachedAttention, cache_operands
from tensorkiln_compiler.schedules.candidate import Settings

# The columns that one thread takes.
_PIECE = 8


def accepts_depths(*depths: int) -> bool:
    return all(depth % _PIECE == 0 and 0 < depth <= 32 * _PIECE for depth in depths)


class CudaCachedAttention(TemplateRule):
    source = "cuda.cached_attention"
    operators = (CachedAttention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        # Only one, as the tuner's made-up edges would say nothing of a real context.
        return [{"threads": 256}]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        assert isinstance(anchor.operator, CachedAttention)
        query, key, value, first, end = cache_operands(anchor)
        dots, scores = (anchor.roles[role].body.buffer for role in ("dots", "scores"))
        _, heads, queries, keys = map(extents.plain, scores.shape)
        _, shared, room, key_depth = map(extents.plain, key.shape)
        depth, threads = extents.plain(value.shape[3]), settings["threads"]
        lanes = 1 << (max(key_depth, depth) // _PIECE - 1).bit_length()
        source = CudaSource(kernel, anchor.result, 1)
        source.operands(key=key, value=value)
        for name, buffer in (("query", query), ("first", first), ("end", end)):
            source.members(f"INLINE auto {name}() const {{ return {source.names[buffer]}; }}")
        source.constants(HEADS=heads, GROUP=heads // shared, ROOM=room)
        source.constants(KEY_DEPTH=key_depth, DEPTH=depth, PIECE=_PIECE, LANES=lanes)
        safe = anchor.operator.safe
        source.constants(THREADS=threads, SAFE=bool(safe), HIDES_NAN=safe is True)
        source.sizes(queries=queries, keys=keys)
        place = [tirx.Var(name, "int64") for name in ("head", "query", "key")]
        names = source.names | {var: var.name for var in place}
        printer = Printer(kernel, names, lambda buffer, *_: "dot" if buffer.same_as(dots) else None)
        score = printer.element(scores, [0, *place])
        source.members(
            "INLINE float score(int head, int query, int key, float dot) const {",
            *printer.statements,
            f"return {score};",
            "}",
        )
        shared_bytes = 4 * (threads // lanes) * (depth + 2) + 16
        blocks = extents.product([heads, queries])
        return source.launch("cached_attention", target, blocks, threads, shared_bytes)
