"""ONNX models that keep their weights in other files."""

import io
import os
import tarfile

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.cli import main
from tensorkiln.files.external_data import data_files
from tensorkiln.files.model_archive import open_archive
from tests.tiny_models import linear, save_apart


def outside(name):
    tensor = onnx.TensorProto(name=name, data_type=1, dims=[1], data_location=1)
    tensor.external_data.add(key="location", value=name)
    return tensor


def naming(path, name):
    graph = helper.make_graph([], "g", [], [], [outside(name)])
    path.write_bytes(helper.make_model(graph).SerializeToString())
    return path


def test_pytorchs_default_export_builds_the_same_from_every_door(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module, x = torch.nn.Linear(64, 32).eval(), torch.ones(2, 64)
    torch.onnx.export(module, (x,), "net.onnx")
    assert main(["compile", "net.onnx", "--target=native", "--server", service.url]) == 0
    wanted = module(x).detach().numpy()
    np.testing.assert_allclose(tensorkiln.load("model.so")(x.numpy()), wanted, atol=1e-5)
    assert service.inspect("net.onnx").model.data_files == ["net.onnx.data"]

    contents = {name: (tmp_path / name).read_bytes() for name in ("net.onnx.data", "net.onnx")}
    form = {"files": [("model", each) for each in contents.items()], "data": {"target": "native"}}
    data, graph = (service.http.post("/v1/blobs", content=c).json() for c in contents.values())
    named = {"model": graph["digest"], "model_data": {"net.onnx.data": data["digest"]}}
    for request in (form, {"json": named | {"spec": {"target": "native"}}}):
        assert service.http.post("/v1/jobs", **request).json()["cached"]

    for output in (["-o", "net.onnx.data"], ["--report", "net.onnx.data"]):
        assert (
            main(["compile", "net.onnx", "--target=native", "--server", service.url, *output]) == 2
        )
    with pytest.raises(KilnError, match="overwrite the input"):
        service.compile("net.onnx", "native", output="net.onnx.data")


def test_a_file_is_found_wherever_the_model_has_a_tensor(tmp_path):
    sparse = helper.make_sparse_tensor(outside("values"), outside("indices"), [1])
    branch = helper.make_graph(
        [], "b", [], [], [outside("sub/branch")], sparse_initializer=[sparse]
    )
    nodes = [helper.make_node("If", [], [], then_branch=branch, alpha=0.5)]
    inner = [helper.make_node("Constant", [], [], value=outside("function"))]
    inline = outside("not read")
    inline.data_location = 0
    graph = helper.make_graph(nodes, "g", [], [], [outside("./top"), inline])
    model = helper.make_model(graph, functions=[helper.make_function("d", "f", [], [], inner, [])])
    (tmp_path / "m").write_bytes(model.SerializeToString())
    (tmp_path / "sub").mkdir()
    names = ["function", "indices", "sub/branch", "top", "values"]
    for size, name in enumerate(names):
        (tmp_path / name).write_bytes(os.urandom(size * 256))
    files = data_files(tmp_path / "m")
    assert list(files) == names

    with open_archive(tmp_path / "m", files) as archive:
        whole = archive.read()
        assert archive.seek(0, os.SEEK_END) == len(whole)
        archive.seek(700)
        assert archive.read(3000) == whole[700:3700]
    with tarfile.open(fileobj=io.BytesIO(whole)) as packed:
        assert packed.getnames() == ["model.onnx", *names]
        assert all(packed.extractfile(n).read() == (tmp_path / n).read_bytes() for n in names)


def test_a_model_that_is_cut_off_is_left_for_the_compiler_to_explain(tmp_path):
    whole = naming(tmp_path / "m.onnx", "absent").read_bytes()
    for length in range(whole.index(b"location") + 8):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        assert data_files(tmp_path / "m.onnx") == {}


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("../private", "unsafe_path"),
        ("..\\private", "unsafe_path"),
        ("{folder}/private", "unsafe_path"),
        ("link", "unsafe_path"),
        ("absent", "weights_missing"),
    ],
)
def test_nothing_outside_the_models_folder_is_sent(tmp_path, name, code):
    (tmp_path / "private").touch()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to("../private")
    with pytest.raises(KilnError) as refused:
        data_files(naming(tmp_path / "model/m.onnx", name.format(folder=tmp_path)))
    assert refused.value.problem.code == code


def test_a_download_caches_links_are_followed(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save_apart(linear().model, tmp_path / "snapshot/m.onnx")
    for number, path in enumerate(sorted((tmp_path / "snapshot").iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    assert list(data_files(tmp_path / "snapshot/m.onnx")) == ["m.onnx.data"]


@pytest.mark.parametrize(
    ("names", "code"),
    [(["a.onnx", "b.onnx"], "invalid_request"), (["a.onnx", "../w"], "unsafe_path")],
)
def test_a_form_of_files_that_are_not_one_model_is_refused(service, names, code):
    files = [("model", (name, b"bytes")) for name in names]
    assert service.http.post("/v1/inspect", files=files).json()["code"] == code
