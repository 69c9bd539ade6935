"""Attention on Hopper, by `kernels/span_attention.cu`, and the kernel that finds a mask's spans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, shared_limit
from tensorkiln_compiler.backends.cuda.scores import add_scores
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    plain_launch,
    widest_vector,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap, at_least_one
from tensorkiln_compiler.backends.cuda.wgmma import wgmma_function
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import ScoreStep, SpanAttention
from tensorkiln_compiler.operators.spans import HIDDEN, Heads, MaskSpans
from tensorkiln_compiler.schedules.candidate import Settings

# By the number of teams, the registers that a thread has for scores, weights and sums.
_REGISTERS = {1: 200, 2: 188, 3: 128}
_DEEPEST, _WIDEST_PART, _MOST_STAGES = 512, 256, 3
_SPAN = "struct Span { int first, end, plain; };"


def has_span_attention(target: Target, dtype: str, *depths: int) -> bool:
    fits = all(depth % 8 == 0 and 0 < depth <= _DEEPEST for depth in depths)
    return fits and dtype in HALVES and target.architectures == ["sm_90"]


@dataclass(frozen=True)
class AttentionProblem:
    # Q, K and V.
    buffers: Sequence[tirx.Var]
    heads: Sequence[Heads]
    batches: Extent
    queries: Extent
    keys: Extent
    # Whether queries may differ in the number of keys that they see.
    is_uneven: bool
    # Whether scores are only scaled. Anything more needs registers that three teams lack.
    is_plain: bool = False

    @property
    def parts(self) -> int:
        return math.ceil(self.heads[2].depth / _WIDEST_PART)

    @property
    def part(self) -> int:
        return 8 * math.ceil(self.heads[2].depth / self.parts / 8)

    def stages(self, target: Target, teams: int, keys: int) -> int:
        spare = shared_limit(target) - self.shared_bytes(teams, keys, 0)
        stage = self.shared_bytes(teams, keys, 1) - self.shared_bytes(teams, keys, 0)
        return min(spare // stage, _MOST_STAGES)

    def shared_bytes(self, teams: int, keys: int, stages: int) -> int:
        panels, value_panels = (math.ceil(n / 64) for n in (self.heads[0].depth, self.part))
        return 128 * (64 * teams * panels + stages * keys * (panels + value_panels)) + 1024 + 256

    def tilings(self, kernel: FusedKernel, target: Target, queries: int) -> list[Settings]:
        """The fastest by estimate first."""
        count = kernel.size(self.batches) * self.heads[0].number * self.parts
        length = max(kernel.size(self.keys), 1)
        depths = 16 * math.ceil(self.heads[0].depth / 16) + self.part

        def cycles(teams: int, keys: int) -> float:
            """As measured on an H200, with 128 keys to a step."""
            step = (0.1 + 0.9 * keys / 128) * (700 + 2.3 * depths + teams * (450 + 1.4 * depths))
            seen = (length + 64 * teams) / 2 + keys / 2 if self.is_uneven else length
            steps = seen / keys if self.is_uneven else math.ceil(seen / keys)
            tiles = count * math.ceil(queries / (64 * teams))
            return math.ceil(tiles / multiprocessors(target)) * (steps * step + 2900)

        fitting = [
            (teams, keys)
            for teams, keys in itertools.product(range(1, 3 + self.is_plain), range(32, 129, 16))
            if (3 * keys + 2 * self.part) / 4 <= _REGISTERS[teams]
            and self.stages(target, teams, keys) >= 2
        ]
        fitting.sort(key=lambda pair: cycles(*pair))
        return [
            {"teams": teams, "keys": keys, "turns": turns}
            for teams, keys in fitting[:8]
            for turns in (True, False)[teams == 1 :]
        ]

    def launch(self, source: CudaSource, target: Target, settings: Settings) -> Launch:
        """`source` has its scores already, and a method `span`."""
        (query, key, value), teams, keys = self.heads, settings["teams"], settings["keys"]
        stages, dtype = self.stages(target, teams, keys), str(self.buffers[0].dtype)
        tiles = extents.ceil_div(self.queries, 64 * teams)
        count = extents.product([self.batches, query.number * self.parts])
        is_paired = self.is_uneven and source.kernel.size(count * tiles) > multiprocessors(target)
        source.types(Element=dtype)
        source.sizes(batches=self.batches, queries=self.queries, keys=self.keys)
        source.constants(HEADS=query.number, KEY_HEADS=key.number, VALUE_HEADS=value.number)
        source.constants(FIRST_QUERY=query.first, FIRST_KEY=key.first, FIRST_VALUE=value.first)
        source.constants(DEPTH=query.depth, VALUE_DEPTH=value.depth, PART=self.part, KEYS=keys)
        source.constants(TEAMS=teams, STAGES=stages, TURNS=settings["turns"], PAIRED=is_paired)
        units = extents.as_expression(count * extents.ceil_div(tiles, 1 + is_paired))
        rows = (64 * teams, keys, keys)
        functions = [
            wgmma_function(dtype, dtype, keys),
            wgmma_function(dtype, dtype, self.part, True),
        ]
        return source.launch(
            "span_attention",
            target,
            tirx.min(units, multiprocessors(target)),
            128 * (teams + 1),
            self.shared_bytes(teams, keys, stages),
            maps=list(map(_tensor_map, self.buffers, self.heads, rows)),
            macros={"WGMMA_FUNCTIONS": " ".join(functions)},
            headers=["wgmma.cuh"],
        )


def _tensor_map(buffer: tirx.Var, heads: Heads, rows: int) -> TensorMap:
    shape, box = list(map(extents.plain, buffer.shape)), [64, rows, 1, 1]
    if heads.by_head:
        return TensorMap.of_dense(buffer, shape[::-1], box, 128)
    batches, length, columns = map(at_least_one, shape)
    strides = [2 * columns, 2 * heads.depth, 2 * columns * length]
    sizes = [heads.depth, length, heads.first + heads.number, batches]
    return TensorMap(buffer, sizes, strides, box, 128)


def add_spans(source: CudaSource, body: str | None) -> None:
    """`body` returns the span of a `batch`, `head` and `query`."""
    source.constants(HAS_SPANS=body is not None)
    method = "INLINE Span span(Index batch, int head, int query) const {"
    source.members(_SPAN, method, body or "return {0, keys(), 1};", "}")


def _scale(steps: Sequence[ScoreStep]) -> float:
    """The positive number that these steps multiply by, or 0 if they do anything else."""
    scale = 1.0
    for step in steps:
        match step:
            case ("multiply", [None, float() as factor] | [float() as factor, None]):
                scale *= factor
            case ("divide", [None, float() as divisor]) if divisor:
                scale /= divisor
            case _:
                return 0.0
    return scale if 0 < scale < math.inf else 0.0


class CudaSpanAttention(TemplateRule):
    source = "cuda.span_attention"
    operators = (SpanAttention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        problem = _problem(anchor)
        tilings = problem.tilings(kernel, target, kernel.size(problem.queries))
        # The tuner's made-up spans would say nothing of real ones.
        return tilings[:1] if "seen" in anchor.roles else tilings

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, problem, body = anchor.operator, _problem(anchor), None
        assert isinstance(operator, SpanAttention)
        source = CudaSource(kernel, [anchor.result], widest_vector(kernel, problem.heads[2].depth))
        add_scores(source, anchor, 2)
        if "seen" in anchor.roles:
            spans = anchor.operands("seen")[0]
            source.pointers(spans=spans)
            batch, head, query = (int(not extents.is_one(size)) for size in spans.shape[:3])
            row = f"(batch * {batch} * {'HEADS' if head else 1} + head * {head})"
            row = f"{row} * queries() + query" if query else row
            body = f"const auto at = load_pack<4>(spans() + ({row}) * 4); "
            body += "return {at.at[0], at.at[1], at.at[2] != 0};"
        add_spans(source, body)
        scale = _scale(operator.steps[: len(operator.steps) - operator.masked])
        source.constants(SCALE=scale, MASKED=operator.masked, BY_HEAD=operator.by_head)
        return problem.launch(source, target, settings)


def _problem(anchor: Anchor) -> AttentionProblem:
    assert isinstance(anchor.operator, SpanAttention)
    batches, _, queries, keys = map(extents.plain, anchor.roles["dots"].body.buffer.shape)
    buffers = [*anchor.operands("dots"), anchor.operands("mixed")[1]]
    uneven = "seen" in anchor.roles and not extents.is_one(anchor.operands("seen")[0].shape[2])
    heads = [Heads._make(each) for each in anchor.operator.sources]
    return AttentionProblem(
        buffers, heads, batches, queries, keys, uneven, _scale(anchor.operator.steps) > 0
    )


class CudaMaskSpans(TemplateRule):
    source = "cuda.mask_spans"
    operators = (MaskSpans,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        return [{}]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        assert isinstance(anchor.operator, MaskSpans)
        (mask, spans), threads = kernel.buffers, 256
        rows, keys = extents.product(mask.shape[:3]), extents.plain(mask.shape[3])
        widest = 16 // np.dtype(str(mask.dtype)).itemsize
        constants = {"THREADS": threads, "INVERTED": anchor.operator.inverted, "HIDDEN": HIDDEN}
        constants["VECTOR"] = math.gcd(keys, widest) if extents.is_static(keys) else 1
        header = [f"using Element = {STORAGE_TYPES[str(mask.dtype)]};"]
        blocks = extents.ceil_div(rows, threads // 32)
        return plain_launch(
            "mask_spans", target, constants, header, [mask, spans, rows, keys], blocks
        )
