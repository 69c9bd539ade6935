"""Real servers on loopback, started and ended by the tests that use them."""

import glob
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import obstore
import psutil
import psycopg
import pytest
import redis

from tensorkiln import Client, KilnError


def until(condition, seconds=180):
    """The first true answer of `condition`."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.03)
    return answer


def free_port():
    """Below the range of outgoing connections, so that it is still free after a restart."""
    while True:
        port = 10_000 + uuid.uuid4().int % 20_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name, package, *patterns):
    """In CI a missing program is a failure."""
    found = [path for pattern in patterns for path in sorted(glob.glob(pattern), reverse=True)]
    if path := (found[0] if found else shutil.which(name)):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}, from {package}")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """A process that can be killed and started again on the same data."""

    user = None
    stop_signal = signal.SIGINT

    def __init__(self, command, environment=None):
        self.command = [str(part) for part in command]
        self.environment = environment or {}
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException as error:
            self.__exit__(error)
            raise
        return self

    def __exit__(self, error=None, *_):
        self.stop()
        if error or "PYTEST_CURRENT_TEST" in os.environ:  # pytest shows it if the test fails.
            print(self.output()[-6000:])
        self.log.close()

    def output(self):
        return os.pread(self.log.fileno(), 1 << 26, 0).decode(errors="replace")

    def launch(self):
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            cwd="/",
            user=self.user,
            start_new_session=True,
        )

    def start(self):
        self.launch()
        until(self._is_up)

    def _is_up(self):
        assert self.process.poll() is None, self.output()
        with suppress(OSError, httpx.HTTPError, psycopg.Error, redis.RedisError, KilnError):
            return self.answers()

    def answers(self):
        return True

    def family(self, name=None):
        """The process and its descendants, or those of them that have this name."""
        found = []
        with suppress(psutil.NoSuchProcess):
            top = psutil.Process(self.process.pid)
            for process in [top, *top.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    found += [process] if name in (None, process.name()) else []
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            try:
                self.process.wait(30)
            finally:
                self.kill()


class Redis(Server):
    program = partial(program, "redis-server", "Debian's redis-server")

    def __init__(self, *more):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}/0"
        options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dbfilename", "none.rdb"]
        super().__init__([Redis.program(), *options, *more])

    def answers(self):
        with redis.Redis.from_url(self.url, retry=None) as client:
            return client.ping()


class Postgres(Server):
    program = partial(program, "initdb", "Debian's postgresql", "/usr/lib/postgresql/*/bin/initdb")

    def __init__(self):
        initdb = Postgres.program()
        self.port, self.folder = free_port(), tempfile.mkdtemp(prefix="postgres-", dir="/dev/shm")
        if os.geteuid() == 0:  # It will not run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        setup = [initdb, "-D", self.folder, "-U", "tensorkiln", "-A", "trust", "-N", "-E", "UTF8"]
        subprocess.run(setup, user=self.user, cwd="/", check=True, capture_output=True)
        options = ["-D", self.folder, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__([Path(initdb).with_name("postgres"), *options, "-c", "fsync=off"])

    def url(self):
        return f"postgresql://tensorkiln@127.0.0.1:{self.port}/postgres"

    def answers(self):
        with psycopg.connect(self.url()):
            return True

    def new_database(self):
        """The URL of an empty schema, which is far quicker to make than a database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def kill(self):
        family = self.family() if self.process.poll() is None else []
        super().kill()
        for process in family[1:]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not any(map(is_alive, family)))

    def __exit__(self, *error):
        super().__exit__(*error)
        shutil.rmtree(self.folder)


class S3(Server):
    """SeaweedFS, with one bucket."""

    stop_signal = signal.SIGKILL
    url = "s3://kiln/blobs"

    def __init__(self, folder):
        ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        options = [f"-{name}.port={port}" for name, port in ports.items()]
        options += [f"-{name}.port.grpc={free_port()}" for name in ports]
        options += ["-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false"]
        options += ["-s3.port.iceberg=0"]
        options += [f"-{name}.localSocket={folder}/{name}" for name in ("filer", "s3")]
        self.ports = [int(option.partition("=")[2]) for option in options if ".grpc=" in option]
        # SeaweedFS makes these keys its administrator's, and a bucket when that one first writes.
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex}
        self.variables = keys | {"AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3']}"}
        super().__init__([program("weed", "conda-forge's seaweedfs"), "server", *options], keys)

    def answers(self):
        once = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        with suppress(obstore.exceptions.BaseError):
            store = obstore.store.S3Store("kiln", config=self.variables, **once)
            return [store.put(name, b"1") for name in "ab"]  # Its second write takes 20 s.

    def stop(self):
        super().stop()
        for port in self.ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()


def variables(settings):
    return {f"TENSORKILN_{name.upper()}": str(value) for name, value in settings.items()}


class Api(Server):
    """`tensorkiln serve`, by default with no worker."""

    def __init__(self, data_dir, **settings):
        port = free_port()
        self.url = (
            f"http://[::1]:{port}" if settings.get("host") == "::1" else f"http://127.0.0.1:{port}"
        )
        self.client = Client(self.url, settings.get("admin_token"), patience=0)
        settings = {"data_dir": data_dir, "port": port, "workers": 0} | settings
        super().__init__([sys.executable, "-m", "tensorkiln", "serve"], variables(settings))

    def answers(self):
        return self.client.http.get("/healthz").is_success

    def await_workers(self, count):
        until(lambda: sum(worker.state == "ready" for worker in self.client.workers()) >= count)


class Worker(Server):
    def __init__(self, api, **settings):
        command = [sys.executable, "-m", "tensorkiln", "worker"]
        super().__init__(command, variables({"server": api.url} | settings))


class Nginx(Server):
    """The example's configuration, with only its addresses and its certificate changed."""

    def __init__(self, folder, api, changes=()):
        nginx, port = program("nginx", "Debian's nginx-light", "/usr/sbin/nginx"), free_port()
        self.url, self.certificate = f"https://127.0.0.1:{port}/kiln", folder / "kiln.example.crt"
        signing = [program("openssl", "openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048"]
        signing += ["-subj", "/CN=kiln", "-addext", "subjectAltName=IP:127.0.0.1"]
        signing += ["-out", self.certificate, "-keyout", self.certificate.with_suffix(".key")]
        subprocess.run(signing, check=True, capture_output=True)
        site = (Path(__file__).parents[1] / "examples/nginx/tensorkiln.conf").read_text()
        local = {
            "listen 443": f"listen 127.0.0.1:{port}",
            "/etc/ssl": folder,
            "http://127.0.0.1:8000": api.url,
        }
        for old, new in (local | dict(changes)).items():
            assert old in site
            site = site.replace(old, str(new))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        own = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        alone = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        (folder / "nginx.conf").write_text(f"{alone} http {{ access_log off; {own}\n{site} }}")
        super().__init__([nginx, "-e", "stderr", "-c", folder / "nginx.conf"])

    def answers(self):
        trust = ssl.create_default_context(cafile=self.certificate)
        return httpx.get(f"{self.url}/healthz", verify=trust, trust_env=False).is_success
