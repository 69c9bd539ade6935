import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkiln.targets import toolchain
from tests.servers import program


@pytest.fixture(scope="session")
def logging_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    source = Path(__file__).with_name("logging_driver.c")
    includes = [f"-I{each}" for each in toolchain.cuda_headers(13)]
    options = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcudart.so.13,--version-script=versions"]
    command = [program("gcc", "gcc"), *options, *includes, source, "-o", "libcudart.so.13"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "libcuda.so.1").symlink_to("libcudart.so.13")
    return folder


@pytest.fixture
def with_driver(logging_driver, tmp_path):
    """Runs a script on a machine that seems to have an H200. Returns its output and calls."""

    def run(script, *arguments, **settings):
        log = tmp_path / "driver.log"
        log.write_text("")
        environment = os.environ | settings
        environment |= {"DRIVER_LOG": str(log), "LD_LIBRARY_PATH": str(logging_driver)}
        environment |= {"LD_PRELOAD": str(logging_driver / "libcudart.so.13")}
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, [json.loads(line) for line in log.read_text().splitlines()]

    return run
