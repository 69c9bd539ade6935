"""The Relax module under construction."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx

from tensorkiln.contract.recipe import digest
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim, Operation, Size, Symbol
from tensorkiln_compiler.frontends.graph.requirements import Requirement, about, relation
from tensorkiln_compiler.frontends.graph.value import Invalid, Unsupported, Value, constant
from tensorkiln_compiler.frontends.limits import Guard
from tensorkiln_compiler.frontends.model import STORED, SeparateWeights, Traits
from tensorkiln_compiler.ir import host_calls
from tensorkiln_compiler.ir.dtypes import DTYPES
from tensorkiln_compiler.ir.host_calls import NUMBER
from tensorkiln_compiler.lowering.lower import compile_here

# A constant may grow to this many elements by folding; beyond it, it is computed at run time.
FOLD_LIMIT = 1 << 22
_LONGEST_FORMULA = 24
# The fusion pattern of a kernel that stays alone.
_OPAQUE = 8

_current: ContextVar[GraphBuilder] = ContextVar("graph")

_FROM_TVM: dict[type, Callable[[Any, Any], Dim]] = {
    tirx.Add: lambda a, b: a + b,
    tirx.Sub: lambda a, b: a - b,
    tirx.Mul: lambda a, b: a * b,
    tirx.FloorDiv: lambda a, b: a // b,
    tirx.FloorMod: lambda a, b: a % b,
    tirx.Min: dims.minimum,
    tirx.Max: dims.maximum,
}


class Learned(Exception):
    """The model works only if a symbol of its inputs is tied down; conversion starts again."""

    def __init__(self, name: str, same_as: Dim | None = None, high: int | None = None):
        self.name, self.same_as, self.high = name, same_as, high
        self.node = current().node


class NeedsKey(Exception):
    """The model draws random numbers; conversion starts again with a parameter for their key."""


class PendingChecks(Protocol):
    """See `faults.py`, which builds on this module."""

    pending: list[Any]

    def settle(self) -> None:
        """Makes them, waits for the result, and raises if one failed."""


class GraphBuilder:
    def __init__(
        self, on_gpu: bool, guard: Guard, checks: PendingChecks, weights: SeparateWeights | None
    ) -> None:
        self.on_gpu = on_gpu
        self.checks = checks
        self.weights = weights
        self.guard = guard
        self.traits = Traits()
        self.node = ""
        self.bound_to_threads = False
        self.input_symbols: set[Symbol] = set()
        # What the sizes of the inputs must satisfy, tested before the first kernel.
        self.requirements: list[Requirement] = []
        # For random operators: the call's key, how often each has been emitted, and the numbers
        # of the steps of the loops around the point being emitted.
        self.key: Dim | None = None
        self.draws: Counter[tuple[str, str]] = Counter()
        self.steps: list[Dim] = []
        # The symbols of the inputs that conversion may tie to another, or to a number.
        self.open_symbols: set[Symbol] = set()
        # The symbols that have a size at the point being emitted.
        self.visible: set[Symbol] = set()
        # For a symbol of the inputs, the size that it has in ordinary use.
        self.usual: dict[str, Dim] = {}
        self.blocks = relax.BlockBuilder()
        self._symbols: dict[tirx.Var, Symbol] = {}
        self._matched: dict[relax.Expr, relax.Expr] = {}
        self._constants: dict[Value, relax.Expr] = {}
        # Results that can be used again within the scope where they were emitted.
        self.memo: dict[Any, Any] = {}
        self._depth = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def symbol(self, name: str, low: int = 0, high: int = dims.LARGEST) -> Symbol:
        taken = {symbol.name for symbol in self._symbols.values()}
        unique = name if name not in taken else f"{name}_{len(taken)}"
        symbol = Symbol(unique, low, high)
        self._symbols[symbol.var] = symbol
        self.visible.add(symbol)
        return symbol

    def expect(self, size: Dim, usual: Dim) -> None:
        """Has seeded inputs keep to a relation that the library does not require."""
        symbol = dims.atom_of(size)
        if not isinstance(symbol, Symbol) or symbol not in self.open_symbols:
            return
        if dims.symbols_in(usual) <= self.open_symbols - {symbol}:
            self.usual[symbol.name] = dims.minimum(usual, symbol.high)

    def named_tensor(self, names: Sequence[str], array: np.ndarray, replaceable: bool) -> Value:
        """A constant, or with separate weights a parameter, whose value conversion never sees."""
        if self.weights is None:
            return constant(array)
        if not replaceable or not array.size:
            self.weights.fixed.update(dict.fromkeys(names, digest(array)))
            return constant(array)
        param = relax.Var(
            f"weight_{len(self.weights.params)}", tensor_type(array.shape, array.dtype.name)
        )
        self.weights.params[param] = list(names), array
        return self.wrap(param, array.shape)

    def scope(self, params: Sequence[relax.Var], body: Callable[[], relax.Expr]) -> relax.SeqExpr:
        """The body of a function or of a branch. No path is chosen by data that is at fault."""
        self.checks.settle()
        outer = self.memo, set(self.visible)
        self.memo = {}
        self._depth += 1
        self.guard.check_nesting(self._depth // 2)
        self.blocks.begin_scope(list(params))
        # Plain bindings may be used from any later block; `finish` turns them into dataflow.
        self.blocks._begin_binding_block()
        try:
            result = body()
            self.checks.settle()
        finally:
            block = self.blocks._end_block()
            self.blocks.end_scope()
            self.memo, self.visible = outer
            self._depth -= 1
        return relax.SeqExpr([block], result)

    def function(self, params: Sequence[relax.Var], body: relax.SeqExpr) -> relax.Function:
        self.blocks.begin_scope(list(params))
        body = self.blocks.normalize(body)
        is_pure = not relax.analysis.contains_impure_call(body)
        function = relax.Function(list(params), body, is_pure=is_pure)
        self.blocks.end_scope()
        return function

    def finish(self, params: Sequence[relax.Var], body: relax.SeqExpr) -> tvm.IRModule:
        main = self.function([*params, *(self.weights.params if self.weights else ())], body)
        self.blocks.add_func(main.with_attr("global_symbol", "main"), "main")
        steps = [relax.transform.ConvertToDataflow(1), relax.transform.DeadCodeElimination()]
        return tvm.transform.Sequential(steps)(self.blocks.finalize())

    def expr(self, value: Value) -> relax.Expr:
        if value.expr is not None:
            return value.expr
        assert value.data is not None
        if value.dtype not in DTYPES:
            raise Unsupported(f"computes in {value.dtype}, which is supported only for weights")
        if value.size == 0:
            return self._empty(value)
        if not value.is_constant:
            if value not in self.memo:
                self.memo[value] = self.expr(_materialize(value))
            return self.memo[value]
        if value not in self._constants:
            self.guard.check_tensor(self.node, value.shape, value.dtype)
            tensor = tvm.runtime.tensor(np.asarray(value.data, order="C"))
            self._constants[value] = relax.const(tensor, value.dtype)
        return self._constants[value]

    def _empty(self, value: Value) -> relax.Var:
        """From a kernel that does nothing: TVM cannot load a library with an empty constant."""
        buffer = tirx.decl_buffer(shape_expr(value.shape).values, value.dtype, "x", layout=None)
        func = self.blocks.add_func(finished_kernel([buffer], tirx.Evaluate(0)), "empty")
        return self.bind(relax.call_tir(func, [], tensor_type(value.shape, value.dtype)))

    def bind(self, expr: relax.Expr) -> relax.Var:
        if isinstance(expr, tvm.ir.Call):
            span = tvm.ir.Span(tvm.ir.SourceName(self.node), 0, 0, 0, 0)
            expr = tvm.ir.Call(expr.op, expr.args, expr.attrs, expr.ty_args, span)
        return self.blocks.emit(expr)

    def match(self, tensor: relax.Expr, ty: relax.TensorType) -> relax.Var:
        """Never a match_cast of another: TVM may drop the first, and the symbols it defines."""
        source = self._matched.get(tensor, tensor)
        result = self.blocks.match_cast(source, ty)
        self._matched[result] = source
        return result

    def wrap(self, var: relax.Expr, shape: Sequence[Dim] | None = None) -> Value:
        if shape is None:
            shape = [self.from_tvm(size) for size in var.ty.shape.values]
        value = Value(tuple(shape), str(var.ty.dtype.dtype), expr=var)
        self.guard.check_tensor(self.node, value.shape, value.dtype)
        for size in value.shape:
            if isinstance(size, Size) and self._is_known_on_entry(dims.symbols_in(size)):
                self.require(0, size, f"would give a tensor with a size of {NUMBER}", size)
        if value.is_float:
            self.traits.float_types.add(value.dtype)
        if 0 in value.shape and is_static(value.shape):
            return constant(np.empty(value.shape, value.dtype))
        return value

    def from_tvm(self, size: tirx.Expr) -> Dim:
        if isinstance(size, tirx.IntImm):
            return int(size.value)
        if type(size) in _FROM_TVM:
            return _FROM_TVM[type(size)](self.from_tvm(size.a), self.from_tvm(size.b))
        return self._symbols[size].size

    def unify(self, a: Dim, b: Dim) -> Dim:
        """The size that two sizes must both be. Use `conform` to hold a tensor to it."""
        if a == b:
            return a
        if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
            raise Invalid(f"sizes {a} and {b} must be equal")
        if self._depth == 1:
            self._learn(a, b)
        if self._is_known_on_entry(dims.symbols_in(a) | dims.symbols_in(b)):
            problem = f"needs two sizes to be equal, but they are {NUMBER} and {NUMBER}"
            self.insist(relation(a, operator.eq, b, about(self.node, problem), [a, b]))
        return min(a, b, key=lambda size: (isinstance(size, Size), len(str(size))))

    def _learn(self, a: Dim, b: Dim) -> None:
        for first, second in ((a, b), (b, a)):
            symbol, other = dims.atom_of(first), dims.atom_of(second)
            if not isinstance(symbol, Symbol) or symbol not in self.open_symbols:
                continue
            is_later = isinstance(other, Symbol) and other.order > symbol.order
            if dims.symbols_in(second) <= self.open_symbols - {symbol} and not is_later:
                raise Learned(symbol.name, same_as=second)
            if isinstance(other, Operation) and other.name == "min":
                limit = other.left if other.right == first else other.right
                if first in (other.left, other.right) and isinstance(limit, int):
                    raise Learned(symbol.name, high=limit)
        for symbol in dims.symbols_in(a - b) & self.open_symbols:
            factor = dims.exact_quotient(a - b - (offset := _constant_term(a - b)), symbol.size)
            if isinstance(factor, int) and offset % factor == 0:
                raise Learned(symbol.name, same_as=-offset // factor)

    def require(self, lesser: Dim, greater: Dim, problem: str, *numbers: Dim) -> None:
        """Has a call fail unless one size is at most another.

        `problem` completes "Node 'name' ...", and holds NUMBER for each of `numbers`.
        """
        if ("required", greater - lesser) in self.memo:
            return
        self.memo["required", greater - lesser] = True
        if dims.at_most(lesser, greater):
            return
        if self._depth == 1 and not any(map(dims.symbols_in, (lesser, greater, *numbers))):
            raise Invalid(
                relation(lesser, operator.le, greater, f"it {problem}", numbers).complaint({})
            )
        self.insist(relation(lesser, operator.le, greater, about(self.node, problem), numbers))

    def insist(self, requirement: Requirement) -> None:
        if not self._is_known_on_entry(requirement.symbols):
            self.bind(host_calls.check_sizes([requirement.size_test()]))
        elif not any(tvm_ffi.structural_equal(requirement.test, r.test) for r in self.requirements):
            self.requirements.append(requirement)

    def _is_known_on_entry(self, symbols: set[Symbol]) -> bool:
        """Whether every call gets to this point, with these sizes from its inputs."""
        return self._depth == 1 and symbols <= self.input_symbols

    def require_below(self, size: Dim, limit: Dim) -> None:
        """Bounds a symbol of the inputs, if `size` is that symbol plus a number."""
        for symbol in dims.symbols_in(size) & self.open_symbols if self._depth == 1 else ():
            high = limit - 1 - (size - symbol.size)
            if isinstance(high, int) and symbol.low <= high < symbol.high:
                raise Learned(symbol.name, high=high)

    def note_index(self, indices: Value, limit: Dim) -> None:
        smallest = max(int(dims.bounds(limit)[0]), 1)
        for name in indices.sources:
            known = self.traits.index_limits.get(name, smallest)
            self.traits.index_limits[name] = min(known, smallest)


def current() -> GraphBuilder:
    return _current.get()


def _constant_term(size: Dim) -> Any:
    return size.terms.get((), 0) if isinstance(size, Size) else size


def is_static(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def may_fold(shape: Sequence[Dim], *operands: Value) -> bool:
    """Whether a result of this shape is worth keeping as a constant."""
    if not is_static(shape) or any(operand.data is None for operand in operands):
        return False
    size = dims.product(shape)
    return size <= FOLD_LIMIT or size <= sum(operand.size for operand in operands)  # type: ignore[operator]


def shape_expr(shape: Sequence[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr([dims.to_tvm(size) for size in shape])


def tensor_type(shape: Sequence[Dim], dtype: str) -> relax.TensorType:
    return relax.TensorType(shape_expr(shape), dtype)


def conform(value: Value, shape: Sequence[Dim]) -> Value:
    """The same tensor under sizes that cannot be proved equal to its own; checked at run time."""
    if value.shape == tuple(shape):
        return value
    graph = current()
    # TVM takes a bare symbol in a match_cast as defined by it, and substitutes without end if the
    # other size contains that symbol. Disguised, it is only compared.
    bare = [
        size != own and isinstance(dims.atom_of(size), Symbol)
        for size, own in zip(shape, value.shape, strict=True)
    ]
    sizes = [
        tirx.Min(size, tirx.IntImm("int64", dims.LARGEST)) if is_bare else size
        for size, is_bare in zip(shape_expr(shape).values, bare, strict=True)
    ]
    checked = graph.match(graph.expr(value), relax.TensorType(sizes, value.dtype))
    if any(bare):
        checked = graph.bind(relax.op.reshape(checked, shape_expr(shape)))
    return _inherit(graph.wrap(checked, shape), [value])


def _inherit(result: Value, operands: Sequence[Value]) -> Value:
    if "int" in result.dtype:
        result.sources = frozenset().union(*(operand.sources for operand in operands))
    return result


def emit(make: Callable[..., relax.Expr], *arguments: Any, **attributes: Any) -> Value:
    """Calls a Relax operator."""
    graph = current()
    operands: list[Value] = []

    def lower(argument: Any) -> Any:
        if isinstance(argument, Value):
            operands.append(argument)
            return graph.expr(argument)
        return [lower(entry) for entry in argument] if isinstance(argument, list) else argument

    call = make(*map(lower, arguments), **attributes)
    if not isinstance(graph.blocks.normalize(call).ty.shape, relax.ShapeExpr):
        # TVM failed to see that two sizes are equal: spell every size the one canonical way.
        def respell(argument: Any) -> Any:
            if isinstance(argument, Value) and not is_static(argument.shape):
                return graph.bind(relax.op.reshape(lower(argument), shape_expr(argument.shape)))
            return list(map(respell, argument)) if isinstance(argument, list) else lower(argument)

        call = make(*map(respell, arguments), **attributes)
    return _inherit(graph.wrap(graph.bind(call)), operands)


def finished_kernel(params: Sequence[Any], body: tirx.Stmt) -> tirx.PrimFunc:
    """A function that is to be neither scheduled nor fused."""
    # Passes on PrimFuncs expect a root block.
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attributes = {
        "tirx.is_scheduled": True,
        "tirx.noalias": True,
        "op_pattern": _OPAQUE,
        "s_tir": True,
    }
    return tirx.PrimFunc(params, root).with_attrs(attributes)


class KernelWriter:
    """The parameters of a PrimFunc that is being written, and the call of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._symbols: dict[Symbol, tirx.Var] = {}

    def size(self, size: Dim) -> tirx.Expr:
        """A size, in the function's own variables."""
        for symbol in sorted(dims.symbols_in(size), key=lambda symbol: symbol.order):
            if symbol not in self._symbols:
                self._symbols[symbol] = tirx.Var(
                    re.sub(r"\W|^(?=\d)", "_", symbol.name, flags=re.A), "int64"
                )
        return dims.to_tvm(size, self._symbols)

    def shape(self, shape: Sequence[Dim]) -> list[tirx.Expr]:
        return [self.size(size) for size in shape]

    def scalars(self, tensors: Sequence[Value]) -> list[tirx.Var]:
        """The symbols that no tensor's shape gives away, and so are passed by value."""
        given = {dims.atom_of(size) for tensor in tensors for size in tensor.shape}
        return [var for symbol, var in self._symbols.items() if symbol not in given]

    def folds(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Whether the kernel is run now, on the CPU, for a constant result."""
        known = not self._symbols and all(value.is_constant for value in inputs)
        return known and may_fold([sum(output.size for output in outputs)], *inputs)

    def call(
        self, func: tirx.PrimFunc, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> list[Value]:
        graph = current()
        func = func.without_attr("global_symbol")
        if self.folds(inputs, outputs):
            return _evaluate(func, inputs, outputs)
        passed = self.scalars([*inputs, *outputs])
        scalars = [s.var for s, var in self._symbols.items() if any(var.same_as(p) for p in passed)]
        types = [tensor_type(output.shape, output.dtype) for output in outputs]
        arguments = [*map(graph.expr, inputs), *scalars]
        result = graph.bind(
            relax.call_tir(graph.blocks.add_func(func, self.name), arguments, types)
        )
        fields = [result]
        if len(outputs) > 1:
            fields = [graph.bind(relax.TupleGetItem(result, i)) for i in range(len(outputs))]
        return [graph.wrap(var, out.shape) for var, out in zip(fields, outputs, strict=True)]


def _evaluate(
    func: tirx.PrimFunc, inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[Value]:
    run = compile_here(func)["main"]
    results = [tvm.runtime.empty(output.shape, output.dtype) for output in outputs]
    run(*[tvm.runtime.tensor(np.asarray(value.data, order="C")) for value in inputs], *results)
    return [constant(result.numpy()) for result in results]


def compute(
    name: str, shape: Sequence[Dim], formula: Callable[..., Any], *operands: Any, fuse: bool = True
) -> Value:
    """A tensor whose element at `index` is `formula(index, *operands)`.

    The formula sees each `Value` among the operands as a tensor expression, and each size, also
    in a list, as a TVM expression.
    """
    kernel = KernelWriter(name)
    inputs: list[Value] = []
    placeholders: list[te.Tensor] = []

    def lower(operand: Any) -> Any:
        if isinstance(operand, Value):
            inputs.append(operand)
            placeholders.append(te.placeholder(kernel.shape(operand.shape), operand.dtype, "x"))
            return placeholders[-1]
        if isinstance(operand, list | tuple):
            return [lower(entry) for entry in operand]
        return kernel.size(operand) if type(operand) in (int, Size) else operand

    arguments = lower(operands)
    result = te.compute(kernel.shape(shape), lambda *index: formula(list(index), *arguments), name)
    output = Value(tuple(shape), str(getattr(result.dtype, "dtype", result.dtype)))
    if 0 in shape and is_static(shape):
        return constant(np.empty(shape, output.dtype))
    func = te.create_prim_func([*placeholders, *kernel.scalars([*inputs, output]), result], "int64")
    func = func if fuse else func.with_attrs({"op_pattern": _OPAQUE, STORED: True})
    return _inherit(kernel.call(func, inputs, [output])[0], inputs)


def settled(value: Value) -> Value:
    """The same tensor, stored if its formula is long.

    Fusion would write an index's formula out at each use, and again in every division that undoes
    a reshape, until code generation takes minutes.
    """
    pending, terms = [value], 0
    while pending and terms <= _LONGEST_FORMULA:
        term = pending.pop()
        pending += [operand for operand in term.origin if isinstance(operand, Value)]
        divides = term.origin[:1] == ("reshape",) and not is_static(term.shape)
        terms += 4 * term.rank if divides else 1
    if terms <= _LONGEST_FORMULA:
        return value
    memo = current().memo
    if ("settled", value) not in memo:
        memo["settled", value] = compute(
            "store", value.shape, lambda i, x: x(*i), value, fuse=False
        )
    return memo["settled", value]


def _materialize(value: Value) -> Value:
    assert value.data is not None
    scales = [dims.denominator(entry) for entry in value.data.flat]
    whole = [entry * scale for entry, scale in zip(value.data.flat, scales, strict=True)]

    def entry_at(index: list[tirx.Expr], entries: list[tirx.Expr]) -> tirx.Expr:
        position = flat_index(index, value.shape)
        result = None
        for place, (entry, scale) in enumerate(zip(entries, scales, strict=True)):
            number = entry.astype(value.dtype)
            number = number if scale == 1 else number / tirx.const(scale, value.dtype)
            result = number if result is None else tirx.Select(position == place, number, result)
        return result

    return compute(
        "sizes", value.shape, entry_at, [e if isinstance(e, Size) else int(e) for e in whole]
    )


def flat_index(index: Sequence[Any], shape: Sequence[Any]) -> tirx.Expr:
    position = tirx.IntImm("int64", 0)
    for entry, size in zip(index, shape, strict=True):
        position = position * size + entry
    return position


def read_sizes(value: Value, high: int = dims.LARGEST) -> list[Dim]:
    """The entries of a short tensor of non-negative integers, as sizes.

    Those that only the data decides become new symbols, which a GPU has to be waited for to read.
    """
    if value.data is not None:
        return [entry // 1 if isinstance(entry, Size) else int(entry) for entry in value.data.flat]
    graph = current()
    if not isinstance(value.size, int):
        raise Unsupported("takes a list of sizes whose length is known only at run time")
    if ("sizes", value) not in graph.memo:
        flat = emit(relax.op.reshape, value.to("int64"), shape_expr([value.size]))
        graph.checks.settle()
        symbols = [graph.symbol("n", 0, high).size for _ in range(value.size)]
        # Called as impure, so that it ends the dataflow block: within one, FuseOps moves a kernel
        # that needs a symbol ahead of the binding that defines it.
        shape = relax.ShapeType(ndim=value.size)
        read = host_calls.call("vm.builtin.tensor_to_shape", graph.expr(flat), returns=shape)
        graph.blocks.match_cast(graph.bind(read), relax.ShapeType(shape_expr(symbols).values))
        known = value.entries or [None] * value.size
        for size in (s for s, entry in zip(symbols, known, strict=True) if entry is None):
            message = about(graph.node, f"is given a size of {NUMBER}")
            graph.insist(relation(0, operator.le, size, message, [size]))
        graph.memo["sizes", value] = [
            symbol if entry is None else entry for symbol, entry in zip(symbols, known, strict=True)
        ]
    return list(graph.memo["sizes", value])


def read_signed(value: Value) -> list[Dim]:
    """For entries of either sign. TVM takes any symbol to be non-negative, so each is two."""
    if value.data is not None:
        return read_sizes(value)
    above, below = (read_sizes(side * (side > 0).to(side.dtype)) for side in (value, -value))
    known = value.entries or [None] * len(above)
    return [
        a - b if entry is None else entry for a, b, entry in zip(above, below, known, strict=True)
    ]
