"""Recurrent layers. One matrix product projects all the inputs; one kernel then walks the steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph import team_kernel
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import unify
from tensorkiln_compiler.frontends.graph.elementwise import where
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    full,
    iota,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import linear, matmul
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value

Activation = Callable[[tirx.Expr], tirx.Expr]


@dataclass
class Cell:
    """Gates are in ONNX's order: input, output, forget, cell; or update, reset, hidden."""

    kind: str
    activations: Sequence[Activation]
    input_weights: Value
    hidden_weights: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    peepholes: Value | None = None
    # Whether a GRU applies its reset gate to the product with the hidden weights, or before it.
    resets_product: bool = True
    # Whether an LSTM's forget gate is one minus its input gate.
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

    inputs = [
        projected,
        swap_axes(cell.hidden_weights.to(dtype)),
        given(cell.hidden_bias, width),
        given(cell.peepholes, 3 * size),
        given(hidden, batch, size),
        given(memory, batch, size),
        full([batch], steps, "int64") if lengths is None else conform(lengths.to("int64"), [batch]),
    ]
    shapes = [[steps, batch, size], [batch, size], [batch, size], [batch, width], [batch, size]]

    def write(kernel: TeamKernel, *arrays: Array) -> None:
        _RecurrenceKernel(kernel, cell, *arrays).write(reverse)

    results = team_kernel.run(cell.kind, write, inputs, [(shape, dtype) for shape in shapes])
    return [result.to(x.dtype) for result in results[:3]]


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
    cell: Cell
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

    def write(self, reverse: bool) -> None:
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
                t = length - 1 - step if reverse else step
                self._multiply(self.hidden, b, 0, self.products.shape[1])
                if self.cell.kind == "gru" and not self.cell.resets_product:
                    with kernel.shared(size) as j:
                        gate = self.cell.activations[0](self._gate(t, b, size + j))
                        self.reset[b, j] = gate * self.hidden[b, j]
                    self._multiply(self.reset, b, 2 * size, size)
                with kernel.shared(size) as j:
                    self.hidden[b, j] = self._next_hidden(t, b, j, size)
                    self.outputs[t, b, j] = self.hidden[b, j]

    def _multiply(self, vector: Array, b: Any, first: Any, count: Any) -> None:
        kernel, size = self.kernel, vector.shape[1]
        if kernel.on_gpu:
            with kernel.shared(count) as j:
                total = kernel.variable(self.bias[first + j], vector.dtype)
                with kernel.serial(size) as k:
                    total[0] = total[0] + vector[b, k] * self.weights[k, first + j]
                self.products[b, first + j] = total[0]
            return
        with kernel.serial(count) as j:
            self.products[b, first + j] = self.bias[first + j]
        # With the outputs innermost, LLVM vectorizes it.
        with kernel.serial(size) as k, kernel.serial(count) as j:
            term = vector[b, k] * self.weights[k, first + j]
            self.products[b, first + j] = self.products[b, first + j] + term

    def _gate(self, t: Any, b: Any, j: Any) -> tirx.Expr:
        return self.projected[t, b, j] + self.products[b, j]

    def _next_hidden(self, t: Any, b: Any, j: Any, size: Any) -> tirx.Expr:
        gates = [self._gate(t, b, n * size + j) for n in range(4)]
        one = tirx.const(1, self.hidden.dtype)
        if self.cell.kind == "rnn":
            return self.cell.activations[0](gates[0])
        if self.cell.kind == "gru":
            f, g = self.cell.activations
            product = self.products[b, 2 * size + j]
            product = f(gates[1]) * product if self.cell.resets_product else product
            candidate = g(self.projected[t, b, 2 * size + j] + product)
            return (one - f(gates[0])) * candidate + f(gates[0]) * self.hidden[b, j]
        f, g, h = self.cell.activations
        memory = self.memory[b, j]
        enter = f(gates[0] + self.peepholes[j] * memory)
        forget = (
            one - enter
            if self.cell.coupled
            else f(gates[2] + self.peepholes[2 * size + j] * memory)
        )
        self.memory[b, j] = forget * memory + enter * g(gates[3])
        return f(gates[1] + self.peepholes[size + j] * self.memory[b, j]) * h(self.memory[b, j])
