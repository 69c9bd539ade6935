"""Branches and loops that are decided at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import Retry, current, shape_expr, tensor_type
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import note_comparison, unify
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.movement import (
    concat,
    flatten,
    narrow,
    reshape,
    squeeze,
    stack,
)
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.graph.wrapping import wrap

# A loop of at most this many known steps is written out, so that its steps can be fused.
UNROLL_LIMIT = 8
_MOST_COPIES = 64

Branch = Callable[[], Sequence[Any]]
# From the step's number and the state: whether to go on, the next state, and the step's outputs.
Body = Callable[[Dim, list[Any]], tuple[Value, list[Any], list[Value]]]


class Fork(Retry):
    """The values that a node gives have another form where this condition holds. The nodes that
    read them must be converted once for each case: see `onnx/forks.py`."""

    def __init__(self, condition: Value) -> None:
        self.condition = condition


def _key(condition: Value) -> object:
    return condition if condition.data is None else condition.data.item()


def assume(condition: Value, holds: bool) -> None:
    """For the rest of the scope."""
    current().assumed[_key(condition)] = holds


def decided(condition: Value) -> bool | None:
    """None if only a call can tell."""
    if condition.scalar is not None:
        return bool(condition.scalar)
    return current().assumed.get(_key(condition))


@dataclass
class _Pattern:
    """The type of a tensor; None stands for a size that is found only at run time."""

    shape: list[Dim | None]
    dtype: str

    @classmethod
    def of(cls, value: Value) -> _Pattern:
        return cls(list(value.shape), value.dtype)

    def joined(self, value: Value, visible: set[Symbol]) -> _Pattern:
        if (len(self.shape), self.dtype) != (value.rank, value.dtype):
            raise Unsupported("gives a tensor whose rank or type depends on the path taken")
        shape = [
            size if size == other and dims.symbols_in(other) <= visible else None
            for size, other in zip(self.shape, value.shape, strict=True)
        ]
        return _Pattern(shape, self.dtype)

    def fresh_shape(self) -> list[Dim]:
        return [current().symbol("n").size if size is None else size for size in self.shape]

    def parameter(self) -> Value:
        shape = self.fresh_shape()
        return Value(tuple(shape), self.dtype, expr=relax.Var("x", tensor_type(shape, self.dtype)))

    def loose_type(self) -> relax.TensorType:
        return relax.TensorType(dtype=self.dtype, ndim=len(self.shape))


def _unpack(result: relax.Expr, patterns: Sequence[_Pattern]) -> list[Value]:
    graph = current()
    results = graph.bind(result)
    values = []
    for index, pattern in enumerate(patterns):
        shape = pattern.fresh_shape()
        field = graph.bind(relax.TupleGetItem(results, index))
        values.append(wrap(graph.match(field, tensor_type(shape, pattern.dtype)), shape))
    return values


def _pack(values: Sequence[Value]) -> relax.Expr:
    graph = current()
    return graph.bind(relax.Tuple([as_expr(value) for value in values]))


def _choose(
    condition: Value, yes: Callable[[], relax.Expr], no: Callable[[], relax.Expr]
) -> relax.Expr:
    graph = current()
    flag = reshape(condition.to("bool"), [])
    if flag.scalar is not None:
        return yes() if flag.scalar else no()
    # A condition on sizes is decided on the host, with no wait for the device.
    test = as_expr(flag) if flag.data is None else dims.to_tvm(flag.data.item()) > 0
    return graph.bind(relax.If(test, graph.scope([], yes), graph.scope([], no)))


def _outline(
    name: str, params: list[relax.Var], body: relax.SeqExpr
) -> tuple[tvm.ir.GlobalVar, list[relax.Var]]:
    """A function of the module, and the outer values that it takes after `params`."""
    graph = current()
    closure = graph.function(params, body)
    captured = list(relax.analysis.free_vars(closure))
    function = relax.Function([*params, *captured], closure.body, closure.ret_ty, is_pure=False)
    return graph.blocks.add_func(relax.utils.copy_with_new_vars(function), name), captured


def branch(condition: Value, yes: Branch, no: Branch) -> list[Any]:
    """Raises `Fork` unless both paths give tensors, of the same ranks and types."""
    if (holds := decided(condition)) is not None:
        return list(yes() if holds else no())
    note_comparison(condition)
    visible = set(current().visible)
    seen: list[Sequence[Value]] = []
    ties: list[list[tuple[Dim, Dim]]] = []

    def take(path: Branch) -> relax.Expr:
        assume(condition, path is yes)
        seen.append(path())
        ties.append(current().ties)
        if not all(isinstance(value, Value) for value in seen[-1]) or any(
            (a.rank, a.dtype) != (b.rank, b.dtype) for a, b in zip(seen[0], seen[-1], strict=True)
        ):
            raise Fork(condition)
        return _pack(seen[-1])

    def call(path: Branch) -> relax.Expr:
        """Inside an If, TVM fuses nothing, and fails on a binding that only defines a symbol."""
        graph = current()
        sizes = shape_expr([symbol.size for symbol in sorted(visible, key=lambda s: s.order)])
        params = [relax.Var("sizes", relax.ShapeType(sizes.values))] if visible else []
        function, captured = _outline("branch", params, graph.scope(params, lambda: take(path)))
        return graph.bind(relax.Call(function, [sizes] * len(params) + captured))

    result = _choose(condition, lambda: call(yes), lambda: call(no))
    for pair in ties[0]:
        if pair in ties[1]:
            unify(*pair)
    return _unpack(result, [_Pattern.of(a).joined(b, visible) for a, b in zip(*seen, strict=True)])


def unrolled(
    steps: Dim | None, go: Value, state: list[Any], body: Body, limit: int = UNROLL_LIMIT
) -> tuple[list[Any], list[Value]] | None:
    """As `loop`, with the steps written out. None unless they are known, and at most `limit`."""
    if not isinstance(steps, int) or not 0 < steps <= limit:
        return None
    outputs: list[list[Value]] = []
    graph = current()
    graph.copies *= steps
    try:
        while go.scalar and len(outputs) < steps:
            go, state, produced = body(len(outputs), state)
            outputs.append(produced)
    finally:
        graph.copies //= steps
    if not outputs or (len(outputs) < steps and go.scalar is None):
        return None
    return state, [stack(column, 0) for column in zip(*outputs, strict=True)]


def loop(
    steps: Dim | None, go: Value, state: list[Value], body: Body
) -> tuple[list[Value], list[Value]]:
    """Runs `body` at most `steps` times while it says to go on.

    Gives the last state, and each of the steps' outputs stacked along a new first axis.
    """
    most = dims.LARGEST if steps is None else steps
    # Loops in each other multiply, so those beyond a few copies of a body stay loops.
    limit = min(UNROLL_LIMIT, _MOST_COPIES // current().copies)
    return unrolled(steps, go, state, body, limit) or _Loop(go, state, body).run(most)


def scan(
    state: list[Value], lines: Sequence[Value], body: Callable[..., list[Value]]
) -> tuple[list[Value], list[Value]]:
    """Calls `body` with the state and one slice of each line; it gives the state, then outputs."""
    steps = reduce(unify, [line.shape[0] for line in lines])
    lines = [conform(line, [steps, *line.shape[1:]]) for line in lines]

    def step(number: Dim, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        results = body(*carried, *[squeeze(narrow(line, 0, number, 1), 0) for line in lines])
        return constant(True), results[: len(state)], results[len(state) :]

    return loop(steps, constant(True), state, step)


class _Loop:
    """Relax has no loop, so a function calls itself.

    It runs the first half of its steps and then the second. The stack stays shallow, and joining
    the outputs copies each a logarithmic number of times, not once for every later step.
    The functions are impure for the reason given in `read_sizes`.
    """

    def __init__(self, go: Value, state: list[Value], body: Body) -> None:
        self.graph = current()
        self.symbols = sorted(self.graph.visible, key=lambda symbol: symbol.order)
        self.initial = [reshape(go.to("bool"), []), *state]
        self.carried = [_Pattern.of(value) for value in self.initial]
        while not self._write_step(body):
            pass
        self.results = [*self.carried, *[_Pattern([None], out.dtype) for out in self.outputs]]

    def _sizes(self, *first: Dim) -> relax.ShapeExpr:
        return shape_expr([*first, *[symbol.size for symbol in self.symbols]])

    def _write_step(self, body: Body) -> bool:
        """False if a size of the state turned out to change, so that it must be tried again."""
        graph, outer = self.graph, set(self.symbols)
        number = graph.symbol("step").size
        state = [pattern.parameter() for pattern in self.carried]
        params = [relax.Var("sizes", relax.ShapeType(self._sizes(number).values))]
        params += [value.expr for value in state]
        before = self.carried

        def write() -> relax.Expr:
            graph.steps.append(number)
            try:
                go, after, self.outputs = body(number, state[1:])
            finally:
                graph.steps.pop()
            self.always_goes = bool(go.scalar and self.initial[0].scalar)
            after = [reshape(go.to("bool"), []), *after]
            self.carried = [p.joined(value, outer) for p, value in zip(before, after, strict=True)]
            if any(dims.symbols_in(size) - outer for out in self.outputs for size in out.shape):
                raise Unsupported("stacks outputs whose sizes depend on the step")
            return _pack([*after, *map(flatten, self.outputs)])

        try:
            block = graph.scope(params, write)
        finally:
            graph.visible = outer
        if self.carried != before:
            return False
        self.step, self.captured = _outline("loop_step", params, block)
        return True

    def _call(
        self, function: tvm.ir.GlobalVar, sizes: list[Dim], state: Sequence[Value]
    ) -> relax.Expr:
        arguments = [self._sizes(*sizes), *map(as_expr, state), *self.captured]
        return self.graph.bind(relax.Call(function, arguments))

    def _write_driver(self) -> tvm.ir.GlobalVar:
        graph = self.graph
        start, count = graph.symbol("start").size, graph.symbol("count").size
        state = [pattern.parameter() for pattern in self.carried]
        params = [relax.Var("sizes", relax.ShapeType(self._sizes(start, count).values))]
        params += [*[value.expr for value in state], *self.captured]
        returns = relax.TupleType([pattern.loose_type() for pattern in self.results])
        name = graph.blocks.get_unique_name("loop")
        driver = graph.blocks.add_func(
            relax.Function.create_empty(params, returns, is_pure=False).with_attr("name", name),
            name,
        )

        def stop() -> relax.Expr:
            return _pack([*state, *[constant(np.empty(0, out.dtype)) for out in self.outputs]])

        def halve() -> relax.Expr:
            half, kept = count // 2, len(state)
            first = _unpack(self._call(driver, [start, half], state), self.results)
            rest = self._call(driver, [start + half, count - half], first[:kept])
            second = _unpack(rest, self.results)
            joined = [concat(pair, 0) for pair in zip(first[kept:], second[kept:], strict=True)]
            return _pack([*second[:kept], *joined])

        def go() -> relax.Expr:
            return _choose(
                constant(count) > 1, halve, lambda: self._call(self.step, [start], state)
            )

        def check() -> relax.Expr:
            return go() if self.always_goes else _choose(state[0], go, stop)

        block = graph.scope(params, lambda: _choose(constant(count) > 0, check, stop))
        graph.visible = set(self.symbols)
        function = relax.Function(
            params, graph.function(params, block).body, returns, is_pure=False
        )
        graph.blocks.update_func(driver, relax.utils.copy_with_new_vars(function))
        return driver

    def run(self, steps: Dim) -> tuple[list[Value], list[Value]]:
        results = _unpack(self._call(self._write_driver(), [0, steps], self.initial), self.results)
        kept = len(self.initial)
        stacked = []
        for flat, output in zip(results[kept:], self.outputs, strict=True):
            taken = steps if self.always_goes else flat.size // dims.maximum(output.size, 1)
            stacked.append(reshape(conform(flat, [taken * output.size]), [taken, *output.shape]))
        return results[1:kept], stacked
