"""Small ONNX models from text, and the compiler's stages run on them."""

import functools

import numpy as np
import onnx
import onnx.parser

from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.request import Listener, Request

hardware = functools.cache(probe)


def save_model(folder, text, dtype="float32", opset=20, **weights):
    """`text` is an ONNX graph in which T is the float type. A tuple is a random weight's shape."""
    name = {"float32": "float", "float16": "float16"}[dtype]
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
    """A build that has its kernels, and no schedules yet."""
    build = pipeline.Build(request_for(model, target, **spec), Listener())
    for stage in (pipeline.import_model, pipeline.normalize, pipeline.optimize, pipeline.legalize):
        stage(build)
    return build
