"""RNN, GRU and LSTM. In each step, threads share out the hidden units, and so the weights.

A task is one block of units for some rows of the batch. It sums that block's products in
registers, for a few rows at a time, and applies the gates to them in vectors. Each thread gets the
same blocks in every step, so weights that fit its cache stay there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    fma,
    least,
    load,
    parts,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.functions import expanded
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.tile import SUMS_IN_FLIGHT, tile_heights
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Recurrence, Unit
from tensorkiln_compiler.schedules.candidate import Settings

_BLOCK = Recurrence.BLOCK
_TILES_A_TASK = 8


class BlockedRecurrence:
    source = "cpu.recurrence"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not isinstance(kernel.written_operator, Recurrence):
            return []
        weights = kernel.buffers[1]
        return [{}] if str(weights.dtype) == "float32" and extents.is_static(*weights.shape) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return _Writer(kernel, Machine.of(target)).write()


class _Writer:
    def __init__(self, kernel: FusedKernel, machine: Machine) -> None:
        assert isinstance(kernel.written_operator, Recurrence)
        self.kernel, self.machine, self.code = kernel, machine, Code()
        self.operator = kernel.written_operator
        self.projected, self.weights, self.bias, self.peepholes, *rest = kernel.buffers
        self.first_hidden, self.first_memory, self.lengths, *rest = rest
        self.outputs, self.hidden, self.memory, self.products, self.reset = rest
        self.steps, self.batch, self.size = shape_of(self.outputs)
        self.blocks, self.gates = shape_of(self.weights)[:2]
        if extents.is_static(self.batch):
            tallest = tile_heights(machine, _BLOCK, self.batch)[0]
            self.heights = [h for h in (tallest, self.batch % tallest) if h]
        else:
            tallest = machine.most_rows(_BLOCK)
            self.heights = list(dict.fromkeys([tallest, parts(tallest, 3), 1]))

    def write(self) -> tirx.PrimFunc:
        code, count = self.code, self.batch * self.size
        # A step reads one half and writes the other.
        self.states = code.workspace(2 * count)
        with code.loop(count) as at:
            code.store(self.states, at, load(self.first_hidden, at))
            code.store(self.memory, at, load(self.first_memory, at))
        with code.loop(self.steps) as step:
            old, new = (code.keep((step + side) % 2 * count) for side in (0, 1))
            if self.operator.resets_hidden:
                self._stage(step, old, None, self.states, old, range(2))
                self._stage(step, old, new, self.reset, 0, range(2, 3))
            else:
                self._stage(step, old, new, self.states, old, range(self.gates))
        with code.loop(count) as at:
            code.store(self.hidden, at, load(self.states, self.steps % 2 * count + at))
        return code.finish(self.kernel.func)

    def _stage(
        self, step: Value, old: Value, new: Value, rows: Buffer, start: Value, gates: range
    ) -> None:
        """Multiplies `rows` for these gates. Without `new`, it gives the reset hidden state."""
        code, tallest = self.code, self.heights[0]
        tiles = parts(self.batch, tallest)
        shares = parts(tiles, _TILES_A_TASK)
        # Few rows wait for their weights as long as this many would.
        work = max(4, self.kernel.size(self.batch)) * len(gates) * self.size**2
        parallel = self.machine.is_worth_threads(None, work)
        with code.loop(shares * self.blocks, parallel=parallel) as task:
            share, block = code.unravel(task, [shares, self.blocks])
            with code.loop(least(tiles - share * _TILES_A_TASK, _TILES_A_TASK)) as tile:
                first = code.keep((share * _TILES_A_TASK + tile) * tallest)
                count = code.keep(least(self.batch - first, tallest))
                sums = code.local(tallest * self.gates * _BLOCK)

                def row_start(row: Value) -> Value:
                    # A last tile repeats its last row.
                    return start + least(first + row, self.batch - 1) * self.size

                self._for_height(
                    count,
                    lambda height: self._multiply(height, rows, row_start, block, gates, sums),
                )
                with code.loop(count) as row:
                    self._finish(step, old, new, first + row, block, gates, sums, row)

    def _for_height(self, count: Value, emit: Callable[[int], None], choice: int = 0) -> None:
        if choice == len(self.heights) - 1:
            return emit(self.heights[choice])
        with self.code.when(count > self.heights[choice + 1]):
            emit(self.heights[choice])
        with self.code.otherwise():
            self._for_height(count, emit, choice + 1)

    def _multiply(
        self,
        height: int,
        rows: Buffer,
        row_start: Callable[[Value], Value],
        block: Value,
        gates: range,
        result: Buffer,
    ) -> None:
        """`result` is `[height, gates, block]`. As many gates go at once as the registers hold."""
        code, lanes = self.code, self.machine.lanes
        fitting = (
            n for n in (4, 3, 2) if self.machine.most_rows(n * _BLOCK) >= height or height == 1
        )
        together = next((n for n in fitting if len(gates) % n == 0), 1)
        width = height * together * _BLOCK
        # With few sums, each would wait for its last addition. So steps take turns among copies.
        copies = next(
            n
            for n in (4, 2, 1)
            if self.size % n == 0 and (n * width <= SUMS_IN_FLIGHT * lanes or n == 1)
        )
        starts = code.local(height, "int64")
        with code.unrolled(height) as row:
            code.store(starts, row, row_start(row))
        with code.loop(len(gates) // together) as group:
            sums, first = code.local(copies * width), gates.start + group * together
            with code.unrolled(copies * width // lanes) as vector, code.lanes(lanes) as lane:
                code.store(sums, vector * lanes + lane, 0)
            with (
                code.loop(self.size // copies) as turn,
                code.unrolled(copies) as copy,
                code.unrolled(height) as row,
                code.unrolled(together) as gate,
                code.unrolled(_BLOCK // lanes) as vector,
                code.lanes(lanes) as lane,
            ):
                k, column = turn * copies + copy, vector * lanes + lane
                line = (block * self.gates + first + gate) * self.size + k
                at = copy * width + (row * together + gate) * _BLOCK + column
                value, weight = (
                    load(rows, load(starts, row) + k),
                    load(self.weights, line * _BLOCK + column),
                )
                code.store(sums, at, fma(value, weight, load(sums, at)))
            with (
                code.unrolled(height) as row,
                code.unrolled(together) as gate,
                code.unrolled(_BLOCK // lanes) as vector,
                code.lanes(lanes) as lane,
            ):
                column = vector * lanes + lane
                at = (row * together + gate) * _BLOCK + column
                total = sum((load(sums, n * width + at) for n in range(1, copies)), load(sums, at))
                code.store(result, (row * self.gates + first + gate) * _BLOCK + column, total)

    def _finish(
        self,
        step: Value,
        old: Value,
        new: Value,
        b: Value,
        block: Value,
        gates: range,
        sums: Buffer,
        row: Value,
    ) -> None:
        code, size, width = self.code, self.size, self.gates * self.size
        length = code.keep(least(load(self.lengths, b), self.steps))
        t = code.keep(length - 1 - step if self.operator.reverse else step)

        def unit_at(lane: Value) -> Unit:
            j = block * _BLOCK + lane

            def product(gate: int) -> Value:
                if gate not in gates:
                    return load(self.products, b * width + gate * size + j)
                own = load(sums, (row * self.gates + gate) * _BLOCK + lane)
                return own + load(self.bias, gate * size + j)

            return Unit(
                lambda gate: load(self.projected, (t * self.batch + b) * width + gate * size + j),
                product,
                lambda gate: load(self.peepholes, gate * size + j),
                load(self.states, old + b * size + j),
                load(self.memory, b * size + j),
                lambda value: code.store(self.memory, b * size + j, expanded(value)),
            )

        with code.when(step < length):
            for lane in code.strip(block, _BLOCK, size):
                unit, j = unit_at(lane), block * _BLOCK + lane
                if new is None:
                    code.store(self.products, b * width + j, unit.product(0))
                    code.store(self.reset, b * size + j, expanded(self.operator.reset_hidden(unit)))
                    continue
                at = new + b * size + j
                code.store(self.states, at, expanded(self.operator.next_hidden(unit)))
                code.store(self.outputs, (t * self.batch + b) * size + j, load(self.states, at))
        if new is not None:
            with code.otherwise(), code.loop(least(size - block * _BLOCK, _BLOCK)) as lane:
                at = b * size + block * _BLOCK + lane
                code.store(self.states, new + at, load(self.states, old + at))
                code.store(self.outputs, step * self.batch * size + at, 0)
