"""The part of importing that both formats share: the Relax function and its signature."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import tvm
from tvm import relax

from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln.targets.operators import ON_CPUS, kept_whole
from tensorkiln_compiler.frontends.admission import Admission
from tensorkiln_compiler.frontends.graph import dims, elementwise
from tensorkiln_compiler.frontends.graph.broadcasting import stretched_size
from tensorkiln_compiler.frontends.graph.builder import (
    GraphBuilder,
    NeedsKey,
    Retry,
    current,
    tensor_type,
)
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import Learned, insist
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.faults import Checks
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.requirements import Requirement, relation
from tensorkiln_compiler.frontends.graph.value import Invalid, Unsupported, Value
from tensorkiln_compiler.frontends.graph.wrapping import wrap
from tensorkiln_compiler.frontends.inputs import Inputs, bad_shape, check_type
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import SeparateWeights, Traits
from tensorkiln_compiler.frontends.outline import Outline
from tensorkiln_compiler.frontends.plan import Plan
from tensorkiln_compiler.frontends.samples import given_samples
from tensorkiln_compiler.ir.host_calls import FINDINGS, NUMBER, REQUIREMENTS
from tensorkiln_compiler.request import Request

Body = Callable[[list[Value]], Sequence[tuple[str, Value]]]
_WEIGHT_BITS = {"model": 0, "int8": 8, "int4": 4}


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
    # A loop that is written out has its nodes converted once for each step.
    graph.limiter.check_nodes(next(graph.converted))
    outer = graph.node
    graph.enter(node)
    try:
        yield
    except Unsupported as error:
        fix = "Rewrite that part of the model, or move it out of the model, and export again."
        obstacles.append(Obstacle(operator, node, str(error), fix))
    except Exception as error:
        if isinstance(error, (KilnError, Retry, MemoryError, *passing)):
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
class Converted:
    module: tvm.IRModule
    signature: Signature
    traits: Traits
    bound_to_threads: bool
    weights: SeparateWeights | None
    diagnostics: list[Diagnostic]
    outline: Outline | None


def convert(
    inputs: Inputs,
    body: Body,
    request: Request,
    on_gpu: bool,
    separate: bool = False,
    plan: Plan | None = None,
) -> Converted:
    """Runs `body` on the inputs, again whenever it finds that their symbols are tied together or
    that it draws random numbers. Before there is a plan, the outline for one is made."""
    random = False
    while True:
        checks, weights = Checks(), SeparateWeights() if separate else None
        graph = GraphBuilder(on_gpu, Limiter(request.limits), elementwise, checks, weights)
        graph.traits.random, graph.traits.plan = random, plan or {}
        graph.keep_precision = request.spec.keep_precision
        graph.outline = {} if plan is None and request.chooses_layers else None
        graph.weight_bits = _WEIGHT_BITS[request.spec.weight_precision]
        graph.whole = kept_whole(request.target) if on_gpu else ON_CPUS
        with graph.active():
            try:
                module, outputs = _write_module(graph, checks, inputs, body)
            except Learned as fact:
                inputs.learn(fact)
            except NeedsKey:
                random = True
            except KilnError:
                if not inputs.rejoin(list(inputs.split)):
                    raise
            else:
                if inputs.rejoin(inputs.split.keys() - map(str, graph.stretched)):
                    continue
                return Converted(
                    module,
                    _signature(graph, inputs, outputs, request),
                    graph.traits,
                    graph.bound_to_threads,
                    weights,
                    [*inputs.diagnostics, *graph.diagnostics],
                    graph.outline,
                )


def _shape_in(tensor: TensorInfo, sizes: Mapping[str, Dim]) -> list[Dim]:
    return [sizes[size] if isinstance(size, str) else size for size in tensor.shape or []]


def _write_module(
    graph: GraphBuilder, checks: Checks, inputs: Inputs, body: Body
) -> tuple[tvm.IRModule, list[TensorInfo]]:
    ranges = {name: inputs.ranges.get(name, DimRange()) for name in inputs.symbols()}
    symbols = {
        name: graph.symbol(name, 1 if r.min is None else min(r.min, 1), r.max or dims.LARGEST)
        for name, r in ranges.items()
    }
    graph.input_symbols = set(symbols.values())
    graph.open_symbols = {symbol for name, symbol in symbols.items() if name not in inputs.derived}
    graph.stretchable = [symbols[name] for name in inputs.stretchable()]
    own: dict[str, Dim] = {name: symbol.size for name, symbol in symbols.items()}
    tied = {**own, **{name: dims.substitute(size, own) for name, size in inputs.derived.items()}}
    params = [relax.Var(t.name, tensor_type(_shape_in(t, own), t.dtype)) for t in inputs.tensors]
    if graph.traits.random:
        graph.key = graph.symbol("key", 1, 2**63 - 1).size
        params.append(relax.Var("key", relax.ShapeType([dims.to_tvm(graph.key)])))
    outputs: list[TensorInfo] = []
    findings: list[list[str]] = []

    def write() -> relax.Expr:
        for requirement in _relations(inputs, own, tied):
            insist(requirement)
        values = []
        for tensor, param in zip(inputs.tensors, params, strict=False):
            graph.node = tensor.name
            value = conform(wrap(param, _shape_in(tensor, own)), _shape_in(tensor, tied))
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
        tables = checks.tables()
        findings.extend(messages for _, messages in tables)
        exprs = [*[as_expr(v) for _, v in results], *[as_expr(table) for table, _ in tables]]
        return graph.bind(exprs[0] if len(exprs) == 1 else relax.Tuple(exprs))

    module = graph.finish(params, graph.scope(params, write))
    tests = [requirement.size_test() for requirement in graph.requirements]
    module["main"] = module["main"].with_attrs({REQUIREMENTS: tests, FINDINGS: findings})
    return module, outputs


def _relations(
    inputs: Inputs, own: Mapping[str, Dim], tied: Mapping[str, Dim]
) -> Iterator[Requirement]:
    """Of the symbols that take only every nth size, or follow from others."""
    for name, size in own.items():
        start = f"The size {name!r} is {NUMBER}, but must be"
        if tied[name] != size:
            yield relation(size, operator.eq, tied[name], f"{start} {NUMBER}.", [size, tied[name]])
        if name in inputs.strides:
            step, remainder = inputs.strides[name]
            message = f"{start} a multiple of {step}{f' plus {remainder}' * bool(remainder)}."
            yield relation(size % step, operator.eq, remainder, message, [size])


def _signature(
    graph: GraphBuilder, inputs: Inputs, outputs: list[TensorInfo], request: Request
) -> Signature:
    traits, admission = graph.traits, Admission(inputs, graph.requirements)
    traits.strides, traits.accepts = inputs.strides, admission.accepts
    traits.derived = {name: partial(dims.substitute, size) for name, size in inputs.derived.items()}  # type: ignore[misc]
    ranges = {name: inputs.ranges.get(name, DimRange()) for name in inputs.symbols()}
    signature = Signature(
        inputs=inputs.tensors,
        outputs=outputs,
        dims=ranges,
        optional=[*inputs.optional, *graph.optional_outputs],
        squeezed=graph.squeezed,
        own_dims=_own_ranges(graph, inputs),
    )
    # The samples of a language model are prompts, which say nothing of its usual step.
    samples = () if request.spec.kv_cache else given_samples(signature, request)
    given = [sample.dims for sample in samples]
    for sizes in given:
        if broken := admission.broken(sizes):
            detail = f"The sample inputs have sizes that cannot run. {broken.complaint(sizes)}"
            raise KilnError(
                "inputs_mismatch", detail, "Give inputs that the original model accepts."
            )
    typical = {name: inputs.typical(name) for name in ranges}
    for name, size in given[0].items() if given else ():
        if size and not inputs.asked.get(name, DimRange()).typical:
            typical[name] = size
    typical = traits.complete(typical)
    for name, usual in graph.usual.items():
        traits.derived[name] = partial(dims.substitute, usual)  # type: ignore[assignment]
        if not given and not ranges[name].typical:
            typical[name] = traits.derived[name](typical)
    for symbol in graph.stretched:
        wide = stretched_size(graph, symbol.size)
        traits.stretched.append(symbol.name)
        traits.derived[symbol.name] = partial(dims.substitute, wide)  # type: ignore[assignment]
        typical[symbol.name] = traits.derived[symbol.name](typical)
    ranges = {name: admission.range_of(name, typical) for name in ranges}
    if not admission.accepts(typical):
        typical = admission.nearest(typical, ranges, traits)
    if (broken := admission.broken(typical)) and any(r.typical for r in inputs.asked.values()):
        detail = f"The `typical` sizes in `dims` cannot run. {broken.complaint(typical)}"
        raise bad_shape(detail, "Give sizes that the original model accepts.")
    signature.dims = {
        name: r.model_copy(update={"typical": typical[name]}) for name, r in ranges.items()
    }
    for tensor in inputs.tensors:
        graph.limiter.check_tensor(tensor.name, _shape_in(tensor, typical), tensor.dtype)
    return signature


def _own_ranges(graph: GraphBuilder, inputs: Inputs) -> dict[str, DimRange]:
    found = {}
    for symbol in sorted(graph.input_symbols, key=lambda symbol: symbol.order):
        own = inputs.own.get(symbol.name, DimRange())
        low = max(own.min or 0, symbol.low)
        if low > 1 or own.max:
            found[symbol.name] = DimRange(min=low if low > 1 else None, max=own.max)
    return found
