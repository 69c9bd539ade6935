"""The table of ATen operators that have a converter. PyTorch decomposes the others into these.

A converter takes the operator's positional arguments in the schema's order, defaults filled in,
and its keyword-only ones by name. A parameter called `out` receives the result's type, to which
the result is cast in any case.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class TorchConverter:
    function: Callable[..., Any]
    wants_type: bool
    # Whether it is linear over the reals, so that complex operands go through it part by part.
    by_parts: bool


CONVERTERS: dict[str, TorchConverter] = {}


def converts(names: str, by_parts: bool = False) -> Callable[[Function], Function]:
    """`names` is a list such as "relu max.dim": all overloads of one, and one of the other."""

    def register(function: Function) -> Function:
        converter = TorchConverter(
            function, "out" in inspect.signature(function).parameters, by_parts
        )
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return function

    return register


def convert_all(functions: dict[str, Callable[..., Any]], by_parts: bool = False) -> None:
    for names, function in functions.items():
        converts(names, by_parts)(function)


def converter_for(operator: str) -> TorchConverter | None:
    """`operator` is written as "aten.add.Tensor"."""
    name = operator.removeprefix("aten.")
    packet, _, overload = name.rpartition(".")
    is_plain = "out" not in overload.split("_") and "name" not in overload.lower()
    return CONVERTERS.get(name) or (CONVERTERS.get(packet) if is_plain else None)
