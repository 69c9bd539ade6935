"""Norms and softmax. A row is read from memory once; the later passes find it in the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    fma,
    index,
    load,
    load_wide,
    shuffle,
    vector,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.functions import exp_of_negative, expanded
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import LogSoftmax, Normalize, Softmax
from tensorkiln_compiler.schedules.candidate import Settings

Element = Callable[[Value], Value]
"""The value at a column."""
_LOWEST = float(np.finfo("float32").min)


class RowWise:
    source = "cpu.rows"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if anchor is None or not isinstance(anchor.operator, Normalize | Softmax | LogSoftmax):
            return []
        # Several vectors at a time hide the latency of each addition.
        short = kernel.size(anchor.result.shape[-1]) < 8 * Machine.of(target).lanes
        return [{"vectors": count} for count in ((1, 2) if short else (4, 2))]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None
        epilogue, (source,) = Epilogue(code, kernel, anchor), anchor.operands("first")[:1]
        *outer, length = epilogue.shape
        width = settings["vectors"] * machine.lanes
        parallel = machine.is_worth_threads(kernel, kernel.flops)
        with code.loop(extents.product(outer), parallel=parallel) as row:

            def element(column: Value) -> Value:
                return load_wide(source, row * length + column)

            if isinstance(anchor.operator, Normalize):
                result = _normalize(code, anchor.operator, length, width, element)
            elif isinstance(anchor.operator, LogSoftmax):
                result = _log_softmax(code, length, width, element)
            else:
                assert isinstance(anchor.operator, Softmax)
                result = _softmax(code, anchor.operator, length, width, element)
            for column, _ in code.strips(length, width):
                epilogue.store(row, column, result(column))
        return epilogue.finish()


def reduce_row(
    code: Code, length: Extent, width: int, element: Element, combine: Value, start: float
) -> Value:
    partial = code.local(width)
    code.fill(partial, width, start)
    for column, lane in code.strips(length, width):
        code.store(partial, lane, combine(load(partial, lane), element(column)))
    return code.fold_lanes(partial, width, combine)


def exponentiate(
    code: Code, weights: Buffer, start: Value, length: Extent, width: int, score: Element
) -> Value:
    """Stores a row's softmax weights before their division, and returns their sum.

    The sum is 0 if every score is minus infinity.
    """
    return peak_and_total(code, weights, start, length, width, score)[1]


def peak_and_total(
    code: Code, weights: Buffer, start: Value, length: Extent, width: int, score: Element
) -> tuple[Value, Value]:
    """`exponentiate`, which also gives what it took from each score. That is not minus infinity."""

    def stored(value: Element) -> Element:
        def element(column: Value) -> Value:
            code.store(weights, start + column, value(column))
            return load(weights, start + column)

        return element

    peak = reduce_row(code, length, width, stored(score), _larger, _LOWEST)
    weight = stored(lambda column: exp_of_negative(load(weights, start + column) - peak))
    return peak, reduce_row(code, length, width, weight, operator.add, 0)


def _larger(a: Value, b: Value) -> Value:
    """One instruction, as it may drop a NaN: that reaches every result through the sum."""
    return tirx.Select(a > b, a, b)


def _normalize(code: Code, norm: Normalize, length: Extent, width: int, value: Element) -> Element:
    def mean_of(element: Element) -> Value:
        total = reduce_row(code, length, width, element, operator.add, 0)
        return code.keep(total / index(length).astype("float32"))

    mean = mean_of(value) if norm.centred else None

    def deviation(column: Value) -> Value:
        return value(column) if mean is None else value(column) - mean

    variance = mean_of(lambda column: deviation(column) * deviation(column))
    scale = code.keep(tirx.rsqrt(variance + norm.epsilon))
    return lambda column: deviation(column) * scale


def _softmax(code: Code, softmax: Softmax, length: Extent, width: int, value: Element) -> Element:
    weights = code.workspace(length)
    total = exponentiate(code, weights, 0, length, width, value)
    scale = code.keep(
        tirx.Select(total.equal(0.0), total, 1.0 / total) if softmax.safe else 1.0 / total
    )
    return lambda column: load(weights, column) * scale


def _log_softmax(code: Code, length: Extent, width: int, value: Element) -> Element:
    peak = reduce_row(code, length, width, value, _larger, -math.inf)

    def weight(column: Value) -> Value:
        return exp_of_negative(value(column) - peak)

    total = reduce_row(code, length, width, weight, operator.add, 0)
    offset = code.keep(expanded(tirx.log(total)))
    return lambda column: value(column) - peak - offset


def dot_in_lanes(
    code: Code, query: Buffer, first: Value, keys: Buffer, row: Value, depth: Extent, lanes: int
) -> Buffer:
    """A vector whose lanes add up to the product of a query and a key."""
    sums = code.local(lanes)
    code.fill(sums, lanes, 0)
    for column, lane in code.strips(depth, lanes):
        factors = load(query, first + column), load_wide(keys, row + column)
        code.store(sums, lane, fma(*factors, load(sums, lane)))
    return sums


def totals(code: Code, vectors: Buffer, first: Value, count: int, lanes: int) -> Value:
    """Of `count` vectors, as one. Summing many together takes a third of the steps."""
    if count == 1:
        return load(vectors, vector(first * lanes, lanes))
    halves = code.local(2 * lanes)
    for half in (0, 1):
        own = totals(code, vectors, first + half * count // 2, count // 2, lanes)
        code.store(halves, vector(half * lanes, lanes), own)
    both = [load(halves, vector(half * lanes, lanes)) for half in (0, 1)]
    return shuffle(both, range(0, 2 * lanes, 2)) + shuffle(both, range(1, 2 * lanes, 2))
