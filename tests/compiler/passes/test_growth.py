"""The causes of builds that took far longer than their size: see benchmarks/build_growth.py."""

import numpy as np
import onnx
import pytest

from benchmarks.build_growth import chain, joined, loops
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.ir.relax_code import bindings, op_name
from tests.compiler.building import compile_ok, legalized, request_for, save_model

THIRDS = np.full(64, 1 / 3)


@pytest.mark.parametrize(
    ("text", "most_blocks"),
    [
        (chain(12, "Tanh({0})"), 3),
        (chain(24, "Mul({0}, {0})", "Sigmoid({0})"), 7),
        (chain(42, "Add({0}, {0})"), 14),
        (chain(210, "Add({0}, b)", "Relu({0})", "Mul({0}, b)"), 48),
        (joined(200), 32),
    ],
    ids=["functions", "squares", "doubling", "elementwise", "concat"],
)
def test_no_kernel_grows_with_the_model_and_each_node_is_in_one(tmp_path, text, most_blocks):
    path = save_model(tmp_path, text, b=THIRDS)
    for target in ("native", "h100"):
        for kernel in legalized(path, target).kernels:
            assert len(kernel.blocks) <= most_blocks and len(kernel.buffers) <= 33
    report = compile_ok(path)
    assert report.verification.status == "passed"
    named = {node for kernel in report.kernels for node in kernel.nodes}
    assert named == {node.name for node in onnx.load(path).graph.node}


def test_an_epilogue_is_cut_too_and_a_short_chain_is_not(tmp_path):
    text = chain(9, "MatMul({0}, w)", *["Tanh({0})"] * 8)
    assert compile_ok(save_model(tmp_path, text, w=(64, 64))).verification.status == "passed"
    text = chain(4, "MatMul({0}, w)", "Add({0}, b)", "Tanh({0})", "Sigmoid({0})")
    assert len(legalized(save_model(tmp_path, text, w=(64, 64), b=THIRDS), "native").kernels) == 1


def test_loops_in_each_other_stay_loops(tmp_path):
    path = save_model(tmp_path, loops(8))
    module = legalized(path, "native").module
    functions = [each for each in module.functions.values() if hasattr(each.body, "blocks")]
    values = [binding.value for each in functions for binding in bindings(each.body)]
    assert len(functions) > 1 and sum(op_name(value) == "call_tir" for value in values) < 8**3
    assert compile_ok(path).verification.status == "passed"


def test_steps_that_are_written_out_count_towards_the_limit(tmp_path):
    request = request_for(save_model(tmp_path, loops(4)))
    request.limits = request.limits.model_copy(update={"max_nodes": 50})
    assert pipeline.compile_model(request).error.code == "model_too_large"
