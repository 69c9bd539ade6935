"""`accuracy` and `keep_precision` keep layers in float."""

import numpy as np
import pytest
import torch

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.quantization.stage import quantize
from tensorkiln_compiler.stages import building
from tensorkiln_compiler.stages.context import Context
from tests.compiler.building import request_for, save_model
from tests.compiler.frontends.models import TARGETS, request_with, save_program
from tests.compiler.quantization.models import (
    PERCEPTRON,
    calibrated,
    calibrated_request,
    normal,
    perceptron,
    precisions,
)

ROWS = {"x": normal(64, 64)}


def with_a_fragile_layer(folder):
    """The second layer takes the difference of two large and nearly equal halves."""
    text = PERCEPTRON.replace("r = Relu(a)", "r = Add(a, offset)")
    half = normal(48, 96) / 7
    weights = {"w1": (64, 96), "w2": np.concatenate([half, -half]), "w3": (96, 32)}
    return save_model(folder, text, offset=np.full(96, 60.0), **weights)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.04), ("bf16", 0.02)])
def test_only_the_sensitive_layer_goes_back_to_float(tmp_path, precision, limit):
    guard = {"metric": "relative_l2", "limit": limit}
    report = calibrated(with_a_fragile_layer(tmp_path), ROWS, precision=precision, accuracy=guard)
    assert precisions(report) == {"first": precision, "second": "accuracy", "third": precision}
    found = report.quantization
    assert 0 < found.achieved <= limit < found.layers[1].sensitivity
    assert report.verification.status == "passed"


def test_a_limit_out_of_reach_fails_and_says_how_near_it_came(tmp_path):
    guard = {"metric": "cosine", "limit": 0.9999999}
    report = pipeline.compile_model(calibrated_request(perceptron(tmp_path), ROWS, accuracy=guard))
    assert (report.error.code, report.artifact) == ("accuracy_not_met", None)
    assert "the nearest was 0.9999" in report.error.detail
    assert "with 1 of 3 layers lowered" in report.error.detail


def test_the_limit_is_measured_on_samples_that_calibration_has_not_seen(tmp_path):
    rows = ROWS["x"].copy()
    rows[2::4] *= 30  # Those that are held out.
    report = calibrated(perceptron(tmp_path), {"x": rows}, verify="off")
    assert report.quantization.worst_output.relative_l2 > 0.3
    (note,) = (each for each in report.diagnostics if each.code == "precision_cost")
    assert note.severity == "warning"


def test_the_limit_holds_for_rounded_weights_too(tmp_path):
    guard = {"metric": "relative_l2", "limit": 0.02}
    request = request_with(
        perceptron(tmp_path), [ROWS["x"]], weight_precision="int4", accuracy=guard
    )
    assert pipeline.compile_model(request).error.code == "accuracy_not_met"


OVERFLOWING = """(T[n, 64] x) => (T[n, 32] y) {
    [first] a = MatMul(x, w1)  r = Relu(a)  [second] b = MatMul(r, w2)
    s = LayerNormalization(b, one)  [third] y = MatMul(s, w3) }"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_that_overflows_fp16_is_found_and_kept_wide(tmp_path, target):
    weights = {"w1": normal(64, 96) * 20, "w2": normal(96, 96) * 90, "one": np.ones(96)}
    model = save_model(tmp_path, OVERFLOWING, w3=(96, 32), **weights)
    options = {"precision": "fp16", "shapes": {"x": [64, 64]}}
    plain = pipeline.compile_model(request_with(model, [ROWS["x"]], target, **options))
    assert plain.error.code == "verification_failed" and "`accuracy`" in plain.error.fix
    options["accuracy"] = {"metric": "cosine", "limit": 0.9999}
    report = pipeline.compile_model(request_with(model, [ROWS["x"]], target, **options))
    assert report.verification.status == "passed"
    assert precisions(report) == {"first": "fp16", "second": "overflow", "third": "fp16"}


def operand_types(request):
    context, value = Context(request), None
    for stage in (building.import_model, quantize, building.normalize, building.optimize):
        value = stage(context, value)
    anchors = filter(None, map(find_anchor, building.legalize(context, value).kernels))
    return [str(anchor.operands()[1].dtype) for anchor in anchors]


@pytest.mark.parametrize(
    ("spec", "types"),
    [
        ({"precision": "int8"}, ["int8", "float32", "int8"]),
        ({"precision": "bf16"}, ["bfloat16", "float32", "bfloat16"]),
        ({"weight_precision": "int4"}, ["uint32", "float32", "uint32"]),
    ],
)
def test_a_pattern_keeps_its_nodes(tmp_path, spec, types):
    model, spec = perceptron(tmp_path), spec | {"keep_precision": ["s?c*"]}
    is_int8 = spec.get("precision") == "int8"
    request = calibrated_request(model, ROWS, **spec) if is_int8 else request_for(model, **spec)
    assert operand_types(request) == types


def test_a_pytorch_node_is_kept_by_its_name(tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32 + n) for n in range(2)))
    model = save_program(tmp_path, layers, torch.ones(4, 32))
    request = request_for(model, precision="bf16", keep_precision=["linear_1"])
    assert operand_types(request) == ["bfloat16", "float32"]


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    request = request_for(perceptron(tmp_path), precision="bf16", keep_precision=["first", "hed"])
    error = pipeline.compile_model(request).error
    assert error.code == "invalid_spec" and "'hed'" in error.detail and "'second'" in error.fix


@pytest.mark.long
def test_flan_t5_builds_in_fp16_with_a_few_layers_kept_wide(tmp_path):
    import transformers

    from benchmarks.int8.samples import sentences

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.T5ForConditionalGeneration.from_pretrained(name)

        def forward(self, ids, mask, answer):
            return self.model(ids, mask, decoder_input_ids=answer, use_cache=False).logits

    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sentences("calibration", 8)
    coded = tokenizer(texts, padding="max_length", truncation=True, max_length=32)
    ids = np.array(coded["input_ids"])
    arrays = {"ids": ids, "mask": np.array(coded["attention_mask"])}
    arrays["answer"] = np.pad(ids[:, :7], [(0, 0), (1, 0)])
    model = save_program(tmp_path, Logits(), *(torch.tensor(x[:1]) for x in arrays.values()))
    guard = {"metric": "cosine", "limit": 0.9999}
    report = calibrated(model, arrays, precision="fp16", accuracy=guard)
    wide = [layer for layer in report.quantization.layers if layer.reason]
    assert report.verification.status == "passed"
    assert 0 < len(wide) < len(report.quantization.layers) / 8
    assert {layer.reason for layer in wide} == {"overflow"}
