import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tensorkiln.contract.problem import KilnError
from tensorkiln_worker.outputs import open_outputs
from tensorkiln_worker.sandbox import LEVELS, landlock

ALLOWED = {"read given", "write output", "run python"}


def deeds_that_work(level, abi=0):
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for name in ("root", "given", "output"):
            (folder / name).mkdir()
        for name in ("given/model", "secret"):
            (folder / name).write_text("text")
        tcp = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        cleanup.enter_context(socket.create_server(str(folder / "s"), family=socket.AF_UNIX))
        cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(f"{folder}/d")
        Path("/dev/shm", folder.name).touch()
        cleanup.callback(Path("/dev/shm", folder.name).unlink)
        libc = ctypes.CDLL(None)
        segment = libc.shmget(0, 4096, 0o600)
        cleanup.callback(libc.shmctl, segment, 0, None)  # 0 removes it.
        numbers = [*(listener.getsockname()[1] for listener in (tcp, udp)), segment, abi]
        script = Path(__file__).with_name("confined.py")
        command = [sys.executable, script, level, folder, *map(str, numbers)]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.stderr.startswith("unavailable") and not os.environ.get("CI"):
        pytest.skip(f"this kernel has no {level}: {result.stderr}")
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout))


@pytest.mark.parametrize("level", LEVELS[:-1])
def test_each_level_allows_the_job_and_nothing_else(level):
    worked = deeds_that_work(level)
    can_signal = level == "landlock" and landlock.version() < 6
    assert worked == ALLOWED | ({"signal the tester"} if can_signal else set())


def test_the_first_landlock_leaves_only_signals_open():
    assert deeds_that_work("landlock", abi=1) == ALLOWED | {"signal the tester"}


def test_every_deed_works_without_confinement():
    assert len(deeds_that_work("none")) == 20


@pytest.mark.parametrize(
    "leave",
    [
        lambda folder: None,
        lambda folder: (folder / "model.so").symlink_to(__file__),
        lambda folder: os.mkfifo(folder / "model.so"),
        lambda folder: (folder / "model.so").mkdir(),
        lambda folder: [(folder / "model.so").touch(), (folder / "files/a").symlink_to(__file__)],
        lambda folder: [(folder / "model.so").touch(), (folder / "files/a\r\nb").touch()],
        lambda folder: [(folder / "model.so").touch(), (folder / "files/report.json").touch()],
    ],
)
def test_only_plain_files_with_plain_names_are_taken_from_a_child(tmp_path, leave):
    (tmp_path / "files").mkdir()
    leave(tmp_path)
    with ExitStack() as cleanup, pytest.raises(KilnError) as refusal:
        open_outputs(tmp_path, cleanup, library=True)
    assert refusal.value.problem.code == "bad_output"


def test_a_linked_folder_of_files_is_not_followed(tmp_path):
    (tmp_path / "files").symlink_to(Path(__file__).parent)
    with ExitStack() as cleanup:
        assert open_outputs(tmp_path, cleanup, library=False) == {}
