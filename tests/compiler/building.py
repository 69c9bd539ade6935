"""Small ONNX models from text, and the compiler's stages run on them."""

import functools
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser

from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.request import LIBRARY_NAME, Request
from tensorkiln_compiler.stages import building
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.verify.library import verify_runner

hardware = functools.cache(probe)


def save_model(folder, text, dtype="float32", opset=20, **weights):
    """`text` is an ONNX graph in which T is the float type. A tuple is a random weight's shape."""
    name = {"float32": "float", "float16": "float16", "float64": "double"}[dtype]
    header = f'<ir_version: 9, opset_import: ["" : {opset}]> model '
    model = onnx.parser.parse_model(header + text.replace("T[", f"{name}["))
    rng = np.random.default_rng(0)
    for key, value in weights.items():
        if isinstance(value, tuple):
            fan_in = value[0] if len(value) == 2 else np.prod(value[1:])
            value = rng.standard_normal(value) / np.sqrt(fan_in)
        array = np.asarray(value)
        array = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    path = folder / "model.onnx"
    onnx.save(model, path)
    return path


def request_for(model, target="native", records=(), **spec):
    folder = model.parent / f"build-{len(list(model.parent.iterdir()))}"
    folder.mkdir()
    return Request(
        model=model,
        model_name=model.name,
        spec=Spec(target=target, **spec),
        target=resolve(target, [hardware()]),
        hardware=hardware(),
        folder=folder,
        records=list(records),
    )


def compile_ok(model, target="native", listener=None, **options):
    report = pipeline.compile_model(request_for(model, target, **options), listener)
    assert report.error is None, report.error
    return report


def legalized(model, target, **spec):
    """The model with its kernels and no schedules yet, and the request that it came from."""
    context = Context(request_for(model, target, **spec))
    value = None
    for stage in (building.import_model, building.normalize, building.optimize, building.legalize):
        value = stage(context, value)
    return SimpleNamespace(**vars(value), request=context.request, library=context.library)


def runner_of(request):
    """Runs the library that a request was built to."""
    return Executor(request.folder / LIBRARY_NAME).run


def verify_on_cpu(library, model, request):
    return verify_runner(Executor(library).run, model, request)
