"""RNN, GRU and LSTM as a launch for each step, so that the whole card shares the step's product.

A step fetches its weights while the one before it runs. One launch for all steps would need every
block to be on the card at once, which nothing assures where the card has other work.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import Printer
from tensorkiln_compiler.backends.cuda.rule import multiprocessors
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, Repeated, launcher
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Recurrence, Unit
from tensorkiln_compiler.schedules.candidate import Settings

_THREADS, _UNITS = 256, 8
# With fewer weights, the one block that walks a sequence takes a step in less time than a launch.
_LEAST_WEIGHTS = 8192


class CudaRecurrence:
    source = "cuda.recurrence"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not isinstance(kernel.written_operator, Recurrence):
            return []
        weights = kernel.buffers[1]
        if str(weights.dtype) != "float32" or not extents.is_static(*weights.shape):
            return []
        return [{}] if extents.product(weights.shape) >= _LEAST_WEIGHTS else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, target))

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch | Repeated]:
        operator, buffers = kernel.written_operator, list(kernel.buffers)
        assert isinstance(operator, Recurrence)
        first_memory = buffers.pop(5)
        steps, batch, width = map(extents.plain, buffers[0].shape)
        size, step = extents.plain(buffers[1].shape[0]), tirx.Var("step", "int64")
        across, typical = -(-size // _UNITS), kernel.size(batch)
        # The most rows for a block that still leave most multiprocessors a block.
        busy = (n for n in (16, 8, 4, 2) if across * (typical // n) > 0.7 * multiprocessors(target))
        rows = next(busy, 1)
        constants = {"SIZE": size, "WIDTH": width, "VECTOR": math.gcd(size, 4), "ROWS": rows}
        constants |= {"UNITS": _UNITS, "THREADS": _THREADS, "REVERSE": operator.reverse}
        phases = [(0, 2), (2, 1)] if operator.resets_hidden else [(0, width // size)]
        each_step = [
            plain_launch(
                "recur",
                target,
                constants | {"FIRST_GATE": first, "GATES": gates},
                _finish(kernel, operator, is_last=first + gates == width // size),
                [*buffers, batch, steps, step],
                across * extents.ceil_div(batch, rows),
                shared_bytes=4 * (_THREADS // 32) * gates * rows * _UNITS + 16,
            )
            for first, gates in phases
        ]
        arguments = [buffers[4], first_memory, *buffers[7:9], batch * size]
        blocks = extents.ceil_div(batch * size, _THREADS)
        start = plain_launch(
            "start_recurrence", target, {"THREADS": _THREADS}, [], arguments, blocks
        )
        return [start, Repeated(step, steps, each_step)]


def _finish(kernel: FusedKernel, operator: Recurrence, is_last: bool) -> list[str]:
    """A function that gives a unit's next hidden state, or else what the last gate multiplies."""
    arrays = ("input", "product", "peephole")
    texts = ["hidden", "memory", *(f"{name}[{gate}]" for name in arrays for gate in range(4))]
    values = {text: tirx.Var("value", "float32") for text in texts}
    printer = Printer(kernel, {var: text for text, var in values.items()}, lambda *_: None)
    lines = []
    unit = Unit(
        lambda gate: values[f"input[{gate}]"],
        lambda gate: values[f"product[{gate}]"],
        lambda gate: values[f"peephole[{gate}]"],
        values["hidden"],
        values["memory"],
        lambda value: lines.append(f"memory = {printer.value(value)};"),
    )
    result = printer.value((operator.next_hidden if is_last else operator.reset_hidden)(unit))
    parameters = "".join(f"const float* {name}, " for name in arrays)
    return [
        "namespace math = exact;",
        f"INLINE float finish({parameters}float hidden, float& memory) {{",
        *lines,
        f"return {result};",
        "}",
    ]
