"""A service of one's own, in child processes, for as long as a `with` block lasts."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from tensorkiln.contract.problem import KilnError
from tensorkiln.sdk.client import Client

# The data folder may be a running service's too, and what to remove from it is for that one to say.
_KEEP_ALL = {"retention_days": "", "max_storage_bytes": "", "blob_grace_seconds": 7 * 86400}


@contextmanager
def embedded_service(**settings: object) -> Iterator[Client]:
    """Takes the service's settings by name, such as `data_dir`. It ends when its caller does."""
    if find_spec("tensorkiln_service") is None:
        detail = (
            "Only TensorKiln's client is installed here, so it cannot run a service of its own."
        )
        raise KilnError("server_needed", detail, "Give --server URL, or set TENSORKILN_SERVER.")
    own = {"host": "127.0.0.1", "port": 0, "workers": 1} | _KEEP_ALL
    quiet = {"TENSORKILN_LOG_LEVEL": "warning", "TENSORKILN_LOG_FORMAT": "text"}
    given = {f"TENSORKILN_{name.upper()}": str(value) for name, value in (own | settings).items()}
    # Settings are read in either case.
    inherited = {name: value for name, value in os.environ.items() if name.upper() not in given}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tensorkiln_service", "--embedded"],
        env=quiet | inherited | given,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        try:
            greeting = process.stdout.readline().split()
            if not greeting:
                detail = "The embedded service did not start."
                raise KilnError("unavailable", detail, "Its own message is above.", status=503)
            with Client(*greeting) as client:
                yield client
        finally:
            process.stdin.close()
            process.wait()
