"""Attention over a cache: a token by `kernels/cached_attention.cu`, a prompt on tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.scores import add_scores
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    oldest_architecture,
    widest_vector,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, only_if
from tensorkiln_compiler.backends.cuda.span_attention import (
    AttentionProblem,
    add_spans,
    has_span_attention,
)
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.cache import CachedAttention, cache_operands
from tensorkiln_compiler.operators.spans import Heads
from tensorkiln_compiler.schedules.candidate import Settings

# The columns that one thread takes.
_PIECE = 8
# With more queries, tensor cores are faster. They are set up for a part of a prompt.
_FEW_QUERIES, _MANY_QUERIES = 4, 256
_LEAST_ROWS_OF_A_PART = 64


def accepts_depths(*depths: int) -> bool:
    return all(depth % _PIECE == 0 and 0 < depth <= 32 * _PIECE for depth in depths)


class CudaCachedAttention(TemplateRule):
    source = "cuda.cached_attention"
    operators = (CachedAttention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        # Only one, as the tuner's made-up edges would say nothing of a real context.
        return [{"threads": 256}]

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        problem, few = _problem(anchor), self.launch(kernel, anchor, target, settings)
        dtype, *others = {str(buffer.dtype) for buffer in problem.buffers}
        if others or not has_span_attention(target, dtype, *(h.depth for h in problem.heads)):
            return [few]
        source = CudaSource(kernel, [anchor.result], widest_vector(kernel, problem.heads[2].depth))
        # The last step ends at the edge, even or not: later rows may hold an earlier text's NaN.
        add_scores(source, anchor, 2, aligned=False)
        first, end = cache_operands(anchor)[3:]
        source.pointers(first=first, end=end)
        edges = "const int row = batch * queries() + query, low = first()[row], high = end()[row];"
        add_spans(source, edges + " return {low < high ? low : 0, low < high ? high : keys(), 0};")
        source.constants(SCALE=0.0, MASKED=True, BY_HEAD=False)
        many = problem.launch(source, target, problem.tilings(kernel, target, _MANY_QUERIES)[0])
        count = problem.queries
        return only_if(count <= _FEW_QUERIES, [few]) + only_if(count > _FEW_QUERIES, [many])

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        problem, threads = _problem(anchor), settings["threads"]
        (query, key, value), buffers = problem.heads, cache_operands(anchor)
        room, group = extents.plain(buffers[1].shape[2]), query.number // key.number
        lanes = 1 << (max(key.depth, value.depth) // _PIECE - 1).bit_length()
        heads, busy = kernel.size(problem.batches) * query.number, 0.9 * multiprocessors(target)
        splits = (8, 4, 2) if oldest_architecture(target) >= 90 else ()
        parts = next((n for n in splits if room >= n * _LEAST_ROWS_OF_A_PART), 1)
        together = next((n for n in (4, 3, 2) if group % n == 0 and heads / n * parts >= busy), 1)
        while parts > 1 and heads / together * parts > 4 * busy:
            parts //= 2
        source = CudaSource(kernel, [anchor.result], 1)
        source.operands(key=buffers[1], value=buffers[2])
        source.pointers(query=buffers[0], first=buffers[3], end=buffers[4])
        source.constants(HEADS=query.number, GROUP=group, ROOM=room, FIRST_QUERY=query.first)
        source.constants(QUERY_COLUMNS=0 if query.by_head else extents.plain(buffers[0].shape[2]))
        source.constants(KEY_DEPTH=key.depth, DEPTH=value.depth, PIECE=_PIECE, LANES=lanes)
        source.constants(THREADS=threads, PARTS=parts, TOGETHER=together)
        source.sizes(queries=problem.queries, keys=problem.keys)
        add_scores(source, anchor, 1)
        shared = 4 * together * (threads // 32 + parts) * (value.depth + 2) + 16
        blocks = extents.product(
            [problem.batches, problem.queries, query.number // together * parts]
        )
        return source.launch("cached_attention", target, blocks, threads, shared, parts)


def _problem(anchor: Anchor) -> AttentionProblem:
    operator, buffers = anchor.operator, cache_operands(anchor)[:3]
    assert isinstance(operator, CachedAttention)
    batches, heads, queries, keys = map(extents.plain, anchor.roles["dots"].body.buffer.shape)
    key, value = (
        Heads(0, 0, extents.plain(cache.shape[1]), extents.plain(cache.shape[3]), True)
        for cache in buffers[1:]
    )
    query = Heads(0, operator.first, heads, key.depth, not operator.heads)
    return AttentionProblem(buffers, [query, key, value], batches, queries, keys, False)
