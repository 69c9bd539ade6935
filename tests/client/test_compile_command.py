import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tensorkiln.cli import main
from tensorkiln.cli.depfile import depfile
from tensorkiln.cli.sarif import sarif_log
from tensorkiln.contract.problem import Diagnostic, KilnError
from tests.servers import Api, free_port, until
from tests.service.driver import Driver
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
        (["layer.onnx", "--target", "native", "-o", "layer.onnx"], "file_unwritable"),
        (["layer.onnx", "--target", "h1000"], "unknown_target"),
    ],
)
def test_a_refusal_is_printed_with_its_code(service, model, capsys, words, code):
    assert main(["compile", *words, "--server", service.url]) == 2
    assert code in capsys.readouterr().err


def test_a_server_that_is_not_there_is_named(model, capsys):
    url = f"http://127.0.0.1:{free_port()}"
    assert main(["compile", model, "--target", "native", "--server", url, "--patience", "0"]) == 4
    assert url in capsys.readouterr().err


def test_several_targets_with_gates_json_and_sarif(service, model, tmp_path, capsys):
    (tmp_path / "spec.toml").write_text('targets = ["native", "sm_89"]')
    flags = ["--spec", "spec.toml", "--server", service.url, "--report", "r.html", "--json"]
    assert main(["compile", model, *flags, "--max-latency-ms", "1000", "--sarif", "d.sarif"]) == 3
    timed, untimed = json.loads(capsys.readouterr().out)["builds"]
    assert timed["files"] == ["native/r.html", "native/model.so"] and not timed["missed_gates"]
    assert untimed["files"] == ["sm_89/r.html"] and not (tmp_path / "sm_89/model.so").exists()
    assert "Generated source (CUDA)" in (tmp_path / "sm_89/r.html").read_text()
    (run,) = json.loads((tmp_path / "d.sarif").read_text())["runs"]
    (miss,) = [result for result in run["results"] if result["level"] == "error"]
    assert run["tool"]["driver"]["rules"][miss["ruleIndex"]]["id"] == "gate_failed"
    assert miss["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == model

    gates = ["--max-latency-ms", "1e-9", "--min-speedup", "1e9", "--max-size-mb", "1e-3"]
    assert main(["compile", model, *flags, *gates, "--require-verified"]) == 3
    builds = json.loads(capsys.readouterr().out)["builds"]
    assert [len(build["missed_gates"]) for build in builds] == [3, 4]


def test_separate_weights_count_for_size_and_a_miss_leaves_no_library(service, model, tmp_path):
    (tmp_path / model).write_bytes(linear(seed=103, inputs=512, outputs=1024).model)
    command = ["compile", model, "--target=native", "--weights=separate", "--server", service.url]
    assert main([*command, "--max-size-mb", "3"]) == 0
    assert (tmp_path / "model.so").stat().st_size < 1e6
    assert main([*command, "--max-size-mb", "1"]) == 3
    assert not (tmp_path / "model.so").exists()
    (tmp_path / "notes").write_text("no library")
    assert main([*command, "--max-size-mb", "1", "-o", "notes"]) == 3
    assert (tmp_path / "notes").read_text() == "no library"


def test_a_file_name_in_latin_1(service, model, tmp_path):
    name = os.fsdecode(b"mod\xe8le.onnx")
    os.rename(model, name)
    assert main(["compile", name, "--target=native", "--server", service.url, "--sarif=s"]) == 0
    assert service.jobs(limit=1)[0].name == "mod\ufffdle.onnx"


@pytest.mark.parametrize("flag", [f"--dim=batch=::{10**20}", f"--shape=x={10**20}x8"])
def test_a_size_that_no_machine_has_is_refused(service, model, capsys, flag):
    assert main(["compile", model, "--target=native", "--server", service.url, flag]) == 2
    assert "invalid_spec" in capsys.readouterr().err


@pytest.mark.parametrize("most", [2**40, 2**63 - 1])
def test_a_bound_far_beyond_memory_still_builds(service, model, most):
    flags = ["--target=native", "--server", service.url, "--require-verified"]
    assert main(["compile", model, *flags, f"--dim=batch=::{most}"]) == 0


def test_with_no_server_a_timeout_does_not_say_that_the_job_goes_on(model, capsys):
    assert main(["compile", model, "--target=native", "--tune=60", "--timeout=0.1"]) == 4
    said = capsys.readouterr().err
    assert "Cancelled" in said and "Raise --timeout" in said and "It goes on" not in said


def test_sarif_doubles_braces_and_takes_any_file_name():
    note = Diagnostic(code="c", severity="info", stage="s", message='Write {"a": {0}}.')
    (result,) = sarif_log(os.fsdecode(b"\xe8.onnx"), {"native": [note]})["runs"][0]["results"]
    assert result["message"]["text"] == 'For native: Write {{"a": {{0}}}}.'
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "%E8.onnx"


def test_a_dependency_file_keeps_names_as_names(tmp_path):
    source = tmp_path / "a #1: $(shell touch ran) b"
    (tmp_path / "Makefile").write_bytes(depfile([Path("out")], [source]) + b"out:\n\ttouch out")
    source.touch()
    subprocess.run(["make"], cwd=tmp_path, check=True)
    assert subprocess.run(["make", "--question"], cwd=tmp_path).returncode == 0
    os.utime(tmp_path / "out", (0, 0))
    assert subprocess.run(["make", "--question"], cwd=tmp_path).returncode == 1
    assert not (tmp_path / "ran").exists()
    with pytest.raises(KilnError, match="';'"):
        depfile([Path("out")], [Path("a;touch ran")])


def test_jobs_logs_and_report_find_a_labelled_build(service, model, tmp_path, capsys, monkeypatch):
    def printed(*words):
        assert main(list(words)) == 0
        return capsys.readouterr().out

    monkeypatch.setenv("TENSORKILN_SERVER", service.url)
    assert not printed("compile", model, "--target", "native", "--label", "a=b", "--dump-ir", "-q")
    assert "R.matmul" in (tmp_path / "ir-1-import.txt").read_text()
    assert "T.prim_func" in (tmp_path / "ir-5-schedule.txt").read_text()
    (job,) = json.loads(printed("jobs", "--label", "a=b", "--json"))
    assert job["id"] in printed("jobs", "--name", "layer")
    assert "legalize" in printed("logs", "--follow", job["id"])
    assert "Verification: passed" in printed("report", job["id"], "-o", "r.html")
    assert "The IR after each stage" in (tmp_path / "r.html").read_text()
    assert "succeeded" in printed("cancel", job["id"])


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A service in which a job waits until the test plays its worker."""
    with Api(tmp_path_factory.mktemp("idle")) as api:
        yield api


@contextmanager
def waiting_command(idle, model, label, **streams):
    flags = ["--target", "h100", "--server", idle.url, "--label", label]
    command = [sys.executable, "-m", "tensorkiln", "compile", model, *flags]
    environment = os.environ | {"CI": "", "TERM": "xterm"}
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, env=environment, **streams) as process:
        try:
            yield process, until(lambda: idle.client.jobs(label=label))[0]
        finally:
            process.kill()


@pytest.mark.parametrize(("reply", "status"), [(b"n\n", "queued"), (b"\n", "cancelled")])
def test_a_terminal_gets_bars_and_is_asked_on_ctrl_c(idle, model, reply, status):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        screen.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
        return text.encode() in screen

    with waiting_command(idle, model, status, stdin=theirs, stderr=theirs) as (process, job):
        until(lambda: shows("\u2501") and shows("queued"))
        process.send_signal(signal.SIGINT)
        until(lambda: shows("Cancel the job?"))
        os.write(ours, reply)
        assert process.wait(60) == 130
    os.close(ours), os.close(theirs)
    assert idle.client.job(job).status == status
    idle.client.cancel(job)


def test_a_timeout_exits_with_4_and_leaves_the_job(idle, model, capsys):
    flags = ["--target", "a100", "--server", idle.url, "--timeout", "0.1", "--json"]
    assert main(["compile", model, *flags]) == 4
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "wait_timeout"
    assert idle.client.jobs()[0].status == "queued"


def test_the_command_outlasts_a_restart_of_the_service(idle, model, tmp_path):
    with waiting_command(idle, model, "restart", stderr=subprocess.PIPE) as (process, job):
        until(lambda: b"0% queued" in process.stderr.readline())
        idle.kill()
        idle.start()
        worker = Driver(idle.client.http, None)
        worker.join()
        worker.succeed(worker.claim({"id": job.id}), b"library")
        rest = process.communicate(timeout=60)[1]
    assert process.returncode == 0 and b"queued" not in rest and b"\x1b" not in rest
    assert (tmp_path / "model.so").read_bytes() == b"library"


def test_the_command_starts_without_the_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "compile", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pydantic" in names
    assert not names & {"tvm", "numpy", "torch", "onnx", "fastapi", "celery", "sqlalchemy", "rich"}
