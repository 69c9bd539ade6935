"""Recurrent layers. One matrix product projects all the inputs; one kernel then walks the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph import team_kernel
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import unify
from tensorkiln_compiler.frontends.graph.elementwise import where
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    full,
    iota,
    pad,
    permute,
    reshape,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import linear, matmul
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.operators.serial import Activation, Recurrence, Unit

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass
class Cell:
    """`Recurrence` describes the fields that it shares."""

    kind: str
    activations: Sequence[Activation]
    input_weights: Value
    hidden_weights: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    peepholes: Value | None = None
    resets_product: bool = True
    coupled: bool = False


def run_cell(
    cell: Cell,
    x: Value,
    hidden: Value | None,
    memory: Value | None,
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """From [steps, batch, features]: every step's output, and the last hidden and cell state."""
    projected = linear(x, cell.input_weights, cell.input_bias).widened()
    (steps, batch, width), dtype = projected.shape, projected.dtype
    size = cell.hidden_weights.shape[1]

    def given(value: Value | None, *shape: Any) -> Value:
        if value is None:
            return full(shape, 0, dtype)
        return conform(value.to(dtype), list(map(unify, value.shape, shape)))

    weights = cell.hidden_weights.to(dtype)
    inputs = [
        projected,
        swap_axes(weights) if current().on_gpu else _in_blocks(weights, _GATES[cell.kind]),
        given(cell.hidden_bias, width),
        given(cell.peepholes, 3 * size),
        given(hidden, batch, size),
        given(memory, batch, size),
        full([batch], steps, "int64") if lengths is None else conform(lengths.to("int64"), [batch]),
    ]
    shapes = [[steps, batch, size], [batch, size], [batch, size], [batch, width], [batch, size]]

    def write(kernel: TeamKernel, *arrays: Array) -> None:
        _RecurrenceKernel(kernel, operator, *arrays).write()

    operator = Recurrence(
        cell.kind,
        cell.activations,
        reverse,
        cell.resets_product,
        cell.coupled,
        cell.hidden_weights.dtype,
    )
    outputs = [(shape, dtype) for shape in shapes]
    results = team_kernel.run(cell.kind, write, inputs, outputs, operator)
    return [result.to(x.dtype) for result in results[:3]]


def _in_blocks(weights: Value, gates: int) -> Value:
    size, block = weights.shape[1], Recurrence.BLOCK
    padded = pad(reshape(weights, [gates, size, size]), [(0, -size % block), (0, 0)])
    return permute(reshape(padded, [gates, (size + block - 1) // block, block, size]), [1, 0, 3, 2])


def run_projected(
    cell: Cell, projection: Value, x: Value, hidden: Any, memory: Value | None, reverse: bool
) -> list[Value]:
    """An LSTM whose hidden state is narrowed by a matrix at each step.

    The matrix is folded into the hidden weights. The first hidden state is narrow already, so it
    enters as further features of the first step's input.
    """
    is_first = along(iota(x.shape[0]).equals(x.shape[0] - 1 if reverse else 0), 0, 3)
    wide = replace(
        cell,
        input_weights=concat([cell.input_weights, cell.hidden_weights], 1),
        hidden_weights=matmul(cell.hidden_weights, projection),
    )
    x = concat([x, where(is_first, unsqueeze(hidden, 0), 0)], 2)
    outputs, last, memory = run_cell(wide, x, None, memory, None, reverse)
    return [linear(outputs, projection), linear(last, projection), memory]


@dataclass
class _RecurrenceKernel:
    kernel: TeamKernel
    operator: Recurrence
    projected: Array
    weights: Array
    bias: Array
    peepholes: Array
    first_hidden: Array
    first_memory: Array
    lengths: Array
    outputs: Array
    hidden: Array
    memory: Array
    products: Array
    reset: Array

    def write(self) -> None:
        kernel, (steps, batch, size) = self.kernel, self.outputs.shape
        with kernel.teams(batch) as b:
            with kernel.shared(size) as j:
                self.hidden[b, j], self.memory[b, j] = (
                    self.first_hidden[b, j],
                    self.first_memory[b, j],
                )
                with kernel.serial(steps) as t:
                    self.outputs[t, b, j] = 0
            length = tirx.min(self.lengths[b], steps)
            with kernel.serial(steps) as step, kernel.when(step < length):
                t = length - 1 - step if self.operator.reverse else step
                self._multiply(self.hidden, b, 0, self.products.shape[1])
                if self.operator.resets_hidden:
                    with kernel.shared(size) as j:
                        self.reset[b, j] = self.operator.reset_hidden(self._unit(t, b, j))
                    self._multiply(self.reset, b, 2 * size, size)
                with kernel.shared(size) as j:
                    self.hidden[b, j] = self.operator.next_hidden(self._unit(t, b, j))
                    self.outputs[t, b, j] = self.hidden[b, j]

    def _multiply(self, vector: Array, b: Any, first: Any, count: Any) -> None:
        kernel, size = self.kernel, vector.shape[1]
        with kernel.shared(count) as j:
            total = kernel.variable(self.bias[first + j], vector.dtype)
            with kernel.serial(size) as k:
                total[0] = total[0] + vector[b, k] * self._weight(k, first + j)
            self.products[b, first + j] = total[0]

    def _weight(self, k: Any, column: Any) -> tirx.Expr:
        if len(self.weights.shape) == 2:
            return self.weights[k, column]
        size, block = self.weights.shape[2:]
        return self.weights[column % size // block, column // size, k, column % size % block]

    def _unit(self, t: Any, b: Any, j: Any) -> Unit:
        size = self.hidden.shape[1]
        return Unit(
            lambda gate: self.projected[t, b, gate * size + j],
            lambda gate: self.products[b, gate * size + j],
            lambda gate: self.peepholes[gate * size + j],
            self.hidden[b, j],
            self.memory[b, j],
            lambda value: self.memory.__setitem__((b, j), value),
        )
