import json
import time

from tensorkiln.cli import main
from tensorkiln.targets import can_run, resolve
from tensorkiln.targets.probe import probe


def test_detect_prints_a_target_that_needs_no_fleet_and_no_repair(capsys):
    assert main(["targets", "--detect"]) == 0
    target = resolve(capsys.readouterr().out, [])
    assert can_run(target, probe()) and not target.repairs


def test_targets_lists_and_resolves(service, capsys):
    while not service.workers():
        time.sleep(0.1)
    assert main(["targets", "--server", str(service.http.base_url)]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "build, run, tune" in rows["native"] and "227 KB shared" in rows["b200"]
    assert main(["targets", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == service.http.get("/v1/targets").json()
    assert main(["targets", "cuda -arch=sm_89"]) == 0
    assert "target_limits_added" in capsys.readouterr().out


def test_doctor_builds_a_model_as_a_worker_would(capsys):
    assert main(["doctor"]) == 0
    assert "Test job: built and verified, with confinement" in capsys.readouterr().out


def test_doctor_fails_only_for_what_was_asked_and_says_what_to_install(capsys):
    assert main(["doctor", "h100", "gfx1201"]) == 2
    printed = capsys.readouterr()
    assert "These checks failed: gfx1201." in printed.err
    assert "ok      h100" in printed.out and "ROCM_PATH" in printed.out
    assert "vulkan device: " in printed.out
