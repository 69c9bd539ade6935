"""Messages go to the broker that the operator named, and to no other."""

import subprocess

import pytest
import redis
from kombu.exceptions import OperationalError

from tensorkiln.cli import main
from tensorkiln.hosting.broker import celery_app
from tests.servers import Redis, free_port, until
from tests.service.driver import record


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A Redis server, whose certificate for `localhost` is signed by a private CA."""
    folder, port = tmp_path_factory.mktemp("a b&c"), free_port()
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    usage = ["-addext", "keyUsage=keyCertSign"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=DNS:localhost"]
    for name, more in (("ca", usage), ("redis", signed)):
        files = ["-nodes", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *more], cwd=folder, check=True, capture_output=True)
    files = ["--tls-cert-file", folder / "redis.pem", "--tls-key-file", folder / "redis.key"]
    with Redis("--tls-port", port, "--tls-auth-clients", "no", *files) as server:
        server.port, server.ca = port, folder / "ca.pem"
        yield server


def test_with_its_ca_a_private_server_carries_messages_and_records(start, tls):
    url = f"rediss://localhost:{tls.port}/0"
    api = start(broker_url=url, tuning_url=url, redis_ca_file=tls.ca)
    queue = api.join()["queues"]["build"]
    api.submit()
    api.put_records(record())
    with redis.Redis.from_url(tls.url) as plain:
        until(lambda: plain.llen(f"tensorkiln:broker:{queue}"))
        assert plain.keys("tensorkiln:records:*")


@pytest.mark.parametrize("query", ["", "?ssl_cert_reqs=none&ssl_check_hostname=false"])
@pytest.mark.parametrize(("host", "has_ca"), [("localhost", False), ("127.0.0.1", True)])
def test_an_unknown_ca_or_another_name_is_refused(
    start, tls, monkeypatch, capsys, host, has_ca, query
):
    url = f"rediss://{host}:{tls.port}/1{query}"
    if has_ca:
        monkeypatch.setenv("TENSORKILN_REDIS_CA_FILE", str(tls.ca))
    checks = start(broker_url=url, tuning_url=url).call("GET", "/readyz").json()["checks"]
    assert (checks["broker"], checks["tuning"]) == ("down", "down")
    with pytest.raises(OperationalError, match="certificate verify failed"):
        celery_app(url).connection_for_read().ensure_connection(max_retries=0)
    monkeypatch.setenv("TENSORKILN_BROKER_URL", url)
    assert main(["serve", "--port", "0", "--workers", "0"]) == 2
    assert "redis_untrusted" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL"])
def test_another_applications_celery_variables_are_ignored(start, redis_server, monkeypatch, name):
    theirs = redis_server.url.replace("/0", "/5")
    for variable in (name, "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{variable}", theirs)
    for variable in ("CONFIG_MODULE", "LOADER"):
        monkeypatch.setenv(f"CELERY_{variable}", "their_application.settings")
    with celery_app(redis_server.url).connection_for_read() as connection:
        assert connection.virtual_host == "0"
    monkeypatch.setenv(f"CELERY_{name}", theirs)
    api = start(broker_url=redis_server.url)
    api.join()
    api.submit()
    with redis.Redis.from_url(redis_server.url) as server:
        until(lambda: server.keys("*build*"))
        assert list(server.info("keyspace")) == ["db0"]
