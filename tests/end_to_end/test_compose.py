"""No Docker engine is needed: the images' steps and the file's settings run as plain processes."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
import redis

from tensorkiln import Client
from tests.servers import Redis, Server, free_port, program, until
from tests.tiny_models import linear

ROOT = Path(__file__).parents[2]
SECRETS = (
    "TENSORKILN_ADMIN_TOKEN",
    "TENSORKILN_WORKER_TOKEN",
    "POSTGRES_PASSWORD",
    "REDIS_PASSWORD",
)


def configure(variables):
    command = [program("docker-compose", "conda-forge's docker-compose"), "--env-file", os.devnull]
    command += ["--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def instructions(target):
    """A stage's (word, rest) lines, after those of the stages that it is built on."""
    stages = {}
    for stage in re.split(r"^FROM ", (ROOT / "docker/Dockerfile").read_text(), flags=re.M)[1:]:
        base, _, name = stage.split()[:3]
        stages[name] = stages.get(base, []) + re.findall(r"^([A-Z]+) (.*)", stage, re.M)
    return stages[target]


def install(folder):
    """Runs the install steps. Dependencies come from this environment, to save minutes."""
    source, prefix = folder / "source", folder / "prefix"
    source.mkdir()
    path = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    offline = {"PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1"}
    for word, rest in instructions("installed-with-torch"):
        words = shlex.split(rest.replace("/opt/tensorkiln", str(prefix)))
        if word == "COPY":
            for name in words[:-1]:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                    ROOT / name, source / name
                )
        elif words[:3] == ["python", "-m", "venv"]:
            subprocess.run([sys.executable, *words[1:], "--without-pip"], check=True)
            (site,) = prefix.glob("lib/*/site-packages")
            (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        elif word == "RUN":
            command = [prefix / "bin/python", "-m", *words, "--ignore-installed"]
            subprocess.run(command, cwd=source, env=os.environ | offline, check=True)
    return path


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    result = configure({name: "x" for name in SECRETS if name != missing})
    assert result.returncode and missing in result.stderr


def test_the_stack_comes_up_healthy_and_compiles(tmp_path, postgres):
    given = {name: secrets.token_hex(16) for name in SECRETS}
    result = configure(given)
    assert result.returncode == 0, result.stderr
    ports = {"api:8000": free_port(), "redis:6379": free_port(), "postgres:5432": postgres.port}
    text = result.stdout
    for address, port in ports.items():
        text = text.replace(f"//{address}", f"//127.0.0.1:{port}")
        text = text.replace(f"@{address}", f"@127.0.0.1:{port}")
    services, path = json.loads(text)["services"], install(tmp_path)
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute(
            f"CREATE DATABASE {services['postgres']['environment']['POSTGRES_USER']}"
        )

    def run(name):
        lines = instructions(services[name]["build"]["target"])
        last = dict(lines)
        assert last["USER"] == "10001"
        image = [pair for word, rest in lines if word == "ENV" for pair in rest.split()]
        environment = dict(p.replace("=/data", f"={tmp_path}/{name}").split("=") for p in image)
        environment |= services[name]["environment"] | path
        environment |= {"TENSORKILN_HOST": "127.0.0.1", "TENSORKILN_PORT": str(ports["api:8000"])}
        environment["TENSORKILN_SCRATCH_DIR"] = str(tmp_path / "scratch")
        server = Server(json.loads(last["CMD"]), environment)
        check = json.loads(last["HEALTHCHECK"].partition("CMD ")[2])
        variables = os.environ | environment
        server.answers = lambda: (
            not subprocess.run(check, env=variables, capture_output=True).returncode
        )
        return cleanup.enter_context(server)

    with ExitStack() as cleanup:
        Redis.program()
        place = ["--bind", "127.0.0.1", "--port", ports["redis:6379"], "--dir", tmp_path]
        cleanup.enter_context(Server([*services["redis"]["command"], *place]))
        run("api")
        run("cuda-worker")
        client = Client(f"http://127.0.0.1:{ports['api:8000']}", given["TENSORKILN_ADMIN_TOKEN"])
        job = client.wait(client.submit(linear().model, {"target": "native"}), 120)
        assert job.verification == "passed"
        assert client.http.get("/").is_success
        broker = redis.Redis.from_url(services["api"]["environment"]["TENSORKILN_BROKER_URL"])
        assert until(lambda: broker.info()["aof_enabled"])
