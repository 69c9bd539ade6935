"""Calls of the C in `runtime/`, by which a library raises an error or gets a random key.

A kernel cannot raise, so checks fill in a table. Each row starts with 0, or with the number (from
1) of the message to raise; the numbers to put into that message follow.

Such calls would split a CUDA graph or be captured in it. Where they can wait until the start or
the end of `main`, a front end therefore leaves them to `packaging/guard_main.py`, in attributes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

# Stands in a message for the next number of the row.
NUMBER = "\x01"
# Of a table that a kernel writes: the message, the value that was wrong, and its limit.
KERNEL_ROW = 3

# Attributes of `main`. A list of (test, message, numbers) on the sizes of its inputs:
REQUIREMENTS = "tensorkiln.requirements"
# A list of messages for each table that it returns after the model's outputs:
FINDINGS = "tensorkiln.findings"

SOURCES = {
    "tensorkiln_check": ["faults.c"],
    "tensorkiln_next_key": ["keys.c"],
}

SizeTest = tuple[tirx.Expr, str, Sequence[tirx.Expr]]


def call(name: str, *arguments: Any, returns: Any = None) -> relax.Call:
    """Relax takes it to be impure, so it keeps its place and ends a dataflow block."""
    return relax.Call(relax.ExternFunc(name), arguments, ty_args=[returns or relax.AnyType()])


def check_sizes(tests: Sequence[SizeTest]) -> relax.Call:
    """Raises the message of the first test that does not hold."""
    width, zero = 1 + max(len(numbers) for _, _, numbers in tests), _integer(0)
    rows: list[tirx.Expr] = []
    for place, (holds, _, numbers) in enumerate(tests, 1):
        rows += [tirx.Select(holds, zero, _integer(place)), *numbers, *[zero] * width][:width]
    messages = _strings([message for _, message, _ in tests])
    return call("tensorkiln_check", relax.ShapeExpr(rows), _integer(width), *messages)


def read_table(table: relax.Expr) -> relax.Call:
    """Waits for all that the device has been given."""
    return call("vm.builtin.tensor_to_shape", table, returns=relax.ShapeType())


def check_table(rows: relax.Expr, messages: Sequence[str]) -> relax.Call:
    return call("tensorkiln_check", rows, _integer(KERNEL_ROW), *_strings(messages))


def _integer(number: int) -> tirx.Expr:
    return tirx.IntImm("int64", number)


def _strings(messages: Sequence[str]) -> list[tvm.ir.StringImm]:
    return [tvm.ir.StringImm(message) for message in messages]


def key_parameter(main: relax.Function) -> relax.Var | None:
    """A model that draws random numbers takes their key as a shape of one entry."""
    return next((each for each in main.params if isinstance(each.ty, relax.ShapeType)), None)
