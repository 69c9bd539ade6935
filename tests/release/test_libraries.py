"""The release's libraries, weights and bundle give the numbers that they gave."""

import shutil
import zipfile

import numpy as np
import pytest

import tensorkiln
from tensorkiln.cli import main
from tests.client.bundles import run_example
from tests.compiler.entry.programs import run_script


def check_calls(model, calls):
    arrays = list(np.load(calls).values())
    assert arrays
    for x, y in zip(arrays[::2], arrays[1::2], strict=True):
        # The last bit may differ, as a library borrows this machine's libm.
        np.testing.assert_allclose(model(x), y, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["plain", "symbolic", "state", "separate"])
def test_a_library_gives_the_same_numbers(stored, name, capsys):
    library = stored / f"{name}.so"
    model = tensorkiln.load(library)
    for _ in range(2):
        check_calls(model, stored / f"{name}.npz")
        model.reset()
    assert main(["inspect", str(library)]) == main(["run", str(library)]) == 0
    assert "can run it" in capsys.readouterr().out


def test_a_library_says_what_it_needs_of_tvm(stored, tmp_path):
    data = (stored / "plain.so").read_bytes()
    (tmp_path / "older").write_bytes(data.replace(b'"apache-tvm":"0.27', b'"apache-tvm":"0.26'))
    with pytest.raises(tensorkiln.KilnError, match=r"built with TVM 0\.26"):
        tensorkiln.load(tmp_path / "older")
    with pytest.raises(tensorkiln.KilnError, match="TVM_NUM_THREADS"):
        tensorkiln.load(stored / "plain.so", threads=2)
    script = """
        try:
            tensorkiln.load(sys.argv[1])
        except tensorkiln.KilnError as error:
            print(error)"""
    assert "pip install apache-tvm==0.27" in run_script(script, stored / "plain.so")


def test_a_checkpoint_replaces_the_weights_directly_or_through_a_file(stored, tmp_path):
    library, checkpoint = shutil.copy(stored / "separate.so", tmp_path), stored / "retrained.onnx"
    check_calls(tensorkiln.load(library, weights=checkpoint), stored / "retrained.npz")
    assert main(["weights", library, str(checkpoint), "-o", f"{tmp_path}/weights.safetensors"]) == 0
    check_calls(tensorkiln.load(library), stored / "retrained.npz")


def test_the_bundle_loads_and_its_example_runs(stored, tmp_path):
    zipfile.ZipFile(stored / "bundle.zip").extractall(tmp_path)
    model = tensorkiln.load(tmp_path / "model.so")
    check_calls(model, stored / "separate.npz")
    report = tensorkiln.Report.model_validate_json((tmp_path / "report.json").read_text())
    assert (report.verification.status, report.signature) == ("passed", model.signature)
    printed = run_example(tmp_path)
    expected = model(np.zeros((1, 3, 8, 8), "float32"))[0, :4]
    np.testing.assert_allclose(np.float32(printed.split()[-4:]), expected, rtol=1e-5)


def test_a_rebuild_replaces_old_weights_and_neither_library_takes_the_others(
    stored, service, tmp_path
):
    old_weights = stored / "separate.weights.safetensors"
    shutil.copy(stored / "separate.so", tmp_path / "old.so")
    shutil.copy(old_weights, tmp_path / "weights.safetensors")
    spec, new = {"target": "x86-64", "weights": "separate"}, tmp_path / "model.so"
    service.compile(stored / "retrained.onnx", spec, output=new)
    for library, weights in ((tmp_path / "old.so", None), (new, old_weights)):
        with pytest.raises(tensorkiln.KilnError, match="prepared for another library"):
            tensorkiln.load(library, weights=weights)
