"""The two servers of examples/servers, on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tensorkiln
from tests.servers import free_port, until
from tests.workspace import REPOSITORY

GUNICORN = "-m gunicorn --preload --workers 2 --bind 127.0.0.1:{port} preforking:application"


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.parametrize("command", ["threaded.py {library} {port} 4", GUNICORN])
def test_a_server_answers_many_clients_rightly(layers, tmp_path, command):
    port, model = free_port(), tensorkiln.load(layers)
    words = [word.format(library=layers, port=port) for word in command.split()]
    settings = {"MODEL": str(layers), "MODEL_THREADS": "2", "HOME": str(tmp_path)}
    server = subprocess.Popen(
        [sys.executable, *words], cwd=REPOSITORY / "examples/servers", env=os.environ | settings
    )
    try:
        until(lambda: is_listening(port) or server.poll() is not None)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:

            def ask(rows):
                x = np.random.default_rng(rows).standard_normal((rows, 256), "float32")
                answer = http.post("/", json={"x": x.tolist()}).json()
                return np.array_equal(np.float32(answer["y"]), model(x))

            with ThreadPoolExecutor(4) as clients:
                assert all(clients.map(ask, range(1, 120, 3)))
            refused = http.post("/", json={"x": [1, 2]})
            assert refused.status_code == 400 and "[rows, 256]" in refused.json()["error"]
    finally:
        server.terminate()
        server.wait()
