"""Squeeze without axes, whose result has fewer axes in a call where a symbolic size is 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from tensorkiln_compiler.frontends.graph import control, dims, movement
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.onnx.table import converts

_ON_EACH_ELEMENT = frozenset(
    """Abs Add And Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity LeakyRelu Less LessOrEqual Log Max Min Mul Neg Not Or Pow
    Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where""".split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class Squeezed:
    """A tensor that lacks each of `axes` in a call where its size is 1."""

    value: Value
    axes: tuple[int, ...]


def is_one(size: Dim) -> Value:
    return constant(dims.equal(size, 1), "bool")


def squeezed(x: Value, axes: Sequence[int]) -> Value | Squeezed:
    """Drops those of the axes that are known to have a size of 1 here."""
    known = {axis: control.decided(is_one(x.shape[axis])) for axis in axes}
    dropped = [axis for axis in axes if known[axis]]
    left = [axis - sum(d < axis for d in dropped) for axis in axes if known[axis] is None]
    x = movement.squeeze(x, *dropped)
    return Squeezed(x, tuple(left)) if left else x


@converts("Squeeze")
def _squeeze(x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Any:
    axes = given.ints("its axes") if given else axes
    return movement.squeeze(x, *axes) if axes else squeezed(x, range(x.rank))


def with_fixed_rank(x: Any) -> Any:
    """For a loop's results. A call in which the rank would be another fails."""
    x = squeezed(x.value, x.axes) if isinstance(x, Squeezed) else x
    if not isinstance(x, Squeezed):
        return x
    for size in (x.value.shape[axis] for axis in x.axes):
        if dims.symbols_in(size) <= current().input_symbols:
            raise control.Fork(is_one(size))
        require(dims.equal(size, 1), 0, "squeezes a size of 1 in only some of its steps")
    return x.value


def convert_reader(
    node: onnx.NodeProto, operands: list[Any], convert: Callable[[list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """Converts once a node that computes the same numbers with those axes or without."""
    operands = [squeezed(x.value, x.axes) if isinstance(x, Squeezed) else x for x in operands]
    if not (found := [x for x in operands if isinstance(x, Squeezed)]):
        return convert(operands)
    first, *others = found
    x, plain = first.value, [o.value if isinstance(o, Squeezed) else o for o in operands]
    rest = [o for o in operands if isinstance(o, Value)]
    # The last axes, which stay in their places when counted from the end.
    kept = x.rank - 1 - max(first.axes)
    is_alike = all((o.value.shape, o.axes) == (x.shape, first.axes) for o in others)
    axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
    if node.op_type == "Reshape" and rest and _copies_no_size(rest[0]):
        return convert(plain)
    if (
        (node.op_type in _ON_EACH_ELEMENT and is_alike and all(o.rank <= kept for o in rest))
        or (node.op_type in ("Softmax", "LogSoftmax") and -kept <= axis < 0)
        or (node.op_type == "MatMul" and kept and rest == plain[1:] and plain[1].rank == 2)
    ):
        return [Squeezed(convert(plain)[0], first.axes)]
    raise control.Fork(is_one(x.shape[first.axes[0]]))


def _copies_no_size(shape: Value) -> bool:
    return shape.data is not None and all(entry != 0 for entry in shape.data.flat)
