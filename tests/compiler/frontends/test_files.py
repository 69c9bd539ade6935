"""Files as people save them, and files that are not models."""

import gzip
import importlib.util
import io
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorkiln.contract.limits import Limits
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import ModelInfo
from tensorkiln_compiler.frontends import inspect_model
from tensorkiln_compiler.frontends.files import find_model
from tensorkiln_compiler.frontends.limits import Limiter
from tests.compiler.frontends.models import imported, refusal, save_onnx, save_program, verified

LINEAR = "(float[n, 40] x) => (float[n, 40] y) { y = MatMul(x, w) }"


def written(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def zipped(members):
    def save(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return written(save)


def tarred(members):
    def save(stream):
        with tarfile.open(fileobj=stream, mode="w:gz") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                if isinstance(content, str):
                    member.type, member.linkname = tarfile.SYMTYPE, content
                    archive.addfile(member)
                else:
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    return written(save)


@pytest.fixture
def upload(tmp_path):
    def save(content):
        (tmp_path / "upload").write_bytes(content)
        return tmp_path / "upload"

    return save


@pytest.fixture
def linear(tmp_path):
    return save_onnx(tmp_path, LINEAR, w=(40, 40)).read_bytes()


@pytest.fixture
def external(tmp_path, linear):
    """The bytes of a model, and of the weights that it keeps in weights.bin."""
    onnx.save(
        onnx.load_from_string(linear),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="weights.bin",
    )
    return (tmp_path / "m.onnx").read_bytes(), (tmp_path / "weights.bin").read_bytes()


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (lambda: b"", "model_empty", "is empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "not_a_model",
         "git lfs pull"),
        (lambda: written(lambda s: torch.save({"w": torch.ones(2)}, s)), "not_a_model",
         "state_dict"),
        (lambda: written(lambda s: torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)),
                                                  s)), "not_a_model", "TorchScript"),
        (lambda: safetensors.numpy.save({"w": np.ones(2)}), "not_a_model", "safetensors"),
        (lambda: pickle.dumps({"w": 1}), "not_a_model", "pickle"),
        (lambda: written(lambda s: np.savez(s, x=np.ones(2))), "not_a_model", ".npz"),
        (lambda: b"<!DOCTYPE html><html>", "not_a_model", "web page"),
        (lambda: b'{"model_type": "bert"}', "not_a_model", "JSON"),
        (lambda: b"hello", "not_a_model", "text that starts with b'hello'"),
        (lambda: zipped({"a/notes.txt": b"x", "b.txt": b"y"}), "not_a_model", "notes.txt"),
        (lambda: zipped({"m.onnx": b"version https://git-lfs"}), "not_a_model", "Git LFS"),
    ],
)  # fmt: skip
def test_a_file_that_is_no_model_is_told_what_it_is(upload, content, code, words):
    error = refusal(upload(content()))
    assert (error.problem.code, words in str(error)) == (code, True), error


def test_a_cut_off_file_of_any_kind_is_called_so(tmp_path, upload, linear):
    program = save_program(tmp_path, torch.nn.ReLU(), torch.ones(2)).read_bytes()
    for whole in (linear, program, gzip.compress(linear), tarred({"m.onnx": linear})):
        for share in (0.01, 0.5, 0.99):
            assert refusal(upload(whole[: int(len(whole) * share)])).problem.code == "model_damaged"


def test_a_program_without_pytorch_is_told_of_the_extra(tmp_path, monkeypatch):
    path = save_program(tmp_path, torch.nn.ReLU(), torch.ones(2))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "`torch` extra" in refusal(path).problem.fix


def test_archives_with_a_top_folder_litter_and_other_letter_case(upload, linear, external):
    model, weights = external
    litter = {"__MACOSX/net/._NET.ONNX": b"\0\5\26\7", "net/.DS_Store": b"\0"}
    verified(upload(zipped({"net/NET.ONNX": model, "net/Weights.BIN": weights, **litter})))
    for content in (gzip.compress(linear), tarred({"./m": model, "./weights.bin": weights})):
        assert imported(upload(content)).reference.run([np.ones((1, 40), "float32")])[0].any()


def test_missing_and_short_weights_are_named(upload, external):
    model, weights = external
    for content in (model, zipped({"m.onnx": model})):  # A weights.bin lies beside the upload.
        problem = refusal(upload(content)).problem
        assert (problem.code, "'weights.bin'" in problem.detail) == ("weights_missing", True)
    short = zipped({"m.onnx": model, "weights.bin": weights[:100]})
    assert "tensor 'w' lacks data" in refusal(upload(short)).problem.detail


def test_nothing_is_read_or_written_outside_the_jobs_folder(tmp_path, upload, external):
    model = onnx.load_from_string(external[0])
    uploads = [zipped({"../../../escaped": b"x"}), tarred({str(tmp_path / "escaped"): b"x"}),
               tarred({"m.onnx": external[0],
                       "weights.bin": str(tmp_path / "weights.bin")})]  # fmt: skip
    for location in ("../../../weights.bin", str(tmp_path / "weights.bin")):
        model.graph.initializer[0].external_data[0].value = location
        uploads.append(zipped({"m.onnx": model.SerializeToString()}))
    assert {refusal(upload(content)).problem.code for content in uploads} == {"unsafe_path"}
    assert not (tmp_path / "escaped").exists()


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    names=st.lists(st.text("ab./\\ ", min_size=1, max_size=8), min_size=1, max_size=4),
    pack=st.sampled_from([zipped, tarred]),
)
def test_any_member_names_give_a_clear_error_and_stay_inside(tmp_path_factory, names, pack):
    folder = tmp_path_factory.mktemp("archive")
    (folder / "upload").write_bytes(pack(dict.fromkeys(names, b"x")))
    with pytest.raises(KilnError):
        find_model(folder / "upload", "upload", folder / "a" / "b", Limiter(Limits()))
    assert {path.name for path in (*folder.iterdir(), *folder.glob("a/*"))} <= {"upload", "a", "b"}


def test_each_limit_names_its_setting(tmp_path, upload, linear):
    def exceeded(path, **limits):
        problem = refusal(path, limits=limits).problem
        return problem.code == "model_too_large" and next(iter(limits)).upper() in problem.fix

    assert exceeded(upload(gzip.compress(bytes(3 << 20))), max_unpacked_bytes=1 << 20)
    assert exceeded(upload(zipped({"a": b"", "b": b"", "c": b""})), max_archive_members=2)
    assert exceeded(upload(linear), max_tensor_bytes=1000)
    huge = "(float[1] x) => (float y) { z = ConstantOfShape(s)  y = Add(x, z) }"
    assert exceeded(save_onnx(tmp_path, huge, s=np.array([10**6, 10**6])), max_tensor_bytes=1 << 30)
    function = """<domain: "local", opset_import: ["local" : 1]>
        F (a) => (b) { c = local.F(a)  b = local.F(c) }"""
    endless = save_onnx(tmp_path, f"(float[1] x) => (float y) {{ y = local.F(x) }} {function}")
    assert exceeded(endless, max_nesting=8)
    assert exceeded(endless, max_nodes=5)


def test_odd_names_unnamed_sizes_and_weights_listed_as_inputs(tmp_path, linear):
    model = onnx.load_from_string(linear)
    model.graph.input[0].name = model.graph.node[0].input[0] = "模型/in:0 */"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [40, 40]))
    onnx.save(model, tmp_path / "model.onnx")
    report, _ = verified(tmp_path / "model.onnx")
    assert [(t.name, t.shape) for t in report.signature.inputs] == [
        ("模型/in:0 */", ["模型/in:0 */_0", 40])
    ]


def test_every_unsupported_operator_is_reported_at_once(tmp_path):
    path = save_onnx(
        tmp_path,
        """(float[2, 2] x) => (float y) {
            a = local.Magic(x)  b = local.Magic(a)  c = TfIdfVectorizer(b)
            y = Relu <leak = 0.5> (c)  unused = local.Idle(x)
        }""",
    )
    diagnostics = refusal(path).diagnostics
    assert [d.nodes for d in diagnostics] == [["a", "b"], ["c"], ["y"]]
    assert "'leak'" in diagnostics[2].message
    found = inspect_model(path, ModelInfo(name="m", sha256="", size=0), tmp_path)
    assert (found.unsupported, found.inputs[0].shape, found.model.format) == (
        diagnostics,
        [2, 2],
        "onnx",
    )
