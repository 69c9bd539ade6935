"""A library with separate weights runs a later checkpoint as the original runtime does."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file

import tensorkiln
from tensorkiln.cli import main
from tensorkiln.contract.manifest import read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler import pipeline
from tests.compiler.building import legalized, request_for, save_model

GRAPH = """(T[1, 3, 8, 8] x) => (T[1, 1] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w, b)
    n = BatchNormalization(a, scale, shift, mean, variance)
    large = Resize(n, , zoom)
    clipped = Clip(large, low)
    pooled = GlobalAveragePool(clipped)
    flat = Reshape(pooled, shape)
    y = Gemm(flat, head, last)
}"""


def onnx_model(folder, seed, **changes):
    """With seed 0, biases and norms are as a new model has them, which a compiler could drop."""
    folder.mkdir()
    rng = np.random.default_rng(seed)
    weights = {"w": rng.normal(size=(6, 3, 3, 3)), "head": rng.normal(size=(6, 1))}
    weights |= {name: seed * rng.normal(size=6) for name in ("b", "shift", "mean")}
    weights |= {name: 1 + seed * rng.random(6) for name in ("scale", "variance")}
    weights |= {"last": seed * np.ones(1), "zoom": [1.0, 1, 2, 2], "low": 0.5, "shape": [1, 6]}
    return save_model(folder, GRAPH, **weights | changes)


def build(model, target="native", **spec):
    request = request_for(model, target, weights="separate", **spec)
    report = pipeline.compile_model(request)
    assert report.error is None, report.error
    (request.folder / "files/weights.safetensors").rename(request.folder / "weights.safetensors")
    return request.folder / "model.so"


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 3, stride=2),
            torch.nn.BatchNorm2d(32),
            torch.nn.ReLU(),
            torch.nn.Conv2d(32, 32, 3, padding=1),
            torch.nn.Conv2d(32, 32, 3, groups=32),
            torch.nn.Conv2d(32, 32, 3, groups=2),
        )
        self.words = torch.nn.Embedding(11, 32)
        self.norm = torch.nn.LayerNorm(32)
        self.projections = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
        self.recurrent = torch.nn.GRU(32, 32, batch_first=True)
        self.gain = torch.nn.Parameter(torch.tensor(0.0))
        self.head = torch.nn.Linear(32, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, image, ids):
        x = self.norm(self.words(ids) + self.image(image).mean((2, 3))[:, None])
        heads = [each(x).view(1, -1, 2, 16).transpose(1, 2) for each in self.projections]
        x = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(self.recurrent(x)[0]) * self.gain.exp()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    inputs = torch.randn(1, 3, 49, 49), torch.randint(11, (1, 12))
    path = tmp_path_factory.mktemp("network") / "model.pt2"
    torch.export.save(torch.export.export(Network().eval(), inputs), path)
    return path, inputs


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(onnx_model(tmp_path_factory.mktemp("library") / "first", 0))


def test_a_trained_state_dict_replaces_the_exported_one(exported, tmp_path):
    path, inputs = exported
    model, trained = tensorkiln.load(build(path)), Network().eval()
    for tensor in trained.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    safetensors.torch.save_model(trained, tmp_path / "trained.safetensors")  # Drops a tied name.
    for checkpoint in (trained.state_dict(), tmp_path / "trained.safetensors"):
        model.set_weights(checkpoint)
        result = model(*(each.numpy() for each in inputs))
        np.testing.assert_allclose(result, trained(*inputs).detach(), rtol=1e-4, atol=1e-4)
    state = {name: tensor.numpy() for name, tensor in trained.state_dict().items()}
    other = save_model(tmp_path, "(T[1] x) => (T[1] y) { y = Tanh(x) }", **state)
    with pytest.raises(KilnError, match="not compiled from ONNX"):
        model.set_weights(other)
    with pytest.raises(KilnError, match="were one tied weight"):
        model.set_weights(state | {"head.weight": 2 * state["head.weight"]})


@pytest.mark.parametrize(("target", "precision"), [("x86-64-v3", "model"), ("h100", "fp16")])
def test_the_recipe_gives_the_stored_tensors_again(exported, target, precision):
    done = legalized(exported[0], target, weights="separate", precision=precision)
    state = torch.export.load(exported[0]).state_dict
    stored = load_file(done.request.folder / "files/weights.safetensors")
    assert stored.keys() == done.recipe.results.keys()
    for name, array in stored.items():
        again = done.recipe.follow(name, lambda step: state[step.weight.name].detach().numpy())
        np.testing.assert_array_equal(again, array, strict=True)


@pytest.mark.parametrize("target", ["x86-64-v3", "h100"])
def test_the_kernels_are_those_of_an_embedded_build(tmp_path, target):
    model = onnx_model(tmp_path / "model", 1)
    embedded, separate = (legalized(model, target, weights=w) for w in ("embedded", "separate"))
    extra = {kernel.name for kernel in separate.kernels} - {k.name for k in embedded.kernels}
    assert not extra


def test_the_command_writes_what_a_new_build_would(library, tmp_path):
    newer, output = onnx_model(tmp_path / "newer", 1), tmp_path / "new.safetensors"
    assert main(["weights", str(library), str(newer), "-o", str(output)]) == 0
    rebuilt = build(newer)
    ours, theirs = (read_manifest(each).recipe.library_id.encode() for each in (library, rebuilt))
    assert ours != theirs
    old, new = (read_manifest(each).origin.sha256.encode() for each in (library, rebuilt))
    assert rebuilt.read_bytes().replace(theirs, ours).replace(new, old) == library.read_bytes()
    stored = rebuilt.with_name("weights.safetensors").read_bytes()
    assert output.read_bytes() == stored.replace(theirs, ours)
    x = np.random.default_rng(0).standard_normal((1, 3, 8, 8), "float32")
    (expected,) = onnxruntime.InferenceSession(newer).run(None, {"x": x})
    for weights in (output, newer):
        np.testing.assert_allclose(tensorkiln.load(library, weights=weights)(x), expected, 1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"low": 0.25}, "'low' differs from the value that is compiled into the library"),
        ({"second_bias": np.ones(6)}, "has no weight called 'second_bias'"),
        ({"head": np.ones((6, 2))}, "has the shape [6, 2]"),
        ({"variance": np.full(6, -1.0)}, "do not stay finite"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_results_is_refused(library, tmp_path, changes, words):
    with pytest.raises(KilnError) as caught:
        tensorkiln.load(library, weights=onnx_model(tmp_path / "other", 1, **changes))
    assert caught.value.problem.code == "invalid_weights" and words in str(caught.value)


def test_the_same_model_gives_the_same_library_and_weights_again(library, tmp_path):
    again = build(onnx_model(tmp_path / "again", 0))
    for name in ("model.so", "weights.safetensors"):
        assert again.with_name(name).read_bytes() == library.with_name(name).read_bytes()


def test_a_missing_weight_is_named(library):
    model = onnx.load(library.parent.with_name("model.onnx"))
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    del weights["mean"]
    with pytest.raises(KilnError, match="1 of 8 weights are missing: mean"):
        tensorkiln.load(library, weights=weights)


def test_quantized_weights_are_stored_apart_and_cannot_be_replaced(tmp_path):
    graph = "(uint8[2, 128] x) => (int32[2, 64] y) { y = MatMulInteger(x, w) }"
    w = np.random.default_rng(0).integers(-100, 100, (128, 64), "int8")
    library = build(save_model(tmp_path, graph, w=w))
    assert [each.dtype for each in read_manifest(library).signature.weights] == ["int8"]
    x = np.ones((2, 128), "uint8")
    np.testing.assert_array_equal(tensorkiln.load(library)(x), x.astype("int32") @ w)
    with pytest.raises(KilnError, match="'w' differs"):
        tensorkiln.load(library, weights={"w": -w})
