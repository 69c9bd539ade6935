"""The table of ONNX operators that have a converter.

A converter takes the node's inputs in order (None for one left out) and its attributes as
keyword-only parameters. Its signature is thus the list of attributes that it honours, and a node
with any other is refused. A parameter called `node` receives a `Node`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from tensorkiln_compiler.frontends.conversion import Obstacle
from tensorkiln_compiler.frontends.graph.value import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True)
class OnnxNode:
    name: str
    opset: int
    outputs: list[str]

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])


@dataclass(frozen=True)
class Subgraph:
    """Called with values for its inputs, it converts its nodes and gives its outputs."""

    graph: onnx.GraphProto
    convert: Callable[[Sequence[Any]], list[Any]]
    # Those of the whole model, to which a call adds its own.
    obstacles: list[Obstacle]

    def __call__(self, *operands: Any) -> list[Any]:
        return self.convert(operands)


@dataclass(frozen=True)
class OnnxConverter:
    function: Callable[..., Any]
    keywords: frozenset[str]
    only: Mapping[str, Any]


CONVERTERS: dict[str, OnnxConverter] = {}


def converts(
    *names: str, passes_on: tuple[str, ...] = (), only: Mapping[str, Any] | None = None
) -> Callable[[Function], Function]:
    """An operator outside the default domain is named as `domain::Operator`.

    `passes_on` lists the attributes that the converter takes as `**rest`. `only` has those that
    it honours at one value: ONNX Runtime writes its defaults into the files that it saves.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY).union(
            passes_on
        )
        CONVERTERS.update(dict.fromkeys(names, OnnxConverter(function, keywords, only or {})))
        return function

    return register


def convert_all(functions: dict[str, Callable[..., Any]], domain: str = "") -> None:
    for name, function in functions.items():
        converts(f"{domain}::{name}" if domain else name)(function)


def dtype_of(element_type: int) -> str:
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return "string" if name == "object" else name


def choice(attribute: str, given: Any, options: dict[Any, T]) -> T:
    if given not in options:
        raise Unsupported(f"has {attribute}={given!r}, where only {list(options)} are supported")
    return options[given]


def one_of(attribute: str, given: T, *options: T) -> T:
    return choice(attribute, given, {option: option for option in options})
