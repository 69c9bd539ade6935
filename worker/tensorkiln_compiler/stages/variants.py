"""Builds another form of a model that has been built, such as one with more outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tvm

from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import Tuning
from tensorkiln.targets import resolve
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.frontends.model import Runner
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
    request = context.request
    tuning = Tuning(mode="reuse" if tuned and request.spec.tuning.mode != "off" else "off")
    spec = request.spec.model_copy(update={"tuning": tuning, "weights": "embedded"})
    target = resolve("native", [request.hardware]) if for_cpu else request.target
    with tempfile.TemporaryDirectory(dir=request.folder) as folder:
        changes = {"target": target, "spec": spec, "folder": Path(folder), "records": built.records}
        twin = Context(request.model_copy(update=changes))
        signature = built.model.signature.model_copy(update={"weights": []})
        model = replace(built.model, signature=signature)
        fused = legalize(twin, optimize(twin, normalize(twin, Imported(model, module))))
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
