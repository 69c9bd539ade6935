"""ONNX's branches, loops, sequences and optionals. A sequence is a Python list of values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln_compiler.frontends.graph import control, dims, movement
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip
from tensorkiln_compiler.frontends.graph.indexing import check_range, take
from tensorkiln_compiler.frontends.graph.movement import concat, flip, move_axis, squeeze, stack
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.table import OnnxNode, convert_all, converts

Subgraph = Callable[..., list[Any]]
Ints = list[int] | None


class Absent:
    """An optional that holds nothing."""


@converts("If")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple(control.branch(condition, then_branch, else_branch))


@converts("Loop")
def _loop(
    most: Value | None = None, go: Value | None = None, *state: Value, body: Subgraph
) -> tuple[Value, ...]:
    def step(number: Dim, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        again, *results = body(constant(number, "int64"), constant(True), *carried)
        return again if go else constant(True), results[: len(state)], results[len(state) :]

    steps = read_sizes(clip(most, 0, dims.LARGEST))[0] if most else None
    last, outputs = control.loop(steps, go or constant(True), list(state), step)
    return *last, *outputs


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
    last, outputs = control.scan(state, lines, body)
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


def _position(position: Value | None, default: int) -> int:
    return position.ints("its position")[0] if position else default


@converts("SplitToSequence")
def _split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if split and split.rank:
        return movement.split(x, axis, read_sizes(split))
    size, each = x.shape[axis], read_sizes(split)[0] if split else 1
    count = dims.ceildiv(size, each)
    if not isinstance(count, int):
        raise Unsupported("splits into a number of parts that is known only at run time")
    parts = movement.split(x, axis, [*[each] * (count - 1), size - each * (count - 1)])
    return parts if keepdims or split else [squeeze(part, axis) for part in parts]


@converts("SequenceAt")
def _sequence_at(items: list[Value], position: Value) -> Value:
    if position.is_constant:
        return items[_position(position, 0)]
    if len({item.shape for item in items}) > 1:
        raise Unsupported("picks at run time from tensors of different shapes")
    check_range(position, len(items))
    return take(stack(items, 0), movement.reshape(position, []), 0)


@converts("SequenceInsert")
def _sequence_insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    at = _position(position, len(items))
    return [*items[:at], item, *items[at:]]


@converts("SequenceErase")
def _sequence_erase(items: list[Value], position: Value | None = None) -> list[Value]:
    return movement.replaced(items, _position(position, -1) % len(items))


@converts("SequenceMap")
def _sequence_map(
    items: list[Value], *others: Any, body: Subgraph, node: OnnxNode
) -> tuple[list[Value], ...]:
    rows = [
        body(item, *[o[i] if isinstance(o, list) else o for o in others])
        for i, item in enumerate(items)
    ]
    return tuple([row[column] for row in rows] for column in range(len(node.outputs)))


convert_all(
    {
        "SequenceEmpty": lambda *, dtype=1: [],
        "SequenceConstruct": lambda *items: list(items),
        "SequenceLength": lambda items: constant(len(items), "int64"),
        "ConcatFromSequence": lambda items, *, axis, new_axis=0: (stack if new_axis else concat)(
            items, axis
        ),
        "Optional": lambda x=None, *, type=None: Absent() if x is None else x,
        "OptionalHasElement": lambda x=None: constant(x is not None and not isinstance(x, Absent)),
        "OptionalGetElement": lambda x: x,
    }
)
