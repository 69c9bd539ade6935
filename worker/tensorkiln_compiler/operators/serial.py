"""Operators with a serial part, which no formula for each output element can define.

A front end writes each out as a kernel that any target can run, and marks it with the operator. A
back end that has a better algorithm replaces the whole kernel, and keeps its parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tvm import tirx

from tensorkiln_compiler.ir.operator import Operator


@dataclass(frozen=True)
class Selection(Operator):
    """The places of each row's first elements in sorted order. Stable, with NaN above all numbers.

    It takes the rows, and gives as many places for each as its output is wide, and scratch space.
    """

    name: ClassVar[str] = "selection"
    descending: bool


@dataclass(frozen=True)
class Scan(Operator):
    """The running sum, prod, max, min or logsumexp of each row."""

    name: ClassVar[str] = "scan"
    kind: str


@dataclass(frozen=True)
class TruePositions(Operator):
    """Gives the positions of the bytes that are not zero, with room for all, and their count."""

    name: ClassVar[str] = "true_positions"


@dataclass(frozen=True)
class ScatterAdd(Operator):
    """A copy of `[outer, size, inner]`, with updates added along the middle axis in any order.

    It takes the tensor, the places and the updates. The places may have a last size of one, and
    those outside the axis are skipped.
    """

    name: ClassVar[str] = "scatter_add"
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "int32", "int64")


# For each activation of a recurrent layer: its formula, and its parameters' defaults.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: tirx.max(x, 0), ()),
    "tanh": (tirx.tanh, ()),
    "sigmoid": (tirx.sigmoid, ()),
    "softsign": (lambda x: x / (tirx.abs(x) + 1), ()),
    "softplus": (lambda x: tirx.max(x, 0) + tirx.log(tirx.exp(-tirx.abs(x)) + 1), ()),
    "affine": (lambda x, a, b: x * a + b, (1, 0)),
    "leakyrelu": (lambda x, a: tirx.Select(x >= 0, x, x * a), (0.01,)),
    "thresholdedrelu": (lambda x, a: tirx.Select(x > a, x, a - a), (1,)),
    "scaledtanh": (lambda x, a, b: tirx.tanh(x * b) * a, (1, 1)),
    "hardsigmoid": (lambda x, a, b: tirx.min(tirx.max(x * a + b, 0), 1), (0.2, 0.5)),
    "elu": (lambda x, a: tirx.Select(x >= 0, x, (tirx.exp(x) - 1) * a), (1,)),
}


class Activation(NamedTuple):
    name: str
    parameters: Sequence[float] = ()
    # Its argument is first clipped to plus and minus this.
    limit: float | None = None


class Unit(NamedTuple):
    """One hidden unit in one step. The functions take a gate's number."""

    projected: Callable[[int], tirx.Expr]
    # With the hidden weights, and their bias.
    product: Callable[[int], tirx.Expr]
    peephole: Callable[[int], tirx.Expr]
    hidden: tirx.Expr
    memory: tirx.Expr
    # Stores the cell's next state, which `memory` then reads.
    remember: Callable[[tirx.Expr], None]

    def gate(self, number: int) -> tirx.Expr:
        return self.projected(number) + self.product(number)


@dataclass(frozen=True)
class Recurrence(Operator):
    """An RNN, GRU or LSTM, after its inputs have been projected.

    Gates are in ONNX's order: input, output, forget, cell; or update, reset, hidden. It takes the
    projections, hidden weights, their bias, peepholes, first hidden and cell state, and lengths. It
    gives every step's output, the last two states, and two tensors of scratch space.
    """

    name: ClassVar[str] = "recurrence"
    # For a CPU the hidden weights are `[blocks, gates, size, BLOCK]`, a block of units at a time.
    BLOCK: ClassVar[int] = 16
    kind: str
    activations: Sequence[Activation]
    reverse: bool
    # Whether a GRU applies its reset gate to the product with the hidden weights, or before it.
    resets_product: bool
    # Whether an LSTM's forget gate is one minus its input gate.
    coupled: bool
    # The model's own type. The kernel's tensors have at least 32 bits.
    dtype: str

    @property
    def resets_hidden(self) -> bool:
        """Whether the last gate's product takes `reset_hidden`, and so comes after the others."""
        return self.kind == "gru" and not self.resets_product

    def reset_hidden(self, unit: Unit) -> tirx.Expr:
        return self._activate(0, unit.gate(1)) * unit.hidden

    def next_hidden(self, unit: Unit) -> tirx.Expr:
        one, activate = tirx.const(1, unit.hidden.ty.dtype), self._activate
        if self.kind == "rnn":
            return activate(0, unit.gate(0))
        if self.kind == "gru":
            product, update = unit.product(2), activate(0, unit.gate(0))
            product = activate(0, unit.gate(1)) * product if self.resets_product else product
            return (one - update) * activate(1, unit.projected(2) + product) + update * unit.hidden

        def peeping(gate: int) -> tirx.Expr:
            return activate(0, unit.gate(gate) + unit.peephole(gate) * unit.memory)

        forget = one - peeping(0) if self.coupled else peeping(2)
        unit.remember(forget * unit.memory + peeping(0) * activate(1, unit.gate(3)))
        return peeping(1) * activate(2, unit.memory)

    def _activate(self, place: int, x: tirx.Expr) -> tirx.Expr:
        (name, parameters, limit), dtype = self.activations[place], x.ty.dtype
        if limit is not None:
            x = tirx.max(tirx.min(x, tirx.const(limit, dtype)), tirx.const(-limit, dtype))
        return ACTIVATIONS[name][0](x, *[tirx.const(number, dtype) for number in parameters])
