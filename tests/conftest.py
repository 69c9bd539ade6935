import os

import pytest

from tensorkiln.sdk.embedded import embedded_service
from tensorkiln.targets.probe import probe


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not probe().gpus:
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keeps the tests away from the developer's own service, data and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("TENSORKILN_") and name != "TENSORKILN_SANDBOX":
                patch.delenv(name)
        patch.setenv("TENSORKILN_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # It holds the lock by which tuning waits for other builds, those of parallel tests too.
        patch.setenv("TENSORKILN_SCRATCH_DIR", str(tmp_path_factory.mktemp("scratch")))
        yield


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A `tensorkiln.Client` of a real service with one worker, shared by the whole session."""
    with embedded_service(data_dir=tmp_path_factory.mktemp("service")) as client:
        yield client


@pytest.fixture(scope="session")
def postgres():
    from tests.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def redis_server():
    from tests.servers import Redis

    with Redis() as server:
        yield server
