"""The Relax module under construction."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol, TypeVar

import tvm
from tvm import relax, tirx

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.targets.operators import ON_CPUS
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.frontends.graph.requirements import Requirement
from tensorkiln_compiler.frontends.graph.value import Arithmetic, Value, computing_with
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import SeparateWeights, Traits
from tensorkiln_compiler.frontends.outline import Outline

T = TypeVar("T")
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


class Retry(Exception):
    """No fault: something further out converts a part of the model again, in another way."""


class NeedsKey(Retry):
    """The model draws random numbers; conversion starts again with a parameter for their key."""


class PendingChecks(Protocol):
    """See `faults.py`, which builds on this module."""

    pending: list[Any]

    def settle(self) -> None:
        """Makes them, waits for the result, and raises if one failed."""


@dataclass
class CacheSlot:
    """One tensor of a language model's cache: see `cache.py`."""

    tensor: Value
    # Whether the model sees only its first rows, and appends to them.
    grows: bool
    # The same memory after the new rows are in, and that as the model sees it.
    written: Value | None = None
    present: Value | None = None


class GraphBuilder:
    def __init__(
        self,
        on_gpu: bool,
        limiter: Limiter,
        arithmetic: Arithmetic,
        checks: PendingChecks,
        weights: SeparateWeights | None,
    ) -> None:
        self.on_gpu = on_gpu
        self._arithmetic = arithmetic
        self.checks = checks
        self.weights = weights
        self.limiter = limiter
        # What `weight_precision` rounds to, or 0.
        self.weight_bits = 0
        self.keep_precision: Sequence[str] = ()
        self.whole = ON_CPUS
        self.traits = Traits()
        self.outline: Outline | None = None
        self.node, self.converted = "", itertools.count(1)
        self.bound_to_threads = False
        self.input_symbols: set[Symbol] = set()
        # What the sizes of the inputs must satisfy, tested before the first kernel.
        self.requirements: list[Requirement] = []
        # For random operators: the call's key, how often each has been emitted, and the numbers
        # of the steps of the loops around the point being emitted.
        self.key: Dim | None = None
        self.draws: Counter[tuple[str, str]] = Counter()
        self.steps: list[Dim] = []
        # How often the loops that are being written out repeat the point being emitted.
        self.copies = 1
        # The symbols of the inputs that conversion may tie to another, or to a number.
        self.open_symbols: set[Symbol] = set()
        # The symbols that have a size at the point being emitted.
        self.visible: set[Symbol] = set()
        # For a symbol of the inputs, the size that it has in ordinary use.
        self.usual: dict[str, Dim] = {}
        # The symbols that may be 1 and broadcast, the likeliest last; and for those that are
        # broadcast, the size that each takes.
        self.stretchable: list[Symbol] = []
        self.stretched: dict[Symbol, Dim] = {}
        # The conditions that are known at the point being emitted, as `control.assume` keeps them.
        self.assumed: dict[object, bool] = {}
        # The pairs of the inputs' sizes that the scope being emitted needs to be equal.
        self.ties: list[tuple[Dim, Dim]] = []
        # As in the signature.
        self.optional_outputs: list[str] = []
        self.squeezed: dict[str, list[int]] = {}
        # By the value that the model gets for each.
        self.caches: dict[Value, CacheSlot] = {}
        self.diagnostics: list[Diagnostic] = []
        self.blocks = relax.BlockBuilder()
        self._symbols: dict[tirx.Var, Symbol] = {}
        self._matched: dict[relax.Expr, relax.Expr] = {}
        # Each constant is copied into Relax once, however many nodes use it.
        self.constants: dict[Value, relax.Expr] = {}
        # Results that can be used again within the scope where they were emitted.
        self.memo: dict[Any, Any] = {}
        self._depth = 0

    @property
    def is_outermost(self) -> bool:
        """Whether the point being emitted is in no branch and no loop."""
        return self._depth == 1

    def enter(self, node: str) -> None:
        """Notes a node, and whether the spec's `keep_precision` means it."""
        self.node = node
        for pattern in self.keep_precision:
            if node == pattern or fnmatchcase(node, pattern):
                self.traits.kept.setdefault(pattern, set()).add(node)

    @property
    def is_kept(self) -> bool:
        return any(self.node in nodes for nodes in self.traits.kept.values())

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with computing_with(self._arithmetic):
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

    def scope(self, params: Sequence[relax.Var], body: Callable[[], relax.Expr]) -> relax.SeqExpr:
        """The body of a function or of a branch. No path is chosen by data that is at fault."""
        self.checks.settle()
        outer = self.memo, set(self.visible), dict(self.assumed), self.ties
        self.memo, self.ties = {}, []
        self._depth += 1
        self.limiter.check_nesting(self._depth // 2)
        self.blocks.begin_scope(list(params))
        # Plain bindings may be used from any later block; `finish` turns them into dataflow.
        self.blocks._begin_binding_block()
        try:
            result = body()
            self.checks.settle()
        finally:
            block = self.blocks._end_block()
            self.blocks.end_scope()
            self.memo, self.visible, self.assumed, self.ties = outer
            self.checks.pending = []
            self._depth -= 1
        return relax.SeqExpr([block], result)

    def rehearse(self, body: Callable[[], T]) -> T:
        """Converts in a scope that is thrown away, to see the shapes that come of it."""
        results: list[T] = []

        def run() -> relax.Expr:
            results.append(body())
            return relax.Tuple([])

        kept = self.checks.pending, self.constants, self.diagnostics
        self.checks.pending, self.constants, self.diagnostics = [], dict(self.constants), []
        try:
            self.scope([], run)
        finally:
            self.checks.pending, self.constants, self.diagnostics = kept
        return results[0]

    def remark(self, code: str, finding: str, fix: str) -> None:
        """Tells the user of a choice. `finding` completes "Node 'name' ..."."""
        message = f"Node {self.node!r} {finding}."
        note = Diagnostic(
            code=code, severity="info", stage="import", message=message, fix=fix, nodes=[self.node]
        )
        self.diagnostics += [] if note in self.diagnostics else [note]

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

    def from_tvm(self, size: tirx.Expr) -> Dim:
        if isinstance(size, tirx.IntImm):
            return int(size.value)
        if type(size) in _FROM_TVM:
            return _FROM_TVM[type(size)](self.from_tvm(size.a), self.from_tvm(size.b))
        return self._symbols[size].size


def current() -> GraphBuilder:
    return _current.get()


def shape_expr(shape: Sequence[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr([dims.to_tvm(size) for size in shape])


def tensor_type(shape: Sequence[Dim], dtype: str) -> relax.TensorType:
    return relax.TensorType(shape_expr(shape), dtype)
