"""The digest by which `load` tells a retrained model from another one."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from tensorkiln.loading.onnx_graph import graph_digest

MODEL = """<ir_version: 10, opset_import: ["" : 20, "local" : 1], producer_name: "one">
net (float[2, 2] x, float[2, 2] z, bool flag) => (float[2, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float[2] b = {5, 6}> {
    mean = Constant <value = float[2] {0.5, 0.25}> ()
    centred = Sub(x, mean)
    product = MatMul(centred, w)
    active = LeakyRelu <alpha = 0.1> (product)
    top, bottom = Split <num_outputs = 2> (active)
    first_noise = RandomNormalLike(z)
    second_noise = RandomNormalLike(z)
    noise = Sub(first_noise, second_noise)
    chosen = If (flag) <
        then_branch = yes () => (float[1, 2] scaled) <float gain = {3.0}> {
            scaled = Mul(top, gain)
        },
        else_branch = no () => (float[1, 2] shifted) { shifted = Add(bottom, b) }>
    soft = local.Cool <heat = 2.0> (chosen)
    y = Add(soft, noise)
}
<domain: "local", opset_import: ["" : 19]>
Cool <heat, side: int = 1> (logits) => (shares) {
    divisor = Constant <value_float: float = @heat> ()
    cooled = Div(logits, divisor)
    shares = Softmax <axis: int = @side> (cooled)
}"""


def digest(model):
    model = onnx.parser.parse_model(model) if isinstance(model, str) else model
    return graph_digest(model, onnx.numpy_helper.to_array)


def edited(old, new):
    assert old in MODEL
    return MODEL.replace(old, new)


def test_the_digest_is_the_one_that_libraries_have_stored():
    assert digest(MODEL) == "bd61ce48456306794c886f531231c811374cfa59f91d72846079bf9990a30d42"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LeakyRelu", "Elu"),
        ("alpha = 0.1", "alpha = 0.2"),
        ("0.5, 0.25", "0.5, 0.26"),
        ("float[2] {0.5", "float[2, 1] {0.5"),
        ("float[2] b", "float[2, 1] b"),
        ("Sub(x, mean)", "Sub(mean, x)"),
        ("Sub(x, mean)", "Sub(z, mean)"),
        ("top, bottom =", "bottom, top ="),
        ("Sub(first_noise, second_noise)", "Sub(first_noise, first_noise)"),
        ("gain = {3.0}", "gain = {4.0}"),
        ("Add(bottom, b)", "Add(top, b)"),
        ("heat = 2.0", "heat = 3.0"),
        ("Div(", "Mul("),
        ("side: int = 1", "side: int = 0"),
        ('"" : 20', '"" : 21'),
        ('"" : 19', '"" : 11'),
    ],
)
def test_a_change_to_what_is_computed_changes_it(old, new):
    assert digest(edited(old, new)) != digest(MODEL)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{1, 2, 3, 4}", "{4, 3, 2, 1}"),
        ('"one"', '"another"'),
        ("centred", "t17"),
        ("gain", "factor"),
        ("logits", "argument"),
        ("    product =", "    [a_name] product ="),
        ("(float[2, 2] x", "(float[batch, 2] x"),
    ],
)
def test_weights_and_names_do_not(old, new):
    assert digest(edited(old, new)) == digest(MODEL)


def test_nor_does_the_way_a_constant_is_stored():
    model = onnx.parser.parse_model(MODEL)
    raw = onnx.numpy_helper.from_array(np.float32([0.5, 0.25]), "named")
    model.graph.node[0].attribute[0].t.CopyFrom(raw)
    assert digest(model) == digest(MODEL)


@pytest.mark.filterwarnings("ignore")
def test_pytorch_exports_a_retrained_model_with_the_same_graph(tmp_path):
    def exported(seed, activation):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(4, 8), activation, torch.nn.Linear(8, 2)
        path = tmp_path / f"{seed}.onnx"
        torch.onnx.export(torch.nn.Sequential(*layers), torch.randn(1, 3, 4), path, dynamo=False)
        return digest(onnx.load(path))

    assert exported(0, torch.nn.ReLU()) == exported(1, torch.nn.ReLU())
    assert exported(0, torch.nn.ReLU()) != exported(0, torch.nn.Tanh())
