"""Work that would be several launches is one kernel of ours, which gives PyTorch's result."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tensorkiln
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.relax_code import bindings, is_tensor_constant, op_name, operands
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import compile_ok, legalized
from tests.compiler.schedules.cpu.building import sample
from tests.compiler.schedules.cuda.emulator import emulate_all


def by_hand(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()


def norm_of_channels(x):
    scale, shift = torch.linspace(1, 2, 24), torch.linspace(-1, 1, 24)
    return F.layer_norm(x.permute(0, 2, 3, 1), [24], scale, shift).permute(0, 3, 1, 2)


REDUCING = {
    "variance": (lambda x: x.var(-1), (7, 333)),
    "variance of two axes": (lambda x: x.var((0, 2), keepdim=True), (5, 3, 9)),
    "variance of a long row": (lambda x: x.var(-1), (2, 20_000)),
    "logsumexp": (lambda x: x.logsumexp(-1), (3, 5, 70)),
    "any": (lambda x: (x > 2).any(-1), (40, 33)),
    "softmax of channels": (lambda x: x.softmax(1), (2, 21, 5, 7)),
    "norm by hand": (by_hand, (2, 24, 5, 7)),
    "unit vectors": (F.normalize, (3, 24, 1, 2)),
    "norm between transposes": (norm_of_channels, (2, 24, 5, 7)),
    "large windows": (lambda x: F.avg_pool2d(x, 9, 8, 2), (1, 3, 21, 29)),
}
ELEMENTWISE = {
    "transpose": (lambda x: x.transpose(0, 2).relu(), (37, 3, 45)),
    "local response norm": (lambda x: F.local_response_norm(x, 4, 0.5), (2, 6, 5, 4)),
    "fold": (lambda x: F.fold(x, (7, 9), 3, padding=1), (2, 18, 63)),
    "fold with strides": (lambda x: F.fold(x, (9, 8), (3, 2), (1, 2), 1, (2, 1)), (1, 12, 40)),
}


def exported(folder, function, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    torch.export.save(torch.export.export(Model(), (x,)), folder / "model.pt2")
    return folder / "model.pt2"


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [*REDUCING, *ELEMENTWISE])
def test_one_kernel_does_it_all(tmp_path, on_gpu, name):
    function, shape = (REDUCING | ELEMENTWISE)[name]
    x = sample(*shape)
    model, wanted = exported(tmp_path, function, torch.tensor(x)), function(torch.tensor(x)).numpy()
    if on_gpu:
        compile_ok(model, "cuda")
        got = tensorkiln.load(next(tmp_path.rglob("model.so")))(x)
    else:
        build = legalized(model, "h100")
        (kernel,), target = build.kernels, build.request.target
        choice = Choice(kernel, backend := backend_for(target))
        assert choice.option.source == f"cuda.{'reduction' if name in REDUCING else 'elementwise'}"
        build_kernel(choice.func, target, tmp_path / "kernel.so", None)
        (rule,) = [each for each in backend.candidates if each.source == choice.option.source]
        launches = rule.launches(kernel, find_anchor(kernel), target, choice.option.settings)
        (call,) = [
            b.value for b in bindings(build.module["main"].body) if op_name(b.value) == "call_tir"
        ]
        given = [as_array(each.value) if is_tensor_constant(each) else x for each in operands(call)]
        got = emulate_all(kernel, launches, [*given, np.zeros_like(wanted)], tmp_path)[-1]
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x: x - x.sum(1), (30, 30)), (lambda x: x - x.amax(-1, keepdim=True), (2, 1_000_000))],
    ids=["each row needs every total", "blocks share a row"],
)
def test_a_reduction_stays_apart_from_its_use(tmp_path, function, shape):
    build = legalized(exported(tmp_path, function, torch.ones(shape)), "h100")
    backend = backend_for(build.request.target)
    sources = [Choice(kernel, backend).option.source for kernel in build.kernels]
    assert sources == ["cuda.reduction", "cuda.elementwise"]
