"""The stages from a model's file to its library."""

from __future__ import annotations

import json

import tvm

from tensorkiln.contract.manifest import Origin
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Artifact, Signature
from tensorkiln.contract.spec import EIGHT_BIT_PRECISIONS
from tensorkiln.targets.levels import for_weights
from tensorkiln_compiler import frontends
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.frontends.samples import given_samples
from tensorkiln_compiler.ir.kernel import find_kernels
from tensorkiln_compiler.ir.replaceable import Replaceable
from tensorkiln_compiler.packaging.assemble import Assembly
from tensorkiln_compiler.passes.fuse_kernels import fuse_kernels
from tensorkiln_compiler.passes.program import Program
from tensorkiln_compiler.passes.rows import NORMALIZE
from tensorkiln_compiler.passes.separate_weights import store_weights
from tensorkiln_compiler.request import FILES_FOLDER
from tensorkiln_compiler.schedules.describe import describe_kernels
from tensorkiln_compiler.stages.context import Context, digest
from tensorkiln_compiler.stages.values import (
    Built,
    Fused,
    Imported,
    Rewritten,
    Scheduled,
    StageValue,
)
from tensorkiln_compiler.targets import to_tvm
from tensorkiln_compiler.tuning.plan import choose_schedules, note_records_used
from tensorkiln_compiler.tuning.starting import overridden


def inspect(context: Context, _: StageValue) -> StageValue:
    request, report = context.request, context.report
    found = frontends.inspect_model(request.model, report.model, request.folder, request.limits)
    report.signature = Signature(inputs=found.inputs, outputs=found.outputs, dims=found.dims)
    report.diagnostics += found.unsupported
    return StageValue()


def import_model(context: Context, _: StageValue) -> Imported:
    report, precision = context.report, context.request.spec.precision
    if precision in EIGHT_BIT_PRECISIONS:
        context.backend.eight_bits(precision)  # Refuses the target before the long work.
    report.diagnostics += context.backend.remarks_on(precision)
    model = frontends.import_model(context.request, report.model)
    report.signature = model.signature
    report.diagnostics += model.diagnostics
    report.memory.weight_bytes = report.model.weight_bytes
    list(
        given_samples(model.signature, context.request)
    )  # Refuses unfit ones before the long work.
    imported = Imported(model, model.module, model.weights)
    if model.weights:  # The model would hold a copy of the weights to the end.
        model.weights, model.module = None, tvm.IRModule()
    return imported


def normalize(context: Context, imported: Imported) -> Rewritten:
    named = imported.weights.params.values() if imported.weights else ()
    program = Program(imported.module, [Replaceable.weight(*each) for each in named])
    program.keep_precision(imported.model.kept)
    for row in NORMALIZE:
        program.rewrite(*row)
    return Rewritten(imported.model, program, imported.weights)


def optimize(context: Context, rewritten: Rewritten) -> Rewritten:
    request = context.request
    for row in backend_for(for_weights(request.target)).passes(request.spec.precision):
        rewritten.program.rewrite(*row)
    return rewritten


def legalize(context: Context, rewritten: Rewritten) -> Fused:
    backend, program, signature = context.backend, rewritten.program, rewritten.model.signature
    module, nodes = fuse_kernels(
        program.to_module(),
        to_tvm(backend.target),
        program.origins,
        backend.most_buffers,
        backend.joins_reductions,
    )
    recipe, separate = Recipe(), rewritten.weights
    if separate:
        files = context.request.folder / FILES_FOLDER
        module, signature.weights, recipe = store_weights(module, program.weights, separate, files)
    graph = backend.as_one_graph(module, len(signature.inputs))
    module = module if graph is None else graph
    sizes = {name: size.typical for name, size in signature.dims.items() if size.typical}
    module, nodes = backend.join_kernels(module, nodes, sizes)
    kernels = find_kernels(module, sizes, nodes)
    return Fused(rewritten.model, module, kernels, graph is not None, recipe)


def schedule(context: Context, fused: Fused) -> Scheduled:
    _add_stored_records(context, fused)
    records = list(context.request.records)

    def save(record: TuningRecord) -> None:
        records.append(record)
        context.listener.record(record)

    choices, stored = choose_schedules(
        fused.kernels, context.request, context.report, save, context.advance
    )
    describe_kernels(choices, stored, context.report)
    return Scheduled(fused, choices, stored, records)


def _add_stored_records(context: Context, fused: Fused) -> None:
    """Only now are the kernels known, and a store may hold millions of other records."""
    request = context.request
    if request.spec.tuning.mode == "off" or request.spec.tuning.records_from:
        return
    keys = {key for kernel in fused.kernels for key in kernel.keys(request.spec.libraries)}
    stored = context.listener.stored_records(sorted(keys))
    request.records = overridden(request.records, stored)


def build(context: Context, scheduled: Scheduled) -> Built:
    request, report, fused = context.request, context.report, scheduled.fused
    planned, needs = Assembly(
        fused.module,
        fused.model.signature,
        request.target,
        context.library,
        request.cache,
        fused.model.traits.examples,
        fused.recipe,
        _origin(context, fused),
    ).build(scheduled.choices)
    describe_kernels(scheduled.choices, scheduled.stored, report)
    note_records_used(report, scheduled.records, request)
    report.memory.workspace_bytes = planned.workspace_bytes
    report.artifact = Artifact(
        sha256=digest(context.library),
        size=context.library.stat().st_size,
        needs=needs,
        cuda_graph=fused.is_one_graph,
        c_entry=context.backend.has_c_entry,
    )
    return Built(fused.model, scheduled.choices, scheduled.records)


def _origin(context: Context, fused: Fused) -> Origin:
    """Without how it was tuned or verified, so that a build from its records has the same bytes."""
    deciding = {"shapes", "dims", "precision", "libraries", "weights"}
    deciding |= context.request.spec.model_dump(
        include={"kv_cache", "weight_precision", "keep_precision", "accuracy"},
        exclude_defaults=True,
    ).keys()
    spec = json.dumps(context.request.spec.model_dump(include=deciding), sort_keys=True)
    digest = context.report.model.sha256
    return Origin(sha256=digest, spec=json.loads(spec), metadata=fused.model.metadata)
