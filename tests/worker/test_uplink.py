import hashlib
from types import SimpleNamespace

import pytest

from tensorkiln import KilnError
from tensorkiln_worker.settings import Settings
from tensorkiln_worker.uplink import UnwantedError, Uplink
from tests.listener import Listener

MODEL = bytes(range(256)) * 1000
DIGEST = f"sha256:{hashlib.sha256(MODEL).hexdigest()}"
LEASE = SimpleNamespace(job="job", attempt=1)


def fetch(path, sent, *, wanted=True):
    with Listener(lambda _: (200, {}, sent)) as server:
        Uplink(Settings(server=server.url)).fetch(LEASE, DIGEST, path, lambda: wanted)


def test_a_damaged_model_is_refused_and_a_new_try_replaces_it(tmp_path):
    with pytest.raises(KilnError, match="does not have the digest"):
        fetch(tmp_path / "model", MODEL + b"more")
    fetch(tmp_path / "model", MODEL)
    assert (tmp_path / "model").read_bytes() == MODEL


def test_a_fetch_stops_once_the_attempt_is_given_up(tmp_path):
    with pytest.raises(UnwantedError):
        fetch(tmp_path / "model", MODEL, wanted=False)
    assert (tmp_path / "model").read_bytes() == b""
