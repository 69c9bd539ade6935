"""The guards of an export: what its trace assumed about the sizes of the inputs.

The file holds them as Python source. That is parsed into a `Term`, and never run.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

from tvm import tirx

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.requirements import Requirement, quoted
from tensorkiln_compiler.ir.host_calls import NUMBER

# From the keys that lead to an input, as ("batch", "ids"): its name and shape, or None.
FindInput = Callable[[tuple[str, ...]], tuple[str, Sequence[Dim]] | None]
_LONGEST = 20_000


@dataclass(frozen=True)
class Term:
    """A number or a truth value, for the library and for the compiler's own use."""

    expr: tirx.Expr
    evaluate: Callable[[Mapping[str, int]], Any]


def _is_real(*xs: tirx.Expr) -> bool:
    return any(str(x.ty.dtype) == "float64" for x in xs)


def _real(x: tirx.Expr) -> tirx.Expr:
    return x.astype("float64")


def _alike(function: Callable[..., tirx.Expr]) -> Callable[..., tirx.Expr]:
    return lambda *xs: function(*[x.astype("float64" if _is_real(*xs) else "int64") for x in xs])


def _floor_divide(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    return tirx.floor(a / b) if _is_real(a) else tirx.floordiv(a, b)


def _rounding(function: Callable[[tirx.Expr], tirx.Expr]) -> Callable[[tirx.Expr], tirx.Expr]:
    return lambda x: (function(x) if _is_real(x) else x).astype("int64")


def _from_c(name: str) -> Callable[..., tirx.Expr]:
    return lambda *xs: tirx.call_pure_extern("float64", name, *map(_real, xs))


def _truth(function: Callable[..., tirx.Expr]) -> Callable[..., tirx.Expr]:
    return lambda *xs: function(*[x.astype("bool") for x in xs])


_PLAIN: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_MATH = ("cos", "cosh", "acos", "sin", "sinh", "asin", "tan", "tanh", "atan", "log2", "sqrt")
# Each operation in Python, and on TVM's expressions.
_OPERATIONS: dict[Any, tuple[Callable[..., Any], Callable[..., tirx.Expr]]] = {
    **{kind: (function, _alike(function)) for kind, function in _PLAIN.items()},
    **{f"math.{name}": (getattr(math, name), _from_c(name)) for name in _MATH},
    ast.Eq: (operator.eq, _alike(tirx.EQ)),
    ast.NotEq: (operator.ne, _alike(tirx.NE)),
    ast.Div: (operator.truediv, lambda a, b: _real(a) / _real(b)),
    ast.FloorDiv: (operator.floordiv, _alike(_floor_divide)),
    ast.Mod: (operator.mod, _alike(lambda a, b: a - _floor_divide(a, b) * b)),
    ast.BitAnd: (operator.and_, _alike(tirx.bitwise_and)),
    ast.BitOr: (operator.or_, _alike(tirx.bitwise_or)),
    ast.BitXor: (operator.xor, _alike(tirx.bitwise_xor)),
    ast.Pow: (math.pow, _from_c("pow")),
    ast.And: (lambda *xs: all(xs), _truth(tirx.all)),
    ast.Or: (lambda *xs: any(xs), _truth(tirx.any)),
    ast.Not: (operator.not_, _truth(tirx.Not)),
    ast.IfExp: (
        lambda test, yes, no: yes if test else no,
        lambda test, *xs: _alike(lambda *ys: tirx.Select(test.astype("bool"), *ys))(*xs),
    ),
    "min": (min, _alike(lambda *xs: reduce(tirx.min, xs))),
    "max": (max, _alike(lambda *xs: reduce(tirx.max, xs))),
    "abs": (abs, _alike(tirx.abs)),
    "round": (round, _rounding(tirx.nearbyint)),
    "math.floor": (math.floor, _rounding(tirx.floor)),
    "math.ceil": (math.ceil, _rounding(tirx.ceil)),
    "math.trunc": (math.trunc, _rounding(lambda x: x)),
    "torch.sym_float": (float, _real),
    "torch._sym_sqrt": (math.sqrt, _from_c("sqrt")),
}


def parse_guard(text: str, find: FindInput) -> Requirement | None:
    """None for a guard on how the example lay in memory, which decides no result."""
    reader = _Reader(find)
    try:
        if len(text) > _LONGEST:
            raise ValueError("it is too long")
        tree = ast.parse(text, mode="eval").body
        layout = ("stride", "storage_offset")
        if any(isinstance(node, ast.Attribute) and node.attr in layout for node in ast.walk(tree)):
            return None
        term = reader.read(tree)
    except (SyntaxError, ValueError, TypeError, IndexError, RecursionError, RuntimeError) as error:
        raise KilnError(
            "guard_not_understood",
            f"The export holds only while {quoted(text)}, which a library cannot test: {error}.",
            "Export the model with fixed shapes, or without the Python condition on sizes that "
            "this guard comes from.",
        ) from error

    def holds(sizes: Mapping[str, int]) -> bool:
        try:
            return bool(term.evaluate(sizes))
        except (ArithmeticError, ValueError):
            return False

    for source, spelling in reader.spellings.items():
        text = text.replace(source, spelling)
    found = reader.sizes
    where = ", ".join(f"{name} is {NUMBER}" for name in found)
    return Requirement(
        term.expr.astype("bool"),
        holds,
        set().union(*map(dims.symbols_in, found.values())),
        f"The model was exported only for sizes with {quoted(text)}, but {where}.",
        list(found.values()),
    )


class _Reader:
    def __init__(self, find: FindInput) -> None:
        self._find = find
        # The sizes that were read, by a plain name; and that name for each one's source.
        self.sizes: dict[str, Dim] = {}
        self.spellings: dict[str, str] = {}

    def read(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value=bool() | int() | float() as number):
                return _number(number)
            case ast.Attribute(value=ast.Name(id="math"), attr="inf") | ast.Name(id="inf"):
                return _number(math.inf)
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[]),
                slice=ast.Constant(value=int() as axis),
            ):
                return self._size(node, tensor, axis)
            case ast.BinOp():
                return self._apply(type(node.op), node.left, node.right)
            case ast.UnaryOp():
                return self._apply(type(node.op), node.operand)
            case ast.BoolOp():
                return self._apply(type(node.op), *node.values)
            case ast.IfExp():
                return self._apply(ast.IfExp, node.test, node.body, node.orelse)
            case ast.Compare():
                pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
                return _combine(ast.And, [self._apply(type(op), *pair) for op, pair in pairs])
            case ast.Call(keywords=[]):
                return self._apply(ast.unparse(node.func), *node.args)
        raise ValueError(f"{quoted(ast.unparse(node))} is not arithmetic on sizes")

    def _apply(self, kind: Any, *operands: ast.expr) -> Term:
        if kind not in _OPERATIONS:
            raise ValueError(f"{quoted(getattr(kind, '__name__', kind))} is not known")
        return _combine(kind, [self.read(operand) for operand in operands])

    def _size(self, node: ast.expr, tensor: ast.expr, axis: int) -> Term:
        if (found := self._find(_keys(tensor))) is None:
            raise ValueError(f"{quoted(ast.unparse(tensor))} is none of the model's inputs")
        name, size = f"{found[0]}.shape[{axis}]", found[1][axis]
        self.sizes[name], self.spellings[ast.unparse(node)] = size, name
        return Term(dims.to_tvm(size), lambda sizes: dims.substitute(size, sizes))


def _number(value: float) -> Term:
    return Term(
        tirx.const(value + 0, "float64" if isinstance(value, float) else "int64"), lambda _: value
    )


def _combine(kind: Any, terms: Sequence[Term]) -> Term:
    in_python, in_tvm = _OPERATIONS[kind]
    return Term(
        in_tvm(*[term.expr for term in terms]),
        lambda sizes: in_python(*[term.evaluate(sizes) for term in terms]),
    )


def _keys(node: ast.expr) -> tuple[str, ...]:
    """L['batch'].ids gives ("batch", "ids")."""
    match node:
        case ast.Name(id="L"):
            return ()
        case ast.Subscript(value=holder, slice=ast.Constant(value=key)):
            return *_keys(holder), str(key)
        case ast.Attribute(value=holder, attr=key):
            return *_keys(holder), key
    raise ValueError(f"{quoted(ast.unparse(node))} is none of the model's inputs")
