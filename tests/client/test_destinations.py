"""No command overwrites one of its inputs, or a file that nobody named and that is not ours."""

import os
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import tensorkiln
from tensorkiln.cli import main
from tests.tiny_models import linear

LAYER = linear(seed=1201)
SEPARATE = {"target": "native", "weights": "separate"}
COMPILE = "compile layer.onnx --target native"


@pytest.fixture
def folder(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_SERVER", service.url)
    Path("layer.onnx").write_bytes(LAYER.model)
    Path("spec.yaml").write_text("target: native")
    np.savez("in.npz", x=np.ones((1, 8), "float32"))
    save_file({"weight": LAYER.weight, "bias": LAYER.bias}, "checkpoint.safetensors")
    apart = {"save_as_external_data": True, "location": "apart.data", "size_threshold": 0}
    onnx.save(onnx.load("layer.onnx"), "apart.onnx", **apart)
    service.compile(LAYER.model, SEPARATE, output="lib.so")
    return tmp_path


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def check_refused(command, words, capsys):
    before = contents()
    assert main(shlex.split(command)) == 2
    told = capsys.readouterr().err
    assert "file_unwritable" in told and words in told
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "read"),
    [
        (f"{COMPILE} -o", "layer.onnx"),
        (f"{COMPILE} --inputs in.npz --report", "in.npz"),
        (f"{COMPILE} --spec spec.yaml --sarif", "spec.yaml"),
        ("run lib.so -o", "lib.so"),
        ("run lib.so -o", "lib.weights.safetensors"),
        ("run lib.so --inputs in.npz -o", "in.npz"),
        ("run lib.so --weights checkpoint.safetensors -o", "checkpoint.safetensors"),
        ("run lib.so --weights apart.onnx -o", "apart.data"),
        ("weights lib.so checkpoint.safetensors -o", "checkpoint.safetensors"),
        ("weights lib.so checkpoint.safetensors -o", "lib.so"),
        ("weights lib.so apart.onnx -o", "apart.data"),
    ],
)
def test_an_input_is_kept_under_every_name(folder, capsys, command, read):
    os.symlink(read, "soft")
    os.symlink(".", "here")
    for name in (read, folder / read, "soft", f"here/{read}"):
        check_refused(f"{command} {name}", "would overwrite the input", capsys)
    if read != "apart.data":  # ONNX itself reads no weights that have two names.
        os.link(read, "hard")
        check_refused(f"{command} hard", "would overwrite the input", capsys)


def test_the_places_that_follow_from_a_name_are_checked_too(folder, capsys):
    os.mkdir("native")
    os.rename("layer.onnx", "native/m")
    check_refused("compile native/m --target native --target h100 -o m", "the input", capsys)
    both = "--weights separate -o a.so --report a.weights.safetensors"
    check_refused(f"compile native/m --target native {both}", "the output", capsys)


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        ("--weights separate", "weights.safetensors"),
        ("--weights separate -o a.so", "a.weights.safetensors"),
        ("", "model.so"),
        ("--dump-ir", "ir-1-import.txt"),
        ("--target opencl --verify off", "kernels.cl"),
        ("--target webgpu --verify off", "kernels.wgsl"),
        ("--target metal --verify off", "kernels.metal"),
    ],
)
def test_an_unnamed_file_is_replaced_only_if_we_wrote_it(folder, capsys, flags, own):
    command = f"compile layer.onnx --spec spec.yaml {flags}"
    os.rename("checkpoint.safetensors", own)
    check_refused(command, f"{own}, which TensorKiln did not write", capsys)
    os.remove(own)
    for _ in range(2):
        assert main(shlex.split(command)) == 0
    assert Path(own).is_file()


def test_a_named_output_is_replaced_but_never_a_device(folder, capsys):
    assert main(shlex.split(f"{COMPILE} -o in.npz")) == 0
    assert tensorkiln.load("in.npz").inputs[0].name == "x"
    os.mkfifo("pipe")
    for command in ("run lib.so", "weights lib.so checkpoint.safetensors", COMPILE):
        check_refused(f"{command} -o pipe", "Cannot write pipe", capsys)


def test_the_client_refuses_the_same_before_it_submits(service, folder):
    os.link("layer.onnx", "hard")
    os.rename("checkpoint.safetensors", "weights.safetensors")
    before, (latest,) = contents(), service.jobs(limit=1)
    for output in ("layer.onnx", "hard", "in.npz", "model.so"):
        with pytest.raises(tensorkiln.KilnError) as caught:
            service.compile("layer.onnx", SEPARATE, inputs=Path("in.npz"), output=output)
        assert caught.value.problem.code == "file_unwritable"
    with pytest.raises(tensorkiln.KilnError, match="did not write"):
        service.save(latest, "model.so")
    assert contents() == before and service.jobs(limit=1)[0].id == latest.id
