"""Triton Inference Server from NVIDIA's `nvidia-pytriton` wheel, on loopback."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.servers import free_port


def install(folder):
    """Writes a command `tritonserver` there, whose Python backend uses this environment."""
    (package,) = importlib.util.find_spec("pytriton").submodule_search_locations
    home, python = Path(package, "tritonserver"), Path(folder, "python")
    stub = home / "python_backend_stubs" / sysconfig.get_python_version()
    python.mkdir()
    for file in (*(home / "backends/python").iterdir(), *stub.iterdir()):
        (python / file.name).symlink_to(file)
    words = [
        f"LD_LIBRARY_PATH={sysconfig.get_config_var('LIBDIR')}",
        # It ignores PYTHONPATH, and takes the packages of the first `python3` here.
        f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        *(str(home / "bin/tritonserver"), f"--backend-directory={folder}"),
    ]
    command = Path(folder, "tritonserver")
    command.write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"\n')
    command.chmod(0o755)
    return command


@contextmanager
def serve(repository):
    """Gives the address."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        command = [install(folder), f"--model-repository={repository}", "--log-info=false"]
        command += ["--http-address=127.0.0.1", f"--http-port={port}"]
        command += ["--allow-grpc=false", "--allow-metrics=false"]
        with subprocess.Popen(command) as server:
            try:
                _await_ready(server, f"127.0.0.1:{port}")
                yield f"127.0.0.1:{port}"
            finally:
                server.terminate()


def _await_ready(server, address):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://{address}/v2/health/ready", trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise RuntimeError("Triton did not start.")


def infer(client, model, feed):
    """With a client of `tritonclient.http`. Gives the outputs by name."""
    from tritonclient.http import InferInput
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in feed.items()
    ]
    result = client.infer(model, inputs)
    return {
        each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]
    }
