"""Files from before opset 7, against NumPy: the reference runs the same upgraded copy as we do."""

import numpy as np
import onnx
import pytest

from tests.compiler.frontends.models import refusal, verified

# Every axis has one size, so that an operand fits along the wrong ones too.
X = np.random.default_rng(0).standard_normal((3, 3, 3, 3), "float32")
VECTOR = np.float32([0.5, -1, 2])
MATRIX = np.arange(1, 10, dtype="float32").reshape(3, 3)
CHANNELS = VECTOR[:, None, None]
IMAGE = "float[3, 3, 3, 3]"


def save_old(folder, nodes, outputs, opset=6):
    header = f'<ir_version: 3, opset_import: ["" : {opset}]>' if opset else "<ir_version: 2>"
    inputs = f"{IMAGE} x, float[3] v, float[3, 3] m"
    model = onnx.parser.parse_model(f"{header} old ({inputs}) => ({outputs}) {{ {nodes} }}")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("opset", [6, 1, None])
def test_an_operand_lines_up_with_the_axis_that_it_names(tmp_path, opset):
    wanted = {
        "PRelu(x, v)": np.where(X < 0, X * CHANNELS, X),
        "Add<broadcast = 1, axis = 1>(x, v)": X + CHANNELS,
        "Sub<broadcast = 1, axis = 0>(x, v)": X - CHANNELS[:, None],
        "Mul<broadcast = 1, axis = 1>(x, m)": X * MATRIX[:, :, None],
        "Div<broadcast = 1, axis = 2>(x, v)": X / VECTOR[:, None],
        "Add<broadcast = 1, axis = 3>(x, v)": X + VECTOR,
        "Pow<broadcast = 1, axis = 0>(x, m)": X ** MATRIX[:, :, None, None],
        "Mul<broadcast = 1>(x, m)": X * MATRIX,
    }
    nodes = " ".join(f"y{i} = {call}" for i, call in enumerate(wanted))
    outputs = ", ".join(f"{IMAGE} y{i}" for i in range(len(wanted)))
    _, run = verified(save_old(tmp_path, nodes, outputs, opset), [X, VECTOR, MATRIX])
    for got, (call, want) in zip(run(X, VECTOR, MATRIX), wanted.items(), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, err_msg=call)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = Add<broadcast = 1, axis = 3>(x, m)", "Add node 'y' does not fit at axis 3"),
        ("r = ATen(x) y = PRelu(r, v)", "PRelu node 'y' are not known"),
    ],
)
def test_an_operand_that_cannot_be_placed_is_refused(tmp_path, nodes, reason):
    problem = refusal(save_old(tmp_path, nodes, f"{IMAGE} y")).problem
    assert problem.code == "unsupported_opset"
    assert reason in problem.detail
