"""A library runs with the weights that were prepared for it, or not at all."""

import resource
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import tensorkiln
from tensorkiln.cli import main
from tests.compiler.building import save_model

GRAPH = """(T[1, 32] x) => (T[1, 32] y) {
    product = MatMul(x, w)
    active = Relu(product)
    heat = Constant <value_float = 2.0> ()
    cooled = Div(active, heat)
    y = MatMul(cooled, mask)
}"""
X = np.random.default_rng(0).standard_normal((1, 32), "float32")
MASK = np.tril(np.ones((32, 32), "float32"))


class Version:
    """One training of the model. Its mask is a constant large enough to be stored apart."""

    def __init__(self, folder, seed, graph=GRAPH):
        folder.mkdir(exist_ok=True)
        self.w = np.random.default_rng(seed).standard_normal((32, 32), "float32")
        self.model = save_model(folder, graph, w=self.w)
        model = onnx.load(self.model)
        mask = onnx.numpy_helper.from_array(MASK)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["mask"], value=mask))
        onnx.save(model, self.model)

    def check(self, library, **options):
        expected = np.maximum(X @ self.w, 0) / 2 @ MASK
        np.testing.assert_allclose(tensorkiln.load(library, **options)(X), expected, 1e-4, 1e-4)


@pytest.fixture(scope="module")
def versions(service, tmp_path_factory):
    found = [Version(tmp_path_factory.mktemp("version"), seed) for seed in (1, 2)]
    for each in found:
        each.job = service.compile(each.model, {"target": "native", "weights": "separate"}).job
    return found


@pytest.fixture
def folder(service, versions, tmp_path, monkeypatch):
    """The current one, which holds the first version as model.so."""
    monkeypatch.chdir(tmp_path)
    service.save(versions[0].job, "model.so")
    return tmp_path


def check_refused(words, library="model.so", **options):
    with pytest.raises(tensorkiln.KilnError, match=words) as caught:
        tensorkiln.load(library, **options)
    assert caught.value.problem.code == "invalid_weights"


def test_numbered_libraries_keep_their_own_weights(service, versions, folder):
    for number, each in enumerate(versions, 1):
        service.save(each.job, f"libnet.so.{number}")
    (folder / "libnet.so").symlink_to("libnet.so.2")
    versions[0].check("libnet.so.1")
    versions[1].check("libnet.so.2")
    versions[1].check("libnet.so")


def test_a_copy_for_rollback_never_runs_the_newer_weights(service, versions, folder):
    shutil.copy("model.so", "old.so")
    shutil.copy("weights.safetensors", "kept")
    service.save(versions[1].job, "model.so")
    check_refused("prepared for another library", "old.so")
    check_refused("prepared for another library", weights="kept")
    check_refused("prepared for another library", "old.so", weights={"w": versions[0].w})
    shutil.move("kept", "old.weights.safetensors")
    versions[0].check("old.so")


def test_a_stale_file_under_the_other_name_is_never_read(service, versions, folder):
    service.download(versions[1].job, "model.weights.safetensors", file="weights.safetensors")
    versions[0].check("model.so")
    assert (
        main(["weights", "model.so", str(versions[1].model), "-o", "model.weights.safetensors"])
        == 0
    )
    check_refused("Both .* differ")
    (folder / "weights.safetensors").unlink()
    versions[1].check("model.so")


def test_damage_is_found_wherever_it_is(versions, folder):
    path = folder / "weights.safetensors"
    whole = path.read_bytes()
    for place in (len(whole) - 6000, len(whole) - 2):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        for weights in (None, path, {"w": versions[0].w}):
            check_refused("is damaged", weights=weights)
    path.write_bytes(whole[:-100])
    check_refused("is damaged")
    check_refused("cannot be read", weights=path)


def test_a_failed_change_of_weights_leaves_the_model_as_it_was(versions, folder):
    model = tensorkiln.load("model.so")
    before = model(X)
    (folder / "bad").write_bytes(
        (folder / "weights.safetensors").read_bytes()[:-4096] + bytes(4096)
    )
    with pytest.raises(tensorkiln.KilnError, match="is damaged"):
        model.set_weights("bad")
    np.testing.assert_array_equal(model(X), before)


def test_a_file_with_no_stamp_counts_only_as_a_named_checkpoint(versions, folder):
    save_file(load_file("weights.safetensors"), "unstamped.safetensors")
    check_refused("prepared for another library", weights="unstamped.safetensors")
    save_file({"w": versions[1].w}, "checkpoint.safetensors")
    versions[1].check("model.so", weights="checkpoint.safetensors")
    shutil.move("checkpoint.safetensors", "weights.safetensors")
    check_refused("If it is a checkpoint, name it")


def test_a_retrained_onnx_file_is_taken_and_another_graph_is_not(versions, folder):
    versions[1].check("model.so", weights=versions[1].model)
    for old, new in (("Relu", "Tanh"), ("2.0", "3.0")):
        other = Version(folder / "other", 2, GRAPH.replace(old, new)).model
        check_refused("graph of this ONNX file is not the one", weights=other)
        assert main(["weights", "model.so", str(other), "-o", "new.safetensors"]) == 2
    assert not (folder / "new.safetensors").exists()


def test_a_rebuild_without_room_for_the_library_changes_nothing(service, versions, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    sizes = {file.name: file.size for file in service.files(versions[1].job)}
    room = sizes["weights.safetensors"]
    assert room < sizes["model.so"]
    command = [sys.executable, "-B", "-m", "tensorkiln", "compile", versions[1].model]
    done = subprocess.run(
        [*command, "--target=native", "--weights=separate", "--server", service.url],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
    )
    assert done.returncode == 2 and b"file_unwritable" in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
