"""A library from PyTorch's default ONNX export takes the model's next export and checkpoint."""

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from tensorkiln import KilnError
from tests.compiler.frontends.models import loaded, normal, save_onnx, save_program

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = torch.tensor(normal(2, 4, 8))


def fresh(*more):
    """With zero biases and equal norms, as a model has before training."""
    torch.manual_seed(0)
    layers = [nn.Conv1d(4, 4, 1), *more, nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)]
    model = nn.Sequential(*layers, nn.LayerNorm(8), nn.Flatten(), nn.Linear(32, 1)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return model


def trained(model):
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def exported(model, path, **options):
    torch.onnx.export(model, (X,), path, verbose=False, external_data=False, **options)
    return path


def test_the_next_export_the_checkpoint_and_the_first_file_all_fit(tmp_path):
    model = fresh()
    first, before = exported(model, tmp_path / "first.onnx"), model(X).detach()
    _, library = loaded(first, weights="separate")
    initializers = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(first).graph.initializer
    }
    assert not {"0.bias", "6.bias", "1.weight"} & set(initializers)
    after = trained(model)(X).detach()
    assert (after - before).abs().min() > 0.01
    for weights, wanted in (
        (exported(model, tmp_path / "second.onnx"), after),
        (initializers, before),
        (model.state_dict(), after),
        (first, before),
    ):
        library.set_weights(weights)
        np.testing.assert_allclose(library(X.numpy()), wanted, atol=1e-4)


@pytest.mark.long
def test_a_folded_batch_norm_is_refused_with_the_export_that_avoids_it(tmp_path):
    model = fresh(nn.BatchNorm1d(4))
    _, folded = loaded(exported(model, tmp_path / "a.onnx"), weights="separate")
    _, whole = loaded(exported(model, tmp_path / "b.onnx", optimize=False), weights="separate")
    with pytest.raises(KilnError) as caught:
        folded.set_weights(trained(model).state_dict())
    assert "optimize=False" in caught.value.problem.fix
    whole.set_weights(model.state_dict())
    np.testing.assert_allclose(whole(X.numpy()), model(X).detach(), atol=1e-4)


@pytest.mark.long
def test_weights_of_another_target_are_not_told_to_be_reshaped(tmp_path):
    model = save_onnx(tmp_path, "(float[4, 64] x) => (float y) { y = MatMul(x, w) }", w=(64, 64))
    _, library = loaded(model, weights="separate")
    loaded(model, target="x86-64-v2", weights="separate")
    with pytest.raises(KilnError) as caught:
        library.set_weights(load_file(next(tmp_path.glob("build-2/*/weights.safetensors"))))
    assert "another target" in caught.value.problem.fix


def test_only_a_bound_from_the_spec_is_said_to_be_widened_by_it(tmp_path):
    rows = {0: torch.export.Dim("rows", max=8)}
    model = save_program(tmp_path, torch.relu, torch.ones(3), dynamic=[rows])
    _, library = loaded(model, dims={"inputs_0_0": {"max": 4}})
    for size, advice in ((6, "wider `dims`"), (9, "export the model for larger sizes")):
        with pytest.raises(KilnError) as caught:
            library(normal(size))
        assert advice in caught.value.problem.fix
