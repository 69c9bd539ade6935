"""The part of importing that both formats share: the inputs' shapes, and the Relax function."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import tvm
from tvm import relax

from tensorkiln.problem import Diagnostic, KilnError
from tensorkiln.report import Signature, TensorInfo
from tensorkiln.spec import DimRange
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import (
    Graph,
    Learned,
    conform,
    current,
    tensor_type,
)
from tensorkiln_compiler.frontends.graph.dims import Dim, Size, Symbol
from tensorkiln_compiler.frontends.graph.value import DTYPES, Invalid, Unsupported, Value
from tensorkiln_compiler.frontends.limits import Guard
from tensorkiln_compiler.frontends.model import SeparateWeights, Traits
from tensorkiln_compiler.frontends.samples import given_sample
from tensorkiln_compiler.request import Request

Body = Callable[[list[Value]], Sequence[tuple[str, Value]]]


@dataclass(frozen=True)
class Obstacle:
    """A node that cannot be compiled."""

    operator: str
    node: str
    reason: str
    fix: str


def refusal(obstacles: Iterable[Obstacle]) -> KilnError:
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for obstacle in obstacles:
        groups[obstacle.operator, obstacle.reason, obstacle.fix].append(obstacle.node)
    diagnostics = [
        Diagnostic(
            code="unsupported_operator",
            severity="error",
            stage="import",
            message=f"{operator} {reason} ({_some(nodes)}).",
            fix=fix,
            nodes=nodes,
        )
        for (operator, reason, fix), nodes in groups.items()
    ]
    detail = " ".join(diagnostic.message for diagnostic in diagnostics[:20])
    fix = " ".join(list(dict.fromkeys(diagnostic.fix for diagnostic in diagnostics))[:5])
    return KilnError("unsupported_operator", detail, fix, diagnostics=diagnostics)


def _some(nodes: list[str]) -> str:
    more = f" and {len(nodes) - 3} more" if len(nodes) > 3 else ""
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(repr, nodes[:3]))}{more}"


@contextmanager
def converting(
    operator: str, node: str, operands: object, obstacles: list[Obstacle], *passing: type[Exception]
) -> Iterator[None]:
    """Names the node in what is emitted and in what goes wrong. Conversion goes on past an
    unsupported node, so that one job finds all that do not depend on it."""
    graph = current()
    outer, graph.node = graph.node, node
    try:
        yield
    except Unsupported as error:
        fix = "Rewrite that part of the model, or move it out of the model, and export again."
        obstacles.append(Obstacle(operator, node, str(error), fix))
    except Exception as error:
        if isinstance(error, (KilnError, Learned, MemoryError, *passing)):
            raise
        cause = str(error).strip().splitlines()[-1:] or [""]
        detail = f"Node {node!r} ({operator}), given {str(operands)[:300]}"
        if isinstance(error, Invalid):
            fix = "Check that the model runs in its own runtime at the shapes in the spec."
            raise KilnError("invalid_model", f"{detail}: {cause[0]}.", fix) from error
        raise KilnError(
            "import_failed",
            f"{detail}, could not be converted: {type(error).__name__}: {cause[0][:300]}",
            "If the model runs in its own runtime, this is a fault in TensorKiln: report it with "
            "the job's log. Exporting with fixed shapes or in the other format may avoid it.",
        ) from error
    finally:
        graph.node = outer


@dataclass
class Inputs:
    """The model's inputs, as far as the file, the spec and conversion have pinned them down."""

    tensors: list[TensorInfo]
    ranges: dict[str, DimRange] = field(default_factory=dict)
    strides: dict[str, tuple[int, int]] = field(default_factory=dict)
    derived: dict[str, Dim] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def symbols(self) -> list[str]:
        sizes = (size for tensor in self.tensors for size in tensor.shape or [])
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def apply(self, request: Request, resizable: bool) -> None:
        """`resizable`: whether a size that the file fixes may be changed."""
        by_name = {tensor.name: tensor for tensor in self.tensors}
        changes: dict[str, int | str] = {}
        for name, wanted in request.spec.shapes.items():
            if name not in by_name:
                raise _unknown("shapes", "input", name, list(by_name))
            own = by_name[name].shape
            if own is not None and len(own) != len(wanted):
                raise _bad_shape(f"Input {name!r} has rank {len(own)} ({own}), not {wanted}.")
            for old, new in zip(own or [], wanted, strict=False):
                if isinstance(old, str):
                    self._check_change(name, old, new, changes.setdefault(old, new))
                elif old != new and not resizable:
                    raise _bad_shape(
                        f"Input {name!r} was exported as {own}, so it cannot be {wanted}.",
                        "Export again at that shape, or with `dynamic_shapes` for the dimension.",
                    )
        self._rename(changes)
        for name, wanted in request.spec.shapes.items():
            by_name[name].shape = list(wanted)
        for tensor in self.tensors:
            _check_input(tensor)
        for name, asked in request.spec.dims.items():
            if name not in self.symbols():
                raise _unknown("dims", "symbolic dimension", name, self.symbols())
            self._narrow(name, asked)

    def _check_change(self, name: str, old: str, new: int | str, first: int | str) -> None:
        known = self.ranges.get(old, DimRange())
        step, remainder = self.strides.get(old, (1, 0))
        if new != first and isinstance(new, int) and isinstance(first, int):
            raise _bad_shape(f"The model's dimension {old!r} is given as both {first} and {new}.")
        if isinstance(new, int) and not (
            (known.min or 0) <= new <= (known.max or new) and new % step == remainder
        ):
            raise _bad_shape(
                f"Input {name!r} was exported for {old} from {known.min or 0} to "
                f"{known.max or 'any size'} in steps of {step}, which leaves out {new}."
            )

    def _rename(self, changes: dict[str, int | str]) -> None:
        for tensor in self.tensors:
            if tensor.shape is not None:
                tensor.shape = [
                    changes.get(s, s) if isinstance(s, str) else s for s in tensor.shape
                ]
        ranges, self.ranges = self.ranges, {}
        for old, known in ranges.items():
            if isinstance(new := changes.get(old, old), str):
                self._narrow(new, known)
        self.strides = {str(changes.get(old, old)): step for old, step in self.strides.items()}
        self.derived = {}  # Conversion finds them again, under the new names.

    def _narrow(self, name: str, asked: DimRange) -> None:
        known = self.ranges.get(name, DimRange())
        low = max((s for s in (known.min, asked.min) if s is not None), default=None)
        high = min((s for s in (known.max, asked.max) if s is not None), default=None)
        if high is not None and max(low or 0, asked.typical or 0) > high:
            raise _bad_shape(f"The model takes {name} only up to {high}.", "Lower it in `dims`.")
        typical = asked.typical or known.typical
        typical = typical and min(max(typical, low or 1), high or typical + (low or 0))
        self.ranges[name] = DimRange(min=low, typical=typical, max=high)

    def learn(self, fact: Learned) -> None:
        name, other = fact.name, dims.atom_of(fact.same_as or 0)
        if fact.high is not None:
            self._narrow(name, DimRange(max=fact.high))
        elif isinstance(other, Symbol):
            self._rename({name: other.name})
        elif isinstance(fact.same_as, Size):
            self.derived = {
                old: size
                for old, size in self.derived.items()
                if name not in map(str, dims.symbols_in(size))
            }
            self.derived[name] = fact.same_as
        else:
            self._rename({name: fact.same_as or 0})
        finding = f"is {fact.same_as}" if fact.high is None else f"is at most {fact.high}"
        note = Diagnostic(
            code="dimension_constrained",
            severity="warning" if isinstance(fact.same_as, int) else "info",
            stage="import",
            message=f"Node {fact.node!r} works only if {name} {finding}, so the library "
            "requires it.",
            fix="If that is not meant, give the inputs' sizes in the spec's `shapes`, or export "
            "the model again.",
            nodes=[fact.node],
        )
        self.diagnostics += [] if note in self.diagnostics else [note]

    def typical(self, name: str) -> int:
        """Where nothing says: one item, an image of 224 pixels a side, or 128 steps."""
        known = self.ranges.get(name, DimRange())
        shape = next(t.shape for t in self.tensors if name in (t.shape or [])) or []
        axis = shape.index(name)
        if "batch" in name.lower() or (axis == 0 and len(shape) > 1 and not _is_length(name)):
            guess = 1
        elif len(shape) == 4 and not _is_length(name):
            guess = 224 if axis > 1 or shape[3] in (1, 3) else 3
        else:
            guess = 16000 if "sample" in name.lower() else 128 if len(shape) < 5 else 32
        size = known.typical or min(max(guess, known.min or 1), known.max or 2**31)
        step, remainder = self.strides.get(name, (1, 0))
        size -= (size - remainder) % step
        return size if size >= max(known.min or 1, 1) else size + step


def _is_length(name: str) -> bool:
    return any(word in name.lower() for word in ("seq", "len", "time", "step", "frame"))


def _check_input(tensor: TensorInfo) -> None:
    if tensor.shape is None:
        raise _bad_shape(
            f"The model does not say what shape input {tensor.name!r} has.",
            f'Give it in the spec: "shapes": {{"{tensor.name}": ["batch", 3, 224, 224]}}, say.',
        )
    check_type(tensor.name, tensor.dtype)


def check_type(name: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise KilnError(
            "unsupported_type",
            f"{name!r} is of type {dtype}, but a library takes and returns only tensors of "
            f"{', '.join(DTYPES)}.",
            "Move the conversion to and from that type out of the model, and export again.",
        )


def _bad_shape(detail: str, fix: str = "Correct the spec's `shapes`.") -> KilnError:
    return KilnError("bad_shape", detail, fix)


def _unknown(field_name: str, kind: str, name: str, known: list[str]) -> KilnError:
    nearest = difflib.get_close_matches(name, known, 1, 0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return _bad_shape(
        f"The spec's `{field_name}` names {name!r}, which is no {kind} of the model.",
        f"{hint}The model has {', '.join(map(repr, known)) or 'none'}.",
    )


@dataclass
class Converted:
    module: tvm.IRModule
    signature: Signature
    traits: Traits
    bound_to_threads: bool
    weights: SeparateWeights | None


def convert(
    inputs: Inputs, body: Body, request: Request, on_gpu: bool, separate: bool = False
) -> Converted:
    """Runs `body` on the inputs, again whenever it finds that their symbols are tied together."""
    while True:
        graph = Graph(on_gpu, Guard(request.limits), SeparateWeights() if separate else None)
        with graph.active():
            try:
                return _convert_once(graph, inputs, body, request)
            except Learned as fact:
                inputs.learn(fact)


def _convert_once(graph: Graph, inputs: Inputs, body: Body, request: Request) -> Converted:
    ranges = {name: inputs.ranges.get(name, DimRange()) for name in inputs.symbols()}
    symbols = {
        name: graph.symbol(name, 1 if r.min is None else min(r.min, 1), r.max or dims.LARGEST)
        for name, r in ranges.items()
    }
    graph.open_symbols = {symbol for name, symbol in symbols.items() if name not in inputs.derived}
    own: dict[str, Dim] = {name: symbol.size for name, symbol in symbols.items()}
    tied = {**own, **{name: dims.substitute(size, own) for name, size in inputs.derived.items()}}

    def shape_in(tensor: TensorInfo, sizes: dict[str, Dim]) -> list[Dim]:
        return [sizes[size] if isinstance(size, str) else size for size in tensor.shape or []]

    params = [relax.Var(t.name, tensor_type(shape_in(t, own), t.dtype)) for t in inputs.tensors]
    outputs: list[TensorInfo] = []

    def write() -> relax.Expr:
        values = []
        for tensor, param in zip(inputs.tensors, params, strict=True):
            graph.node = tensor.name
            value = conform(graph.wrap(param, shape_in(tensor, own)), shape_in(tensor, tied))
            value.sources = frozenset([tensor.name] if "int" in tensor.dtype else [])
            values.append(value)
        graph.node = ""
        results = body(values)
        if not results:
            raise KilnError(
                "invalid_model", "The model returns no tensor.", "Export one that does."
            )
        for name, value in results:
            check_type(name, value.dtype)
            shape = [size if isinstance(size, int) else str(size) for size in value.shape]
            outputs.append(TensorInfo(name=name, dtype=value.dtype, shape=shape))
        exprs = [graph.expr(value) for _, value in results]
        return graph.bind(exprs[0] if len(exprs) == 1 else relax.Tuple(exprs))

    module = graph.finish(params, graph.scope(params, write))
    traits = graph.traits
    traits.strides = inputs.strides
    traits.derived = {name: partial(dims.substitute, size) for name, size in inputs.derived.items()}  # type: ignore[misc]
    signature = Signature(inputs=inputs.tensors, outputs=outputs, dims=ranges)
    given = given_sample(signature, request)
    typical = {name: inputs.typical(name) for name in ranges}
    for name, size in given.dims.items() if given else ():
        if size and not request.spec.dims.get(name, DimRange()).typical:
            typical[name] = size
    typical = traits.complete(typical)
    for name, usual in graph.usual.items():
        traits.derived[name] = partial(dims.substitute, usual)  # type: ignore[assignment]
        if not given and not ranges[name].typical:
            typical[name] = traits.derived[name](typical)
    signature.dims = {
        name: r.model_copy(update={"typical": typical[name]}) for name, r in ranges.items()
    }
    for tensor in inputs.tensors:
        graph.guard.check_tensor(tensor.name, shape_in(tensor, dict(typical)), tensor.dtype)
    return Converted(module, signature, traits, graph.bound_to_threads, graph.weights)
