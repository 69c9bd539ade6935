"""ONNX's branches and loops."""

from __future__ import annotations

from typing import Any

import onnx

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.graph import control, dims
from tensorkiln_compiler.frontends.graph.builder import Retry, current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip
from tensorkiln_compiler.frontends.graph.movement import flip, move_axis
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.sequences import Pieces, chain
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.file import reads
from tensorkiln_compiler.frontends.onnx.forks import Abandoned
from tensorkiln_compiler.frontends.onnx.forms import Form
from tensorkiln_compiler.frontends.onnx.squeezing import with_fixed_rank
from tensorkiln_compiler.frontends.onnx.table import OnnxNode, Subgraph, converts

Ints = list[int] | None
# The most steps, whether to start, the state, and the body.
_Start = tuple["Dim | None", Value, list[Any], control.Body]
# A loop of so many known steps is written out if it carries a sequence, which then stays a list.
_MOST_UNROLLED_WITH_SEQUENCE, _MOST_UNROLLED_AT_NEED = 32, 1024


@converts("If")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    try:
        return tuple(control.branch(condition, then_branch, else_branch))
    except KilnError as error:
        if error.problem.code != "invalid_model" or control.decided(condition) is not None:
            raise
        raise control.Fork(condition) from error


@converts("Loop")
def _loop(
    most: Value | None = None, go: Value | None = None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    def step(number: Dim, carried: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        given = body(constant(number, "int64"), constant(True), *carried)
        again, *results = map(with_fixed_rank, given)
        if go is None and not again.scalar:
            current().remark(
                "follows_onnx_runtime",
                "has no `cond` input. It still ends when its body's condition is false, as in "
                "ONNX Runtime, though the standard ignores that condition",
                "Give the Loop a `cond` input, or have its body's condition stay true.",
            )
        return again, results[: len(state)], results[len(state) :]

    steps = read_sizes(clip(most, 0, dims.LARGEST))[0] if most else None
    start = steps, go or constant(True), list(state), step
    if all(isinstance(value, Value) for value in state):
        last, outputs = control.loop(*start)
    else:
        last, outputs = _loop_with_sequences(start, body)
    return *last, *outputs


def _loop_with_sequences(start: _Start, body: Subgraph) -> tuple[list[Any], list[Value]]:
    if found := control.unrolled(*start, _MOST_UNROLLED_WITH_SEQUENCE):
        return found
    known = len(body.obstacles)
    try:
        return _PackedLoop(*start, body.graph).run()
    except (Unsupported, Abandoned):
        # A list may hold tensors of any shapes, and a step that is written out knows its number.
        if found := control.unrolled(*start, _MOST_UNROLLED_AT_NEED):
            del body.obstacles[known:]
            return found
        raise


class _Widened(Retry):
    """A step gave a value that does not fit its form; the loop is converted again."""


class _PackedLoop:
    """Carries sequences and optionals as tensors.

    Appending to a carried tensor copies it. So the items of a sequence that the body only appends
    to are given as the steps' outputs instead, and joined at the end.
    """

    def __init__(
        self,
        steps: Dim | None,
        go: Value,
        state: list[Any],
        step: control.Body,
        body: onnx.GraphProto,
    ) -> None:
        self._steps, self._go, self._state, self._step = steps, go, state, step
        self._visible = set(current().visible)
        self._forms = [Form.of([value], self._visible) for value in state]
        self._appended = [p for p in range(len(state)) if _is_only_appended_to(body, p)]

    def run(self) -> tuple[list[Any], list[Value]]:
        while True:
            try:
                last, outputs = control.loop(
                    self._steps, self._go, self._pack(self._state), self._packed_step
                )
                break
            except _Widened:
                continue
        state = self._unpack(last)
        for place, rows in zip(self._appended, outputs, strict=False):
            state[place] = chain([self._state[place], Pieces(rows)])
        return state, outputs[len(self._appended) :]

    def _pack(self, state: list[Any]) -> list[Value]:
        carried = (place for place in range(len(state)) if place not in self._appended)
        return [tensor for place in carried for tensor in self._forms[place].pack(state[place])]

    def _unpack(self, tensors: list[Value]) -> list[Any]:
        given = iter(tensors)
        return [[] if p in self._appended else f.unpack(given) for p, f in enumerate(self._forms)]

    def _packed_step(self, number: Dim, tensors: list[Value]) -> tuple[Value, Any, list[Value]]:
        again, after, outputs = self._step(number, self._unpack(tensors))
        before = self._forms, self._appended
        triples = zip(self._state, after, self._forms, strict=True)
        self._forms = [
            Form.of([first, later], self._visible, form) for first, later, form in triples
        ]
        items = {place: self._forms[place].item for place in self._appended}
        self._appended = [p for p, item in items.items() if item and item.ragged_axis is None]
        carried = [place for place in range(len(after)) if place not in self._appended]
        if self._appended != before[1] or any(self._forms[p] != before[0][p] for p in carried):
            raise _Widened
        return again, self._pack(after), [*[after[p][0] for p in self._appended], *outputs]


def _is_only_appended_to(body: onnx.GraphProto, place: int) -> bool:
    """`place` counts among the carried values."""
    given, result = body.input[2 + place].name, body.output[1 + place].name
    readers = [node for node in body.node if {given, result} & set(reads(node))]
    returned = [output.name for output in body.output if output.name in (given, result)]
    return len(readers) == len(returned) == 1 and (
        (readers[0].op_type, readers[0].input[::2], readers[0].output[:])
        == ("SequenceInsert", [given], [result])
    )


@converts("Scan")
def _scan(
    *operands: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = None,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    node: OnnxNode,
) -> tuple[Value, ...]:
    if node.opset < 9:
        return _scan_batch(operands, body, num_scan_inputs, directions, node)
    state, lines = list(operands[:-num_scan_inputs]), list(operands[-num_scan_inputs:])
    for place, line in enumerate(lines):
        line = move_axis(line, scan_input_axes[place] if scan_input_axes else 0, 0)
        lines[place] = (
            flip(line, 0) if scan_input_directions and scan_input_directions[place] else line
        )
    last, outputs = control.scan(state, lines, lambda *xs: list(map(with_fixed_rank, body(*xs))))
    for place, output in enumerate(outputs):
        output = (
            flip(output, 0) if scan_output_directions and scan_output_directions[place] else output
        )
        outputs[place] = move_axis(output, 0, scan_output_axes[place] if scan_output_axes else 0)
    return *last, *outputs


def _scan_batch(
    operands: Any, body: Subgraph, count: int, directions: Ints, node: OnnxNode
) -> tuple[Value, ...]:
    """In opset 8 every operand had a first axis of independent items."""
    lengths, *tensors = operands
    if lengths:
        raise Unsupported("has sequence_lens, which only opset 8 had; export with a later opset")
    inner = OnnxNode(node.name, 9, node.outputs)

    def item(*own: Value) -> list[Value]:
        return list(
            _scan(
                *own, body=body, num_scan_inputs=count, scan_input_directions=directions, node=inner
            )
        )

    return tuple(control.scan([], tensors, item)[1])
