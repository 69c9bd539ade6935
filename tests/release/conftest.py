"""What a user of release 0.1.0 has stored. scripts/write_release_fixtures.py made it."""

import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("0.1.0") / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
