import json
import subprocess
import sys

import psutil
import pytest

from tensorkiln.cli import main
from tests.servers import free_port
from tests.tiny_models import linear


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layer.onnx").write_bytes(linear(seed=102, rows="batch").model)
    return "layer.onnx"


def test_with_no_server_one_runs_for_the_call_and_leaves_no_process(model, tmp_path):
    flags = ["--target", "native", "--shape", "x=3x8", "-o", "out.so", "--report", "report.json"]
    command = [sys.executable, "-m", "tensorkiln", "compile", model, *flags]
    subprocess.run(command, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verification"]["status"] == "passed"
    assert report["signature"]["inputs"][0]["shape"] == [3, 8]
    assert (tmp_path / "out.so").stat().st_size == report["artifact"]["size"]
    here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
    assert here == [psutil.Process()]


def test_a_failed_job_saves_its_report_and_exits_with_1(service, model, tmp_path, capsys):
    flags = ["--target", "native", "--server", service.url, "--report", "report.json"]
    assert main(["compile", model, "--shape", "nosuch=1x8", *flags]) == 1
    error = json.loads((tmp_path / "report.json").read_text())["error"]
    assert error["code"] in capsys.readouterr().err and not (tmp_path / "model.so").exists()


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["absent.onnx", "--target", "native"], "file_unreadable"),
        (["layer.onnx", "--target", "native", "-o", "no/such/folder.so"], "file_unwritable"),
        (["layer.onnx", "--target", "native", "--tune", "-1"], "invalid_spec"),
        (["layer.onnx", "--target", "h1000"], "unknown_target"),
    ],
)
def test_a_refusal_is_printed_with_its_code(service, model, capsys, words, code):
    assert main(["compile", *words, "--server", service.url]) == 2
    assert code in capsys.readouterr().err


def test_a_server_that_is_not_there_is_named(model, capsys):
    url = f"http://127.0.0.1:{free_port()}"
    assert main(["compile", model, "--target", "native", "--server", url]) == 2
    assert url in capsys.readouterr().err
