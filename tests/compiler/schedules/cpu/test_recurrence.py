import numpy as np
import onnxruntime
import pytest

import tensorkiln
from tensorkiln_compiler import pipeline
from tests.compiler.building import request_for, save_model
from tests.compiler.schedules.cpu.building import BASELINE, NATIVE, WIDE, sample

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize(
    ("kind", "attributes", "size", "batch", "target"),
    [
        ("LSTM", 'direction = "reverse"', 150, "n", NATIVE),
        ("LSTM", "input_forget = 1, clip = 0.5", 16, 1, NATIVE),
        ("LSTM", "", 36, 9, WIDE),
        ("GRU", "linear_before_reset = 1", 7, "n", BASELINE),
        ("GRU", 'direction = "reverse"', 130, 61, NATIVE),
        ("GRU", 'activations = ["HardSigmoid", "Softsign"]', 32, "n", WIDE),
        ("RNN", 'activations = ["Elu"]', 20, 1, NATIVE),
    ],
)
def test_it_matches_onnx_runtime(tmp_path, kind, attributes, size, batch, target):
    is_lstm, width = kind == "LSTM", GATES[kind] * size
    outputs = ["y", "last", "cell"][: 2 + is_lstm]
    text = f"""(T[t, {batch}, 5] x, int32[{batch}] lengths, T[1, {batch}, {size}] h)
        => ({", ".join(f"T[] {name}" for name in outputs)}) {{ {", ".join(outputs)} =
        {kind}<hidden_size = {size}{", " * bool(attributes)}{attributes}>
        (x, w, r, b, lengths, h{", h, p" * is_lstm}) }}"""
    shapes = {"w": (width, 5), "r": (width, size), "b": (2 * width,), "p": (3 * size,)}
    weights = {name: sample(1, *shape) / size**0.5 for name, shape in shapes.items()}
    request = request_for(save_model(tmp_path, text, **weights), verify="off")
    request.target = target
    report = pipeline.compile_model(request)
    assert "cpu.recurrence" in {kernel.source for kernel in report.kernels}, report.error
    model = tensorkiln.load(request.folder / "model.so", threads=3)
    session = onnxruntime.InferenceSession(request.model)
    for steps, rows in [(1, 1), (4, 2), (5, 3), (6, 7), (3, 53)]:
        rows = rows if batch == "n" else batch
        lengths = (steps - np.arange(rows) % steps).astype("int32")
        given = {"x": sample(steps, rows, 5), "lengths": lengths, "h": sample(1, rows, size)}
        for got, wanted in zip(model.run(given).values(), session.run(None, given), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
