"""A machine that has neither user namespaces nor Landlock."""

import subprocess
import sys

import pytest

from tests.servers import Api, Server, variables
from tests.tiny_models import linear

# Runs `tensorkiln` with the system calls of both layers failing, as an old kernel has them.
TENSORKILN = (
    *(sys.executable, "-c"),
    """
import errno, os, sys
from tensorkiln_worker.sandbox import linux, seccomp
linux.call("prctl", linux._SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
calls = [seccomp._REFUSED["unshare"], (444, 444)]
seccomp.install([seccomp.answer(numbers, errno.ENOSYS) for numbers in calls])
os.execv(sys.executable, [sys.executable, "-m", "tensorkiln", *sys.argv[1:]])
""",
)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with Api(folder) as server:
        server.folder = folder
        yield server


@pytest.fixture(autouse=True)
def no_choice_of_level(monkeypatch):
    monkeypatch.delenv("TENSORKILN_SANDBOX", raising=False)


def test_a_worker_refuses_to_start_and_so_does_its_service(tmp_path):
    command = [*TENSORKILN, "serve", "--port", "0", "--data-dir", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert refused.returncode == 2
    for said in ("sandbox_unavailable", "TENSORKILN_SANDBOX=none", "worker_refused"):
        assert said in refused.stderr


def test_a_worker_goes_unconfined_when_told_to(api):
    with Server([*TENSORKILN, "worker", "--server", api.url], variables({"sandbox": "none"})):
        api.await_workers(1)
        assert api.client.workers()[0].sandbox == "none"


def test_ones_own_file_compiles_and_nobody_elses_does(api, tmp_path):
    api.client.submit(linear(seed=1).model, {"target": "native"})
    (tmp_path / "mine.onnx").write_bytes(linear(seed=2).model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_DATA_DIR", str(api.folder))
        command = [*TENSORKILN, "compile", "mine.onnx", "--target", "native", "-o", "mine.so"]
        subprocess.run(command, cwd=tmp_path, check=True)
    mine, theirs = api.client.jobs()
    assert (mine.verification, theirs.status, theirs.attempts) == ("passed", "queued", 0)
