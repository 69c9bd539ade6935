import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from tensorkiln_service.app import create_app
from tensorkiln_service.settings import Settings
from tensorkiln_service.state import Service
from tests.service.driver import Driver


@pytest.fixture
def start(tmp_path):
    """Starts the real application in this process. Each call is one more API process."""
    with ExitStack() as cleanup:

        def start(embedded=False, **settings):
            settings = Settings(**{"data_dir": tmp_path, "workers": 0} | settings)
            service = Service(settings, embedded=embedded)
            http = TestClient(create_app(service), "http://127.0.0.1")
            http.app_state["peer"] = SimpleNamespace(user=os.geteuid())  # It has no socket.
            return Driver(cleanup.enter_context(http), service)

        yield start


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, monkeypatch):
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
        monkeypatch.setitem(os.environ, "TENSORKILN_DATABASE_URL", url)


@pytest.fixture
def api(start):
    return start()
