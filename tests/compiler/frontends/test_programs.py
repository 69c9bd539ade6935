"""What a .pt2 file may hold besides operators, and that loading one runs none of it."""

import collections
import io
import json
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from tests.compiler.frontends.models import TARGETS, imported, refusal, save_program, verified

GRAPH = "models/model.json"


def rewritten(path, edit):
    """`edit` changes a dict of the members, in which the graph is parsed."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    members[GRAPH] = json.loads(members[GRAPH])
    root = edit(members)
    with zipfile.ZipFile(path.with_name("edited"), "w") as archive:
        for name, content in members.items():
            content = json.dumps(content) if isinstance(content, dict) else content
            archive.writestr(("model/" if root is None else root) + name, content)
    return path.with_name("edited")


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture
def layer():
    return nn.Linear(3, 2)


@pytest.fixture
def program(tmp_path, layer):
    return save_program(tmp_path, layer, torch.ones(2, 3), dynamic=[{0: torch.export.Dim.DYNAMIC}])


def test_a_buffer_changed_in_place_is_an_input_and_an_output(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * 2

    report, run = verified(save_program(tmp_path, Counter(), torch.ones(3)))
    assert report.signature.state == {"total": "total.next"}
    ones = np.ones(3, "float32")
    _, state = run(ones, ones * 0)
    assert [array[0] for array in run(ones, state)] == [4, 2]


Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


def test_structured_arguments_and_results_become_flat_named_tensors(tmp_path):
    class Model(nn.Module):
        def forward(self, parts, factor, *, bias, mode):
            y = parts["a"] * factor + parts["b"][0] + bias
            return {"nothing": None, "ends": Pair(y.min(), y.max()), "y": y.relu() if mode else y}

    x = torch.randn(3)
    report, _ = verified(
        save_program(tmp_path, Model(), {"a": x, "b": [x + 1]}, 0.5, bias=x + 2, mode="on")
    )
    assert [tensor.name for tensor in report.signature.inputs] == ["parts_a", "parts_b_0", "bias"]
    assert [tensor.name for tensor in report.signature.outputs] == ["ends.low", "ends.high", "y"]


def test_bfloat16_weights_are_judged_against_single_precision(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).bfloat16()
    report, run = verified(save_program(tmp_path, model, torch.ones(2, 8).bfloat16()))
    assert report.verification.reference.endswith("in float32")
    assert run(np.ones((2, 8), ml_dtypes.bfloat16))[0].dtype == ml_dtypes.bfloat16


def test_random_operators_are_compared_on_the_librarys_numbers(tmp_path):
    path = save_program(
        tmp_path, lambda x: x + torch.randn_like(x) * torch.rand(4), torch.ones(3, 4)
    )
    assert "random numbers" in verified(path)[0].verification.reason


@pytest.mark.parametrize("target", TARGETS)
def test_sampling_follows_its_distribution(tmp_path, target):
    def model(chances):
        many = chances.expand(20000, 4)
        return (torch.multinomial(chances, 20000, True), torch.multinomial(many, 2),
                torch.randint(-2, 2, (20000,)), torch.randint(2**40, (20000,)),
                torch.normal(many, 2.0), torch.randperm(50))  # fmt: skip

    chances = torch.tensor([0.1, 0.0, 0.6, 0.3])
    _, run = verified(save_program(tmp_path, model, chances), [chances], target)
    drawn, pairs, small, large, normal, order = run(chances)
    for sample in (drawn, pairs[:, 0]):
        np.testing.assert_allclose(np.bincount(sample) / 20000, chances, atol=0.015)
    assert (pairs[:, 0] != pairs[:, 1]).all() and sorted(order) == list(range(50))
    np.testing.assert_allclose(np.bincount(small + 2) / 20000, [0.25] * 4, atol=0.015)
    np.testing.assert_allclose([large.mean() / 2**40, normal[:, 0].std()], [0.5, 2], rtol=0.02)


def test_an_operator_that_checks_its_errors_is_refused_by_name(tmp_path):
    path = save_program(tmp_path, lambda x: torch.linalg.lu_factor(x)[0], torch.ones(2, 2))
    (diagnostic,) = refusal(path).diagnostics
    assert "linalg_lu_factor" in diagnostic.message


def test_every_unsupported_operator_is_reported_at_once(tmp_path):
    path = save_program(
        tmp_path, lambda x: torch.linalg.qr(x)[0] + torch.linalg.svdvals(x), torch.ones(2, 2)
    )
    detail = refusal(path).problem.detail
    assert "linalg_qr" in detail
    assert "svd" in detail


def test_a_file_saved_from_a_gpu_loads_without_one(program):
    def edit(members):
        members[GRAPH] = json.dumps(members[GRAPH]).replace(
            '"cpu", "index": null', '"cuda", "index": 1'
        )
        config = "data/weights/model_weights_config.json"
        members[config] = members[config].replace(b'"cpu"', b'"cuda"')

    verified(rewritten(program, edit))


@pytest.mark.parametrize("version", ["2.7", "2.8"])
def test_the_layouts_of_older_versions(program, layer, version):
    def edit(members):
        graph, weights = members[GRAPH], saved(layer.state_dict())
        members.clear()
        if version == "2.8":
            members |= {GRAPH: graph, "archive_format": b"pt2", "data/weights/model.pt": weights}
            return None
        members |= {"serialized_exported_program.json": graph, "serialized_state_dict.pt": weights}
        return ""

    (got,) = imported(rewritten(program, edit)).reference.run([np.ones((2, 3), "float32")])
    np.testing.assert_allclose(got, layer(torch.ones(2, 3)).detach())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("place", "refused"),
    [("weight", True), ("shape", True), ("target", True), ("name", True),
     ("example", False), ("container", False), ("parameter", False)],
)  # fmt: skip
def test_loading_runs_no_code_from_the_file(program, tmp_path, place, refused):
    witness = tmp_path / "witness"
    code = f"open({str(witness)!r}, 'w')"

    def edit(members):
        module = members[GRAPH]["graph_module"]
        config = json.loads(members["data/weights/model_weights_config.json"])
        if place == "weight":
            config["config"]["weight"]["use_pickle"] = True
            members["data/weights/weight_0"] = saved(Touch(witness))
        elif place == "shape":
            module["graph"]["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = code
        elif place == "target":
            module["graph"]["nodes"][0]["target"] = "torch.os.system"
        elif place == "name":
            module["graph"]["nodes"][0]["name"] = f"x = {code}; y"
        elif place == "example":
            members["data/sample_inputs/model.pt"] = pickle.dumps(Touch(witness))
        elif place == "container":
            context = {"default_factory_module": "antigravity_missing", "default_factory_name": "x"}
            spec = {"type": "collections.defaultdict", "context": context, "children_spec": []}
            module["module_call_graph"][0]["signature"]["in_spec"] = json.dumps([1, spec])
        else:
            name = f'a"+str({code})+"'
            module["signature"]["input_specs"][0]["parameter"]["parameter_name"] = name
            config["config"][name] = config["config"].pop("weight")
        members["data/weights/model_weights_config.json"] = config

    path = rewritten(program, edit)
    if refused:
        assert refusal(path).problem.code == "unsafe_model"
    else:
        assert imported(path).reference.run([np.ones((2, 3), "float32")])[0].shape == (2, 2)
    assert not witness.exists()
