"""Builds that users reported as failing in TVM, through HTTP, and run with plain TVM."""

import io

import numpy as np
import pytest
import torch
from torch import nn

from tensorkiln.targets.tvm_import import import_tvm
from tests.compiler.building import save_model
from tests.tiny_models import linear

# A card that no test machine has, then this machine's CPU, then its GPU.
ABSENT = "nvidia/geforce-rtx-4090"
runnable = pytest.mark.parametrize(
    "target", ["native", pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*conv_norm(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, x):
        return torch.relu(self.main(x) + self.skip(x))


def conv_norm(inputs, outputs, window, stride):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(std=0.1)
    norm.running_var.uniform_(0.3, 0.6)
    return nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), norm


def exported(model, *inputs, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model.eval(), inputs, **options), file)
    return file.getvalue()


@pytest.fixture(scope="module")
def resnet18():
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *conv_norm(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    image = torch.randn(1, 3, 224, 224)
    return exported(model, image), image.numpy(), model(image).detach().numpy()


def build(service, model, target, **spec):
    job = service.wait(service.submit(model, {"target": target, **spec}))
    assert job.status == "succeeded", job.error
    return job, service.report(job)


def load(service, job, folder, target):
    tvm = import_tvm()
    device = tvm.device("cpu" if target == "native" else "cuda")
    library = tvm.runtime.load_module(str(service.download(job, folder / "model.so")))
    main = tvm.relax.VirtualMachine(library, device)["main"]
    return lambda *arrays: main(*(tvm.runtime.tensor(array, device) for array in arrays)).numpy()


def codes(report):
    return {diagnostic.code for diagnostic in report.diagnostics}


@pytest.mark.parametrize(
    "target", [{"tag": ABSENT, "host": "cuda"}, "cuda -arch=sm_89"], ids=["gpu as host", "string"]
)
def test_resnet18_for_an_absent_card_with_one_trial(service, resnet18, target):
    _, report = build(service, resnet18[0], target, tuning={"trials": 1})
    assert report.target.resolved["arch"] == "sm_89"
    assert report.target.resolved["host"]["kind"] == "llvm"
    assert report.target.repairs
    assert "tuning_needs_hardware" in codes(report)
    assert report.tuning.trials == 0
    assert report.verification.status == "graph_only"
    assert report.artifact.cuda_graph


@pytest.mark.parametrize(
    "target",
    [
        "native",
        pytest.param({"tag": "nvidia/nvidia-h100", "host": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("cuda -arch=sm_90", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.long
def test_resnet18_runs_after_one_trial(service, resnet18, target, tmp_path):
    model, image, expected = resnet18
    service.http.delete("/v1/tuning").raise_for_status()
    job, report = build(service, model, target, tuning={"trials": 1})
    assert (report.tuning.trials, report.tuning.failed) == (1, 0)
    assert report.verification.status == "passed"
    result = load(service, job, tmp_path, target)(image)
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4)


@runnable
def test_one_library_adds_tensors_of_several_sizes(service, target, tmp_path):
    class Sum(nn.Module):
        def forward(self, x, y):
            return x + y

    axes = {2: torch.export.Dim("a"), 3: torch.export.Dim("b")}
    sample = torch.ones(1, 64, 5, 6)
    model = exported(Sum(), sample, sample.clone(), dynamic_shapes=[axes, axes])
    job, report = build(service, model, target)
    assert len({tuple(run.dims.values()) for run in report.verification.runs}) > 1
    add, rng = load(service, job, tmp_path, target), np.random.default_rng(0)
    for size in [(2, 2), (7, 13), (64, 33), (301, 257)]:
        x, y = rng.standard_normal((2, 1, 64, *size), np.float32)
        np.testing.assert_array_equal(add(x, y), x + y)


@runnable
def test_mlp_of_widths_one_two_one(service, target, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1)), torch.tensor([[-0.7]])
    job, _ = build(service, exported(model, x), target)
    for value in (x, -3 * x):
        result = load(service, job, tmp_path, target)(value.numpy())
        np.testing.assert_allclose(result, model(value).detach().numpy(), rtol=1e-5)


@runnable
def test_one_onnx_linear_layer(service, target, tmp_path):
    layer, x = linear(seed=41), np.arange(8, dtype=np.float32)[None]
    job, report = build(service, layer.model, target)
    assert report.verification.status == "passed"
    result = load(service, job, tmp_path, target)(x)
    np.testing.assert_allclose(result, x @ layer.weight + layer.bias, rtol=1e-5, atol=1e-5)


def test_the_small_models_build_for_an_absent_card(service, tmp_path):
    text = "(T[1, 64, a, b] x, T[1, 64, a, b] y) => (T[1, 64, a, b] z) { z = Add(x, y) }"
    mlp = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    for model in (save_model(tmp_path, text), exported(mlp, torch.ones(1, 1)), linear(42).model):
        _, report = build(service, model, ABSENT)
        assert report.verification.status == "graph_only"
        assert all(kernel.source.startswith("cuda.") for kernel in report.kernels)


@runnable
def test_tuned_matrix_product(service, target, tmp_path):
    text = "(T[512, 512] a, T[512, 512] b) => (T[512, 512] c) { c = MatMul(a, b) }"
    job, report = build(service, save_model(tmp_path, text), target, tuning={"trials": 4})
    assert (report.tuning.trials, report.tuning.failed) == (4, 0)
    assert all(kernel.after_us <= kernel.before_us for kernel in report.tuning.kernels)
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    np.testing.assert_allclose(load(service, job, tmp_path, target)(a, b), a @ b, atol=1e-3)
