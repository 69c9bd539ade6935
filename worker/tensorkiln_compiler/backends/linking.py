"""Runs a linker, for a library or for a device's code."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.contract.problem import KilnError


def run_linker(command: Sequence[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise KilnError(
            "link_failed",
            f"The linker ended with status {done.returncode}: {done.stderr.strip()[:1500]}",
            "Check the worker's free disk space, and run `tensorkiln doctor` there.",
            status=500,
        )
