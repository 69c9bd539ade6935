"""Builds another form of a model that has been built, such as one with more outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tvm

from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import Precision, Tuning
from tensorkiln.targets import resolve
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.frontends.model import ImportedModel, Runner
from tensorkiln_compiler.ir.host_calls import FINDINGS
from tensorkiln_compiler.ir.relax_code import returned_types
from tensorkiln_compiler.stages.building import build, legalize, normalize, optimize, schedule
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import Built, Imported


@contextmanager
def variant(
    context: Context, built: Built, module: tvm.IRModule, for_cpu: bool, tuned: bool = False
) -> Iterator[tuple[Context, Built]]:
    """In a scratch folder. `for_cpu` is for this machine's, and `tuned` uses the same records."""
    model = replace(built.model, module=module)
    with rebuilt(context, model, for_cpu, built.records if tuned else None) as result:
        yield result


@contextmanager
def rebuilt(
    context: Context,
    model: ImportedModel,
    for_cpu: bool = False,
    records: list[TuningRecord] | None = None,
    precision: Precision | None = None,
) -> Iterator[tuple[Context, Built]]:
    """The model's `module`, with its weights embedded. Without records, the rules choose."""
    request = context.request
    is_tuned = records is not None and request.spec.tuning.mode != "off"
    asked = {"tuning": Tuning(mode="reuse" if is_tuned else "off"), "weights": "embedded"}
    spec = request.spec.model_copy(
        update=asked | {"precision": precision or request.spec.precision}
    )
    target = resolve("native", [request.hardware]) if for_cpu else request.target
    with tempfile.TemporaryDirectory(dir=request.folder) as folder:
        changes = {"target": target, "spec": spec, "folder": Path(folder), "records": records or []}
        twin = Context(request.model_copy(update=changes))
        model = replace(model, signature=model.signature.model_copy(update={"weights": []}))
        fused = legalize(twin, optimize(twin, normalize(twin, Imported(model, model.module))))
        result = build(twin, schedule(twin, fused))
        del fused  # It holds the weights.
        yield twin, result


def variant_runner(
    context: Context, built: Built, for_cpu: bool, tuned: bool, module: tvm.IRModule
) -> Runner:
    """For a module that takes the model's inputs and returns other values."""
    main, original = module["main"], built.model.signature
    values = returned_types(main)
    del values[len(values) - len(main.attrs.get(FINDINGS, ())) :]
    outputs = [
        TensorInfo(name=str(number), dtype=str(value.dtype), shape=None)
        for number, value in enumerate(values)
    ]
    signature = Signature(inputs=original.inputs, outputs=outputs, dims=original.dims)
    other = replace(built, model=replace(built.model, signature=signature))
    with variant(context, other, module, for_cpu, tuned) as (twin, _):
        return Executor(twin.library).run
