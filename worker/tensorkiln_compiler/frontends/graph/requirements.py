"""Conditions on sizes, which a library tests on the host before the kernels that rely on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.ir.host_calls import NUMBER, SizeTest

_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Requirement:
    test: tirx.Expr
    # The same test, on sizes by the names of their symbols.
    holds: Callable[[Mapping[str, int]], bool]
    symbols: set[Symbol]
    # What is wrong when it fails, with NUMBER in the place of each of `numbers`.
    message: str
    numbers: Sequence[Dim]
    # Whether it sets a formula equal to a number, as a constant Reshape does.
    pins: bool = False

    def size_test(self) -> SizeTest:
        return self.test, self.message, [dims.to_tvm(number) for number in self.numbers]

    def complaint(self, sizes: Mapping[str, int]) -> str:
        first, *pieces = self.message.split(NUMBER)
        numbers = (dims.substitute(number, sizes) for number in self.numbers)
        return first + "".join(f"{n}{piece}" for n, piece in zip(numbers, pieces, strict=True))


def relation(
    left: Dim, compare: Callable[[Any, Any], Any], right: Dim, message: str, numbers: Sequence[Dim]
) -> Requirement:
    """`compare` is `operator.le` or `operator.eq`."""
    is_equation = compare is operator.eq
    return Requirement(
        (tirx.EQ if is_equation else tirx.LE)(dims.to_tvm(left), dims.to_tvm(right)),
        lambda sizes: compare(dims.substitute(left, sizes), dims.substitute(right, sizes)),
        set().union(*map(dims.symbols_in, (left, right, *numbers))),
        message,
        numbers,
        pins=is_equation and (isinstance(left, int) or isinstance(right, int)),
    )


def quoted(text: object) -> str:
    """A model's own words for a message, with any control character escaped."""
    return repr(str(text)[:_LONGEST_QUOTE])


def about(node: str, problem: str) -> str:
    return f"Node {quoted(node)} {problem}."
