"""Converts a stretch of nodes once for each side of a condition.

A library's tensors have fixed ranks, but an If or a Squeeze may give one whose rank depends on the
call. Both cases are rehearsed, node by node, until their values agree again, and that stretch goes
into a branch. A case in which the model itself cannot run becomes an error at the call.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.conversion import Obstacle, converting
from tensorkiln_compiler.frontends.graph import control, dims, faults
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.frontends.graph.movement import unsqueeze
from tensorkiln_compiler.frontends.graph.requirements import quoted
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.onnx.file import node_name, operator_name, reads
from tensorkiln_compiler.frontends.onnx.forms import Form
from tensorkiln_compiler.frontends.onnx.squeezing import Squeezed

Values = MutableMapping[str, Any]
# Each fork inside another multiplies the work by four.
_MOST_FORKS = 2000


class Abandoned(Exception):
    """A value was needed that an unsupported node would have given."""


@dataclass
class _Case:
    place: int
    values: ChainMap[str, Any]
    assumed: dict[object, bool]
    fault: KilnError | None = None


@dataclass
class Walk:
    """Through the nodes of one graph or function."""

    nodes: Sequence[onnx.NodeProto]
    outputs: Sequence[str]
    convert: Callable[[onnx.NodeProto, Values], None]
    obstacles: list[Obstacle]
    forks: itertools.count[int]
    is_main: bool

    def run(self, values: Values, start: int = 0, stop: int | None = None) -> None:
        while start < (len(self.nodes) if stop is None else stop):
            start = self._advance(start, values)

    @cached_property
    def _last_read(self) -> dict[str, int]:
        places = {name: place for place, node in enumerate(self.nodes) for name in reads(node)}
        return places | dict.fromkeys(self.outputs, len(self.nodes))

    def _live(self, start: int, stop: int) -> list[str]:
        """The values of a stretch that are read after it."""
        made = (name for node in self.nodes[start:stop] for name in node.output if name)
        return [name for name in made if self._last_read.get(name, -1) >= stop]

    def _advance(self, place: int, values: Values) -> int:
        """Converts a node, or the stretch that it starts. Gives the place of the next."""
        node = self.nodes[place]
        try:
            self.convert(node, values)
            return place + 1
        except control.Fork as fork:
            condition = fork.condition
        with converting(operator_name(node), node_name(node), [], self.obstacles, Abandoned):
            if next(self.forks) > _MOST_FORKS:
                raise Unsupported(
                    "has too many ranks that depend on the call; give Squeeze its axes"
                )
            return self._fork(condition, place, values)
        raise Abandoned

    def _fork(self, condition: Value, start: int, values: Values) -> int:
        graph, found = current(), len(self.obstacles)
        yes, no = graph.rehearse(partial(self._rehearse, condition, start, values))
        del self.obstacles[found:]
        if yes.fault and no.fault:
            raise no.fault
        if fault := yes.fault or no.fault:
            _rule_out(condition, fault is yes.fault, fault)
            return start
        names, visible = self._live(start, yes.place), set(graph.visible)
        joints = [
            _Joint(condition, yes.values[n], no.values[n], visible, self.is_main) for n in names
        ]

        def path(holds: bool) -> list[Value]:
            own = ChainMap({}, values)
            self.run(own, start, yes.place)
            pairs = zip(names, joints, strict=True)
            return [tensor for name, joint in pairs for tensor in joint.pack(own[name], holds)]

        tensors = iter(control.branch(condition, partial(path, True), partial(path, False)))
        values.update((name, j.unpack(tensors)) for name, j in zip(names, joints, strict=True))
        return yes.place

    def _rehearse(self, condition: Value, start: int, values: Values) -> list[_Case]:
        """Takes both cases on until they agree, one fails, or the nodes end."""
        graph, cases = current(), []
        for holds in (True, False):
            control.assume(condition, holds)
            cases.append(_Case(start, ChainMap({}, values), dict(graph.assumed)))
        yes, no = cases
        while True:
            behind = min(cases, key=lambda case: case.place)
            graph.assumed = behind.assumed
            try:
                behind.place = self._advance(behind.place, behind.values)
            except KilnError as error:
                if error.problem.code != "invalid_model":
                    raise
                behind.fault = error
                return cases
            if yes.place != no.place:
                continue
            pairs = [(yes.values[n], no.values[n]) for n in self._live(start, yes.place)]
            if any(value is Abandoned for pair in pairs for value in pair):
                raise Abandoned
            if yes.place == len(self.nodes) or all(itertools.starmap(_agree, pairs)):
                return cases


def _rule_out(condition: Value, holds: bool, fault: KilnError) -> None:
    cause = quoted(fault.problem.detail)
    problem = f"takes a path on which the model cannot run: {cause}"
    is_taken = condition.to("bool") if holds else ~condition.to("bool")
    if is_taken.data is None:
        faults.forbid(is_taken, problem)
    else:
        require(is_taken.data.item(), 0, problem)
    current().remark(
        "path_left_out",
        f"has a path on which the model cannot run, so a call that takes it fails: {cause}",
        "If that path is needed, give the sizes that it needs in the spec's `shapes`.",
    )
    control.assume(condition, not holds)


def _tensor(value: Any) -> Any:
    return value.value if isinstance(value, Squeezed) else value


def _is_same(a: Any, b: Any) -> bool:
    """Whether both are known at compile time, and equal."""
    both = all(isinstance(each, Value) and each.data is not None for each in (a, b))
    return both and a.dtype == b.dtype and np.array_equal(a.data, b.data)


def _agree(a: Any, b: Any) -> bool:
    """Known numbers that differ, such as two ranks, would be lost to the nodes that read them."""
    if isinstance(a, Squeezed) or isinstance(b, Squeezed):
        return False
    if not (isinstance(a, Value) and isinstance(b, Value)):
        return True
    is_known = a.data is not None and b.data is not None and not a.is_float
    return (a.rank, a.dtype) == (b.rank, b.dtype) and (not is_known or _is_same(a, b))


class _Joint:
    """Makes one value, after the branch, of those that the two cases give a name."""

    def __init__(
        self, condition: Value, yes: Any, no: Any, visible: set[Symbol], is_main: bool
    ) -> None:
        self._condition = condition
        self._same = yes if _is_same(yes, no) and _symbols(yes) <= visible else None
        self._axes = no.axes if isinstance(no, Squeezed) else ()
        own_axes = yes.axes if isinstance(yes, Squeezed) else ()
        yes, no = _tensor(yes), _tensor(no)
        self._form = Form.of([yes, no], visible)
        # The other case's sizes, and its axes that are gone where the condition holds.
        self._shape: Sequence[Dim] = ()
        self._gone: list[int] = []
        if self._form.kind != "tensor":
            return
        self._shape = no.shape
        if yes.rank < no.rank:
            self._gone = [axis for axis, size in enumerate(no.shape) if self._is_one(size)]
        stay = [axis for axis in range(no.rank) if axis not in self._gone]
        if (len(stay), no.dtype) == (yes.rank, yes.dtype):
            self._axes = tuple(sorted({*self._axes, *self._gone, *(stay[a] for a in own_axes)}))
        elif not is_main and _symbols(condition) and _symbols(condition) <= current().input_symbols:
            raise control.Fork(condition)  # They may yet agree in the graph around this one.
        else:
            raise Unsupported("gives a tensor whose rank or type depends on the path taken")

    def _is_one(self, size: Dim) -> bool:
        """Whether the condition is that this size is 1."""
        data = self._condition.data
        return data is not None and dims.equal(size, 1) == data.item()

    def pack(self, value: Any, holds: bool) -> list[Value]:
        if self._same:
            return []
        value = _tensor(value)
        if holds and self._form.kind == "tensor":
            value = unsqueeze(value, *self._gone)
            pairs = zip(value.shape, self._shape, strict=True)
            value = conform(value, [b if a == 1 and self._is_one(b) else a for a, b in pairs])
        return self._form.pack(value)

    def unpack(self, tensors: Any) -> Any:
        value = self._same or self._form.unpack(tensors)
        return Squeezed(value, self._axes) if self._axes else value


def _symbols(value: Value) -> set[Symbol]:
    if value.data is None or value.is_constant:
        return set()
    return set().union(*map(dims.symbols_in, value.data.flat))
