"""Walks an FX graph of ATen operators, and converts each node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import fx

from tensorkiln_compiler.frontends.conversion import Obstacle, converting
from tensorkiln_compiler.frontends.graph import control, idioms
from tensorkiln_compiler.frontends.graph.elementwise import binary, unary, where
from tensorkiln_compiler.frontends.graph.movement import concat, cut, select, unsqueeze
from tensorkiln_compiler.frontends.graph.reading import read_signed
from tensorkiln_compiler.frontends.graph.signal import Complex
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.planned import convert_planned
from tensorkiln_compiler.frontends.pytorch import (  # noqa: F401  (each fills the table)
    experts,
    factories,
    layers,
    linear_algebra,
    quantized,
    subscripts,
    tensors,
    vision,
)
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.assertions import runs_for_effect
from tensorkiln_compiler.frontends.pytorch.complex_numbers import ON_COMPLEX, TAKE_COMPLEX
from tensorkiln_compiler.frontends.pytorch.planned import role_of
from tensorkiln_compiler.frontends.pytorch.table import TorchConverter, converter_for
from tensorkiln_compiler.frontends.pytorch.vision_reference import NAMESPACE

# They say where and how a result is stored, or are covered by the cast to the node's type.
_STORAGE_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_PART_TYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

_BINARY_NUMBERS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "floor_mod", "sym_max": "maximum", "sym_min": "minimum",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "and_": "bitwise_and", "or_": "bitwise_or",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
# Python's operators on sizes and on numbers taken from tensors.
ON_NUMBERS: dict[str, Callable[..., Value]] = {
    **{
        name: (lambda a, b, kind=kind: binary(kind, a, b)) for name, kind in _BINARY_NUMBERS.items()
    },
    **{name: (lambda x, kind=name: unary(kind, x)) for name in ("floor", "ceil", "abs")},
    **dict.fromkeys(("pos", "sym_float", "sym_int", "trunc"), lambda x: x),
    **dict.fromkeys(("sqrt", "sym_sqrt", "_sym_sqrt"), lambda x: unary("sqrt", x)),
    "neg": operator.neg,
    "sym_not": lambda x: x.equals(0),
    "sym_ite": where,
}
HIGHER_ORDER = (
    "cond", "while_loop", "wrap_with_set_grad_enabled", "map_impl", "scan", "associative_scan",
)  # fmt: skip


class Abandoned(Exception):
    """A value was needed that an unsupported node would have given."""


def dtype_name(dtype: torch.dtype) -> str:
    """For a complex type, that of its parts."""
    name = str(dtype).removeprefix("torch.")
    return _PART_TYPES.get(name, name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A complex tensor gains a last axis for its two parts."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.is_floating_point() and hasattr(ml_dtypes, dtype_name(tensor.dtype)):
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return bits.numpy().view(dtype_name(tensor.dtype))
    return tensor.numpy()


def to_value(tensor: torch.Tensor) -> Value | Complex:
    value = constant(to_numpy(tensor))
    return Complex.from_pairs(value) if tensor.is_complex() else value


def operator_name(target: Any) -> str:
    return (
        str(target)
        if isinstance(target, torch._ops.OpOverload)
        else getattr(target, "__name__", str(target))
    )


def functional_name(target: Any) -> str:
    """ "aten.add_.Tensor" computes what "aten.add.Tensor" does."""
    name = operator_name(target)
    return name if "__" in name or converter_for(name) else name.replace("_.", ".")


def needed_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Those that an output or an assertion depends on."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.op in ("output", "placeholder") or runs_for_effect(node):
            needed |= {node, *node.all_input_nodes}
    return [node for node in graph.nodes if node in needed]


def is_supported(node: fx.Node) -> bool:
    if node.op != "call_function":
        return True
    name = functional_name(node.target)
    return name in ("getitem", *HIGHER_ORDER, *ON_NUMBERS) or converter_for(name) is not None


class TorchInterpreter:
    def __init__(self, main: fx.Graph) -> None:
        self._main = main
        self.obstacles: list[Obstacle] = []
        self.values: dict[fx.Node, Any] = {}

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        given = iter(inputs)
        for node in needed_nodes(module.graph):
            if node.op == "placeholder":
                self.values[node] = next(given)
            elif node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                self.values[node] = to_value(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                self.values[node] = Abandoned
                try:
                    args, kwargs = self._read(node.args), self._read(node.kwargs)
                    name = operator_name(node.target).replace(NAMESPACE, "torchvision")
                    with converting(name, node.name, args, self.obstacles, Abandoned):
                        self.values[node] = self._planned(node, args, kwargs)
                except Abandoned:
                    pass
        results = self._read(node.args[0])
        return results if isinstance(results, list) else [results]

    def _read(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._read(entry) for entry in argument]
        if isinstance(argument, dict):
            return {key: self._read(entry) for key, entry in argument.items()}
        if isinstance(argument, fx.Node) and self.values[argument] is Abandoned:
            raise Abandoned
        return self.values[argument] if isinstance(argument, fx.Node) else argument

    def _planned(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        convert = partial(self._call, node, kwargs=kwargs)
        if node.graph is not self._main or not isinstance(node.meta.get("val"), torch.Tensor):
            return convert(args)
        names = [each.name if isinstance(each, fx.Node) else "" for each in node.args]
        return convert_planned(node.name, partial(role_of, node), names, args, convert)

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, example = functional_name(node.target), node.meta.get("val")
        if name == "getitem":
            if args[1] >= len(args[0]) or args[0][args[1]] is None:
                raise Unsupported(
                    f"takes a result of {node.args[0].target} that only training needs"
                )
            return args[0][args[1]]
        if name in HIGHER_ORDER:
            return getattr(self, f"_{name}")(*args)
        if name in ON_NUMBERS:
            return _on_numbers(name, args, example)
        converter = converter_for(name)
        assert converter is not None
        for place, parameter in enumerate(node.target._schema.arguments):
            if place >= len(args) and not parameter.kwarg_only:
                args.append(kwargs.pop(parameter.name, parameter.default_value))
        kwargs = {key: value for key, value in kwargs.items() if key not in _STORAGE_OPTIONS}
        if converter.wants_type:
            kwargs["out"] = dtype_name(example.dtype)
        if name.startswith("aten.as_strided."):
            kwargs["layout"] = _layout(node.args[0].meta["val"])
        return _as_declared(_apply(name, converter, args, kwargs), example)

    def _cond(
        self, test: Any, yes: fx.GraphModule, no: fx.GraphModule, operands: list[Any]
    ) -> list[Value]:
        paths = (partial(self.run, body, operands) for body in (yes, no))
        try:
            return control.branch(typed(test, "bool"), *paths)
        except control.Fork:
            raise Unsupported("gives something other than real tensors from a branch") from None

    def _while_loop(
        self, test: fx.GraphModule, body: fx.GraphModule, state: list[Any], others: list[Any]
    ) -> list[Value]:
        def goes(carried: list[Any]) -> Value:
            return typed(self.run(test, [*carried, *others])[0], "bool")

        def step(_: Any, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            after = self.run(body, [*carried, *others])
            return goes(after), after, []

        if not all(isinstance(value, Value) for value in state):
            raise Unsupported("carries a Python number; make it a tensor")
        return control.loop(None, goes(state), state, step)[0]

    def _scan(
        self, body: fx.GraphModule, state: list[Value], lines: list[Value], others: list[Any]
    ) -> list[Value]:
        last, outputs = control.scan(
            state, lines, lambda *operands: self.run(body, [*operands, *others])
        )
        return [*last, *outputs]

    def _associative_scan(
        self, combine: fx.GraphModule, lines: list[Value], others: list[Any]
    ) -> list[Value]:
        first = [select(line, 0, 0) for line in lines]
        _, later = control.scan(
            first,
            [cut(line, 0, 1, None) for line in lines],
            lambda *operands: self.run(combine, [*operands, *others]) * 2,
        )
        return [concat([unsqueeze(a, 0), b], 0) for a, b in zip(first, later, strict=True)]

    def _map_impl(self, body: fx.GraphModule, lines: list[Value], others: list[Any]) -> list[Value]:
        return self._scan(body, [], lines, others)

    def _wrap_with_set_grad_enabled(
        self, _: bool, body: fx.GraphModule, *operands: Any
    ) -> list[Any]:
        return self.run(body, operands)


def _layout(example: torch.Tensor) -> list[int]:
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

    if not is_dense(example) or str(example.storage_offset()) != "0":
        raise Unsupported("restrides a view with gaps or an offset")
    return list(example.dim_order())


def _on_numbers(name: str, args: list[Any], example: Any) -> Any:
    def is_real(x: Any) -> bool:
        return isinstance(x, float | torch.SymFloat) or (isinstance(x, Value) and x.is_float)

    dtype = "float64" if any(map(is_real, [*args, example])) else "int64"
    result = ON_NUMBERS[name](*[typed(arg, dtype) for arg in args])
    if isinstance(example, bool | torch.SymBool):
        return result.to("bool")
    return result if is_real(example) else read_signed(result.to("int64"))[0]


def _has_complex(argument: Any) -> bool:
    return (
        any(map(_has_complex, argument))
        if isinstance(argument, list)
        else isinstance(argument, Complex | complex)
    )


def _as_complex(x: Any, dtype: str) -> Complex:
    if isinstance(x, complex):
        return Complex(constant(x.real, dtype), constant(x.imag, dtype))
    return (
        x.map(lambda part: part.to(dtype))
        if isinstance(x, Complex)
        else Complex.of(typed(x, dtype))
    )


def _apply(name: str, converter: TorchConverter, args: list[Any], kwargs: dict[str, Any]) -> Any:
    packet = name.split(".")[1]
    if not _has_complex(args) or converter.function in TAKE_COMPLEX.values():
        return converter.function(*args, **kwargs)
    if packet in ON_COMPLEX:
        dtype = kwargs.get("out") or args[0].real.dtype
        return ON_COMPLEX[packet](*[_as_complex(arg, dtype) for arg in args])
    if not converter.by_parts:
        raise Unsupported("has complex operands; split them with torch.view_as_real")
    # The operands that hold numbers, as opposed to indices, sizes and settings.
    places = {"add": (0, 1), "sub": (0, 1), "rsub": (0, 1), "copy": (0, 1), "slice_scatter": (0, 1),
              "select_scatter": (0, 1), "diagonal_scatter": (0, 1), "index_put": (0, 2),
              "constant_pad_nd": (0, 2), "pad": (0, 3)}.get(packet, (0,))  # fmt: skip

    def part(x: Any, side: str, holds_numbers: bool) -> Any:
        if isinstance(x, list):
            return [part(entry, side, holds_numbers) for entry in x]
        if isinstance(x, Complex | complex):
            return getattr(x, side)
        if holds_numbers and side == "imag" and x is not None:
            return Complex.of(x).imag if isinstance(x, Value) else 0
        return x

    real, imag = (
        converter.function(*[part(arg, side, i in places) for i, arg in enumerate(args)], **kwargs)
        for side in ("real", "imag")
    )
    if isinstance(real, list):
        return list(map(Complex, real, imag))
    return Complex(real, imag) if isinstance(real, Value) else real


def _as_declared(result: Any, example: Any) -> Any:
    """In the type that PyTorch found for the node."""
    if isinstance(example, list | tuple):
        parts = result if isinstance(result, list | tuple) else [result]
        return [_as_declared(part, said) for part, said in zip(parts, example, strict=False)]
    if result is None or not isinstance(example, torch.Tensor):
        return result
    if example.is_complex():
        return _as_complex(result, dtype_name(example.dtype))
    value = result.real if isinstance(result, Complex) else result
    return idioms.recognise(value.to(dtype_name(example.dtype)))
