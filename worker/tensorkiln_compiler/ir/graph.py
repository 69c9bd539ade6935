"""A mutable view of straight-line Relax code, for passes that rewrite a few nodes at a time.

Relax's own mutators copy the whole function for each change and cannot say who uses a value.
A node is a Relax call, whose type Relax infers, or one of the operators in `operators/`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.relax_code import (
    is_tensor_constant,
    map_operands,
    op_name,
    operands,
)
from tensorkiln_compiler.ir.replaceable import Array, Replaceable

_VIEWS = ("permute_dims", "reshape")
_LAYOUT_OPS = (*_VIEWS, "astype")
# The graph is valid after each step, so rules that undo each other cost speed and not the job.
_STEPS_FOR_A_NODE = 50


@dataclass(eq=False)
class Node:
    op: str
    var: relax.Var
    """Stands for this node's value in the `expression` of its users."""
    inputs: list[Node] = field(default_factory=list)
    expression: Any = None
    operator: Any = None
    array: Array | None = None
    origins: tuple[str, ...] = ()
    users: list[Node] = field(default_factory=list, repr=False)
    depth: int = 0
    """Computing steps between the inputs and this node when it was made."""

    @property
    def attrs(self) -> Any:
        return self.expression.attrs

    @property
    def has_shape(self) -> bool:
        ty = self.var.ty
        return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)

    @property
    def shape(self) -> list[Extent]:
        return [extents.plain(extent) for extent in self.var.ty.shape.values]

    @property
    def rank(self) -> int:
        return int(self.var.ty.ndim)

    @property
    def dtype(self) -> str:
        return str(self.var.ty.dtype)

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has one element."""
        if not isinstance(self.array, np.ndarray) or self.array.size != 1:
            return None
        return float(self.array.reshape(()).astype("float64"))

    @property
    def only_user(self) -> Node | None:
        users = set(self.users)
        return users.pop() if len(users) == 1 else None


Rule = Callable[["Graph", Node], Node | None]
"""Returns the node that takes this one's place, or None to leave it."""


class Graph:
    def __init__(self, builder: relax.BlockBuilder, weights: Mapping[Any, Replaceable]) -> None:
        """`weights` are the parameters that passes may treat as constants."""
        self.builder, self._weights = builder, weights
        self.outputs: list[Node] = []
        self.kept: frozenset[str] = frozenset()
        """The model's nodes that stay in its own precision."""
        self._by_var: dict[Any, Node] = {}
        self._created: list[Node] = []

    def read(self, binding: relax.VarBinding) -> None:
        """Add a binding of the original function."""
        value = binding.value
        if isinstance(value, relax.Var) or is_tensor_constant(value):
            self._by_var[binding.var] = self._operand(value)
            return
        inputs = [self._operand(operand) for operand in operands(value)]
        origins = (str(value.span.source_name.name),) if value.span else ()
        node = Node(op_name(value), binding.var, inputs, value, origins=origins)
        self._add(node)

    def keep(self, var: relax.Var) -> None:
        """Mark a value that code outside this graph uses."""
        self.outputs.append(self._add(Node("output", var, [self._operand(var)]), index=False))

    def is_kept(self, node: Node) -> bool:
        return not self.kept.isdisjoint(node.origins)

    def call(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
        """A call of a function of `relax.op`, with nodes in place of tensors."""

        def unwrap(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [unwrap(item) for item in argument]
            return argument.var if isinstance(argument, Node) else argument

        return self._from_expression(make(*map(unwrap, arguments), **options))

    def like(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The same Relax operator on other inputs."""
        replacements = iter(inputs)
        expression = map_operands(node.expression, lambda _: next(replacements).var)
        return self._from_expression(expression)

    def apply(
        self, operator: Any, inputs: Sequence[Node], shape: Sequence[Extent], dtype: str
    ) -> Node:
        """A call of one of our own operators."""
        ty = relax.TensorType([extents.as_expression(extent) for extent in shape], dtype)
        var = relax.DataflowVar("value", ty)
        return self._add(Node(operator.name, var, list(inputs), operator=operator))

    def constant(self, array: Array) -> Node:
        array = array if isinstance(array, Replaceable) else np.asarray(array)
        var = relax.DataflowVar("constant", relax.TensorType(array.shape, str(array.dtype)))
        return self._add(Node("constant", var, array=array))

    def permute(self, node: Node, axes: Sequence[int]) -> Node:
        if node.op == "permute_dims":
            earlier = permutation(node)
            node, axes = node.inputs[0], [earlier[axis] for axis in axes]
        if list(axes) == sorted(axes):
            return node
        if node.array is not None:
            return self.constant(node.array.transpose(axes))
        return self.call(relax.op.permute_dims, node, list(axes))

    def reshape(self, node: Node, shape: Sequence[Extent]) -> Node:
        if node.op == "reshape" and node.inputs[0].has_shape:
            node = node.inputs[0]
        if extents.same_shape(node.shape, shape):
            return node
        if node.array is not None and extents.is_static(*shape):
            return self.constant(node.array.reshape([extents.plain(size) for size in shape]))
        target = relax.ShapeExpr([extents.as_expression(extent) for extent in shape])
        return self.call(relax.op.reshape, node, target)

    def expand(self, node: Node, shape: Sequence[Extent]) -> Node:
        if extents.same_shape(node.shape, shape):
            return node
        target = relax.ShapeExpr([extents.as_expression(extent) for extent in shape])
        return self.call(relax.op.broadcast_to, node, target)

    def cast(self, node: Node, dtype: str) -> Node:
        if node.dtype == dtype:
            return node
        if node.array is not None:
            return self.constant(node.array.astype(dtype))
        return self.call(relax.op.astype, node, dtype)

    def nodes(self) -> Iterator[Node]:
        """Every node that an output needs, each after its inputs."""
        seen: set[Node] = set()
        stack = [(node, False) for node in reversed(self.outputs)]
        while stack:
            node, ready = stack.pop()
            if ready:
                yield node
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend((source, False) for source in reversed(node.inputs))

    def rewrite(self, *rules: Rule) -> None:
        """Try the rules on each node, inputs first, and again on the nodes that they make."""
        self.prune()
        pending = list(self.nodes())[::-1]
        steps = _STEPS_FOR_A_NODE * len(pending)
        while pending and steps:
            node = pending.pop()
            if not node.users or not node.inputs:
                continue
            if not all(value.has_shape for value in (node, *node.inputs)):
                continue
            for rule in rules:
                result = rule(self, node)
                if result is not None and result is not node:
                    self.replace(node, result)
                    pending.extend(reversed(self.prune()))
                    steps -= 1
                    break
                self.prune()

    def prune(self) -> list[Node]:
        """Drop the newly made nodes that nothing uses, and return the others."""
        created, self._created = self._created, []
        for node in reversed(created):
            self._release(node)
        return [node for node in created if node.users]

    def replace(self, old: Node, new: Node) -> None:
        """For a rule that stands in for more nodes than the one that it was given."""
        for user in old.users:
            user.inputs = [new if source is old else source for source in user.inputs]
        new.users.extend(old.users)
        old.users = []
        gone = [node for node in self._release(old) if node is old or node.op not in _LAYOUT_OPS]
        origins = tuple(dict.fromkeys(name for node in reversed(gone) for name in node.origins))
        for node in self._created:
            node.origins = node.origins or origins

    def _release(self, node: Node) -> list[Node]:
        released, stack = [], [node]
        while stack:
            node = stack.pop()
            if node.users or node.op == "output":
                continue
            released.append(node)
            for source in node.inputs:
                source.users.remove(node)
            stack.extend(dict.fromkeys(node.inputs))
            node.inputs, node.array = [], None
        return released

    def _operand(self, value: Any) -> Node:
        if value in self._by_var:
            return self._by_var[value]
        if is_tensor_constant(value):
            return self.constant(as_array(value.value))
        if value in self._weights:
            return self.constant(self._weights[value])
        return self._add(Node("input", value))

    def _from_expression(self, expression: Any) -> Node:
        expression = self.builder.normalize(expression)
        inputs = [self._operand(operand) for operand in operands(expression)]
        var = relax.DataflowVar("value", expression.ty)
        return self._add(Node(op_name(expression), var, inputs, expression))

    def _add(self, node: Node, index: bool = True) -> Node:
        for source in node.inputs:
            source.users.append(node)
            node.depth = max(node.depth, source.depth + (node.op not in _VIEWS))
        if index:
            self._by_var[node.var] = node
        self._created.append(node)
        return node


def permutation(node: Node) -> list[int]:
    """The axes of a `permute_dims`."""
    if node.attrs.axes is None:
        return list(range(node.rank))[::-1]
    return [int(axis) % node.rank for axis in node.attrs.axes]


def inverse(axes: Sequence[int]) -> list[int]:
    return [list(axes).index(axis) for axis in range(len(axes))]


def reduced_axes(node: Node) -> list[int]:
    """The axes of a reduction such as `mean`."""
    rank = node.inputs[0].rank
    return sorted(range(rank) if node.attrs.axis is None else (a % rank for a in node.attrs.axis))


ELEMENTWISE = frozenset(
    {
        "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atanh", "ceil", "clip",
        "cos", "cosh", "divide", "equal", "erf", "exp", "floor", "greater", "greater_equal",
        "isfinite", "isinf", "isnan", "less", "less_equal", "log", "logical_and", "logical_not",
        "logical_or", "maximum", "minimum", "multiply", "negative", "nn.gelu", "nn.gelu_tanh",
        "nn.leakyrelu", "nn.relu", "nn.selu", "nn.silu", "nn.softplus", "not_equal", "power",
        "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan",
        "tanh", "where", "quantize", "dequantize",
    }
)  # fmt: skip
