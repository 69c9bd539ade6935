"""What the other users of the service's machine can reach."""

import os
import socket
import stat
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import httpx
import pytest

from tensorkiln import embedded_service
from tensorkiln_service.peers import Peer
from tests.servers import Api
from tests.service.driver import Driver, problem

OTHER = 54321


@contextmanager
def acting_as(user):
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("only root can make a socket as another user")
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def status(url, host, user=None, path="/v1/jobs", headers=None):
    """Of a request over a socket that belongs to `user`."""
    with ExitStack() as cleanup:
        if user:
            cleanup.enter_context(acting_as(user))
        own = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    with own:
        own.connect((host, httpx.URL(url).port))
        connection = HTTPConnection(host, httpx.URL(url).port)
        connection.sock = own
        connection.request("GET", path, headers=headers or {})
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("listens", "hosts"), [("127.0.0.1", ["127.0.0.1", "::ffff:127.0.0.1"]), ("::1", ["::1"])]
)
def test_with_no_token_only_the_services_own_user_is_admitted(tmp_path, listens, hosts):
    with Api(tmp_path, host=listens) as api:
        for host in hosts:
            assert status(api.url, host) == 200
            assert status(api.url, host, OTHER, "/healthz") == 200
            for path in ("/v1/jobs", "/v1/tuning", "/v1/session", "/metrics"):
                assert status(api.url, host, OTHER, path) == 403
        # The server takes a client's address from this header, so name one of the owner's.
        with socket.create_connection((listens, httpx.URL(api.url).port)) as owners:
            claim = {"X-Forwarded-For": f"127.0.0.1:{owners.getsockname()[1]}"}
            assert status(api.url, listens, OTHER, headers=claim) == 403
        for name in ("Forwarded", "Via", "X-Real-IP", "X-Forwarded-Proto"):
            answer = Driver(api.client.http, None).call("GET", "/v1/jobs", {name: "proxy"})
            assert problem(answer, 403) == "other_user"


def test_an_embedded_service_is_as_closed(tmp_path):
    with embedded_service(data_dir=tmp_path, workers=0) as client:
        assert [status(client.url, "127.0.0.1", user) for user in (None, OTHER)] == [200, 403]
        token = {"Authorization": client.http.headers["authorization"]}
        assert status(client.url, "127.0.0.1", OTHER, headers=token) == 200


def test_a_socket_that_was_closed_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        ends = client.getsockname(), listener.getsockname()
        with listener.accept()[0]:
            client.shutdown(socket.SHUT_WR)
            assert Peer(*ends).user == os.geteuid()
            client.close()
            assert Peer(*ends).user is None


def open_to_others(folder):
    paths = [path for path in folder.iterdir() if path.stat().st_mode & 0o077]
    return sorted(path.name for path in paths)


def test_stored_files_are_private_in_a_folder_that_is_not(start, tmp_path, request):
    umask = os.umask(0)
    request.addfinalizer(lambda: os.umask(umask))
    data, blobs = tmp_path / "data", tmp_path / "blobs"
    data.mkdir()
    blobs.mkdir()
    api = start(data_dir=data)
    api.join()
    api.build()
    assert (data / "tensorkiln.db-wal").exists() and not open_to_others(data)
    for path in data.iterdir():
        path.chmod(0o777)
    start(data_dir=data)
    assert not open_to_others(data)
    assert stat.S_IMODE(data.stat().st_mode) == 0o777, "the folder itself is the user's"

    queue = tmp_path / "queue"
    start(blob_url=f"file://{blobs}", broker_url=f"filesystem://{queue}").submit()
    assert any(blobs.iterdir()) and not open_to_others(blobs)
    assert queue.name not in open_to_others(tmp_path)
