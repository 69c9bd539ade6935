"""One seeded round of each fault. `make chaos` runs the long version."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import Postgres, Redis


@pytest.mark.parametrize("set_up", [["--no-tuning"], ["--embedded"]], ids=["fleet", "embedded"])
def test_no_job_is_lost(set_up):
    if "--embedded" not in set_up:
        Redis.program(), Postgres.program()
    mount = subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True)
    if mount.returncode and not os.environ.get("CI"):
        pytest.skip("needs a mount namespace, for a small file system to fill")
    command = [sys.executable, "-m", "tests.chaos", "--jobs", "14", "--workers", "2", *set_up]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
