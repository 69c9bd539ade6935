"""RNN, GRU and LSTM: one launch where the hidden weights fit in a cluster, else one for each step.

A step then fetches its weights while the one before it runs. One launch for more blocks than a
cluster would need them all on the card at once, which nothing assures where it has other work.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES, Printer
from tensorkiln_compiler.backends.cuda.rule import Replacement, shared_limit
from tensorkiln_compiler.backends.cuda.source import (
    multiprocessors,
    oldest_architecture,
    plain_launch,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, Repeated
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Recurrence, Unit

_THREADS, _UNITS = 256, 8
# In one launch: a block's warps, and the pieces of 16 bytes that a thread keeps in registers.
_WARPS, _HELD = 16, 18


class CudaRecurrence(Replacement):
    source = "cuda.recurrence"
    operator = Recurrence

    def suits(self, kernel: FusedKernel) -> bool:
        weights = kernel.buffers[1]
        return str(weights.dtype) == "float32" and extents.is_static(*weights.shape)

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch | Repeated]:
        operator, buffers = kernel.written_operator, list(kernel.buffers)
        assert isinstance(operator, Recurrence)
        if not operator.resets_hidden and (whole := _in_one_launch(kernel, operator, target)):
            return [whole]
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


def _in_one_launch(kernel: FusedKernel, operator: Recurrence, target: Target) -> Launch | None:
    (steps, batch, width), architecture = (
        map(extents.plain, kernel.buffers[0].shape),
        oldest_architecture(target),
    )
    size, is_narrow = (
        extents.plain(kernel.buffers[1].shape[0]),
        operator.dtype in HALVES and architecture >= 80,
    )
    tile, step, element_bytes = (16, 32, 2) if is_narrow else (32, 4, 4)
    clusters = (1, 2, 4, 8) if architecture >= 90 else (1,)
    for parts in clusters:
        units = math.ceil(size / parts)
        tiles = math.ceil(width // size * units / tile)
        slices = max(1, min(_WARPS // tiles, math.ceil(size / max(step, 16))))
        pieces, threads = math.ceil(size / slices / step) * (1 + is_narrow), 32 * tiles * slices
        # The fewest rows for a cluster with which all are on the card at once.
        counts = [n for n in (1, 2, 4, 8) if n * units <= threads] or [1]
        at_once = 0.85 * multiprocessors(target) / parts
        rows = next((n for n in counts if kernel.size(batch) / n <= at_once), counts[-1])
        shared = 16 * max(pieces - _HELD, 1) * threads + 4 * slices * rows * (tiles * tile + 4) + 32
        shared += 2 * rows * (slices * pieces * step // (1 + is_narrow) + 32) * element_bytes
        fits = tiles <= _WARPS and shared <= shared_limit(target)
        if fits and (pieces <= _HELD or parts == clusters[-1]):
            break
    else:
        return None
    constants = {"SIZE": size, "WIDTH": width, "PARTS": parts, "UNITS": units, "ROWS": rows}
    constants |= {
        "SLICES": slices,
        "PIECES": pieces,
        "HELD": min(pieces, _HELD),
        "THREADS": threads,
    }
    narrow = STORAGE_TYPES[operator.dtype if is_narrow else "float16"]
    header = [f"using Narrow = {narrow};", f"using Element = {narrow if is_narrow else 'float'};"]
    launch = plain_launch(
        "recur_in_place",
        target,
        constants | {"REVERSE": operator.reverse},
        [*header, *_finish(kernel, operator, is_last=True)],
        [*kernel.buffers[:10], batch, steps],
        extents.ceil_div(batch, rows) * parts,
        shared,
    )
    return replace(launch, cluster=[parts] * (parts > 1))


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
        f"namespace math = {'quick' if operator.dtype in HALVES else 'exact'};",
        f"INLINE float finish({parameters}float hidden, float& memory) {{",
        *lines,
        f"return {result};",
        "}",
    ]
