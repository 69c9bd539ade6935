"""This machine's NVIDIA GPUs."""

from __future__ import annotations

import json
import logging
import subprocess
import sys

from tensorkiln.contract.hardware import Gpu
from tensorkiln.targets.probe import driver

_log = logging.getLogger(__name__)


def probe_gpus() -> list[Gpu]:
    """Asks in a child: once a process has started CUDA, those that it forks cannot use it."""
    command = [sys.executable, "-I", "-S", driver.__file__]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
    except (subprocess.SubprocessError, OSError) as error:
        _log.warning("NVIDIA's driver did not answer, so no GPU is used: %s", error)
        return []
    return [Gpu(**gpu) for gpu in json.loads(answer.stdout)]
