"""Builds small models of both formats, compiles them, and runs the libraries."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tensorkiln
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import ModelInfo
from tensorkiln_compiler import frontends, pipeline
from tensorkiln_compiler.frontends.onnx.file import every_graph, item_type
from tensorkiln_compiler.ir.relax_code import bindings, op_name
from tensorkiln_compiler.request import LIBRARY_NAME
from tests.compiler.building import request_for, runner_of

TARGETS = ["native", pytest.param("cuda", marks=pytest.mark.gpu)]


class Function(torch.nn.Module):
    """Calls a function; the other arguments become its submodules, which it gets by name."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleDict(modules)

    def forward(self, *inputs):
        # As a flat list, since PyTorch cannot save its own named tuples.
        return torch.utils._pytree.tree_leaves(self.function(*inputs, **self.parts))


def save_program(folder, module, *inputs, dynamic=None, **kwargs):
    if not isinstance(module, torch.nn.Module):
        module = Function(module)
    if dynamic and isinstance(module, Function):
        dynamic = (tuple(dynamic),)
    program = torch.export.export(module.eval(), inputs, kwargs, dynamic_shapes=dynamic)
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def save_onnx(folder, text, opset=20, **weights):
    """`text` is a graph, and any functions of the domain `local`. A tuple is a weight's shape."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> model {text}")
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = (
            rng.normal(0, 0.5, value).astype("float32")
            if isinstance(value, tuple)
            else np.asarray(value)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for graph in every_graph(model):
        for output in graph.output:  # The parser reads a type with no shape as a scalar's.
            if not item_type(output).tensor_type.shape.dim:
                item_type(output).tensor_type.ClearField("shape")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def request_with(model, inputs=None, target="native", **spec):
    request = request_for(model, target, **spec)
    if inputs is not None:
        request.inputs = request.folder.with_suffix(".npz")
        np.savez(request.inputs, *[np.asarray(array) for array in inputs])
    return request


def imported(model, inputs=None, limits=None, **spec):
    request = request_with(model, inputs, **spec)
    request.limits = request.limits.model_copy(update=limits or {})
    return frontends.import_model(request, ModelInfo(name=model.name, sha256="", size=0))


def refusal(model, **options):
    with pytest.raises(KilnError) as caught:
        imported(model, **options)
    return caught.value


def operators(model):
    return [op_name(binding.value) for binding in bindings(model.module["main"].body)]


def _passed(request):
    report = pipeline.compile_model(request)
    assert report.error is None, report.error.detail
    for each in report.diagnostics:
        if each.code == "beyond_device":  # In `make test-portable`, for float16 on PoCL.
            pytest.skip(each.message)
    assert report.verification.status == "passed", report.verification.reason
    return report


def loaded(model, inputs=None, target="native", **spec):
    """As `verified`, but gives the model that a user loads."""
    request = request_with(model, inputs, target, **spec)
    report, weights = _passed(request), next(request.folder.glob("*/weights.safetensors"), None)
    return report, tensorkiln.load(request.folder / LIBRARY_NAME, weights=weights)


def agrees_with_runtime(library, model, *calls):
    """Compares a loaded model with ONNX Runtime on each call, which is a tuple of inputs."""
    session = onnxruntime.InferenceSession(model)
    for call in calls:
        given = dict(zip([each.name for each in library.inputs], call, strict=True))
        wanted = session.run(None, given)
        for got, want in zip(library.run(given).values(), wanted, strict=True):
            if want is None:
                assert got is None
            else:
                np.testing.assert_allclose(got, np.asarray(want), 1e-4, 1e-5, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def verified(model, inputs=None, target="native", **spec):
    """Compiles, insists that verification passed, and gives the report and a way to run it."""
    request = request_with(model, inputs, target, **spec)
    report = _passed(request)
    run = runner_of(request)
    return report, lambda *arrays: run([np.asarray(array) for array in arrays])


def agrees_with_eager(
    folder, module, *inputs, dynamic=None, others=(), target="native", tolerance=1e-4
):
    """Compares with the Python model itself, on the example and on each of `others`."""
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    report, run = verified(save_program(folder, module, *inputs, dynamic=dynamic), inputs, target)
    for given in (inputs, *others):
        with torch.no_grad():
            wanted = torch.utils._pytree.tree_leaves(module(*[x.clone() for x in given]))
        for place, (got, want) in enumerate(zip(run(*given), wanted, strict=True)):
            want = torch.view_as_real(want.resolve_conj()) if want.is_complex() else want
            np.testing.assert_allclose(
                got, want.numpy(), tolerance, tolerance, strict=True, err_msg=f"output {place}"
            )
    return report
