"""The one reader of input files, behind `compile --inputs` and `run --inputs`."""

import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from tensorkiln import JobError, KilnError, embedded_service
from tensorkiln.cli import main
from tensorkiln.contract.report import Signature
from tensorkiln.loading.samples import read_samples
from tests.tiny_models import linear

X = np.arange(24, dtype=np.float32).reshape(3, 8)


def signature(**types):
    inputs = [{"name": n, "dtype": dtype, "shape": ["n", 8]} for n, dtype in types.items()]
    return Signature(inputs=inputs, outputs=[], dims={"n": {"max": 4}})


def add_huge(path, name):
    """An array whose header promises a terabyte."""
    with zipfile.ZipFile(path, "a") as archive, archive.open(f"{name}.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**35, 8)}
        np.lib.format.write_array_header_1_0(member, header)


SAVED = {
    "by name": lambda file: np.savez(file, x=X),
    "in order, as doubles": lambda file: np.savez_compressed(file, X.astype(float)),
    "big-endian columns": lambda file: np.savez(file, x=np.asfortranarray(X.astype(">f4"))),
    "beside objects": lambda file: np.savez(file, x=X, notes=np.array([{}], object)),
    "npy": lambda file: np.save(file, X),
    "safetensors": lambda file: save_file({"x": X}, file.name),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_compile_and_run_take_the_same_files(service, tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    layer = linear(seed=140, rows="batch")
    with open("inputs", "wb") as file:
        save(file)
    build = service.compile(layer.model, "native", inputs="inputs", output="model.so")
    assert (build.report.verification.runs[0].inputs, build.report.latency.dims) == (
        "given",
        {"batch": 3},
    )
    assert main(["run", "model.so", "--inputs", "inputs", "-o", "y.npz"]) == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], X @ layer.weight + layer.bias, atol=1e-4)


def test_an_input_may_be_called_file(service):
    model = onnx.load_from_string(linear(seed=141, rows=3).model)
    model.graph.input[0].name = model.graph.node[0].input[0] = "file"
    build = service.compile(model, "native", inputs={"file": X})
    assert build.report.verification.runs[0].inputs == "given"


def test_no_array_is_read_that_is_unused_or_of_another_shape(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=X)
    add_huge(path, "unused")
    arrays, dims = read_samples(path, signature(x="float32"))
    assert dims == {"n": 3} and np.array_equal(arrays["x"], X)
    with pytest.raises(KilnError, match=f"n = {2**35}, outside"):
        read_samples(path, signature(unused="float32"))


def test_state_may_be_left_out_and_bfloat16_keeps_its_values(tmp_path):
    np.savez(path := tmp_path / "in.npz", X.astype(ml_dtypes.bfloat16))
    arrays, _ = read_samples(path, signature(kept="int64", x="bfloat16"), optional={"kept"})
    assert list(arrays) == ["x"] and np.array_equal(arrays["x"].astype(np.float32), X)


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"ids": np.array([{}], object)}, "'ids' cannot be read: it holds values of type object"),
        ({"ids": X + 0.5}, "'ids' is float32, with values that do not fit"),
        ({"ids": X.T}, r"'ids' has the shape \[8, 3\]"),
        ({"a": X, "b": X}, r"\['a', 'b'\], but the model takes \['ids'\]"),
    ],
)
def test_a_refusal_names_the_array(tmp_path, arrays, said):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(KilnError, match=said):
        read_samples(tmp_path / "in.npz", signature(ids="int64"))


def test_the_limit_on_members_applies(tmp_path):
    inputs = {"x": X[:1]} | {f"other{n}": X for n in range(3)}
    with (
        embedded_service(data_dir=tmp_path, max_archive_members=3) as client,
        pytest.raises(JobError, match="MAX_ARCHIVE_MEMBERS"),
    ):
        client.compile(linear().model, "native", inputs=inputs)
