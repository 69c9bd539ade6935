"""This machine's GPUs."""

from __future__ import annotations

import json
import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.contract.hardware import Device, Gpu
from tensorkiln.targets.probe import driver, other_drivers

_log = logging.getLogger(__name__)
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def probe_gpus() -> list[Gpu]:
    """NVIDIA's, through CUDA."""
    return [Gpu(**gpu) for gpu in _ask("NVIDIA's", driver.__file__)]


def probe_devices() -> list[Device]:
    """Those of OpenCL, Vulkan and ROCm."""
    with ThreadPoolExecutor() as threads:
        kinds = ("opencl", "vulkan")
        answers = threads.map(lambda kind: _ask(f"The {kind}", other_drivers.__file__, kind), kinds)
        return [Device(**each) for answer in answers for each in answer] + _amd_cards()


def _ask(whose: str, *script: str) -> Any:
    """In a child: once a process has started a driver, those that it forks cannot use it."""
    command = [sys.executable, "-I", "-S", *script]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return json.loads(answer.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, OSError, ValueError, IndexError) as error:
        _log.warning("%s driver did not answer, so its devices are not used: %s", whose, error)
        return []


def _amd_cards() -> list[Device]:
    """The kernel's driver lists each, with its architecture as major, minor and step."""
    cards = []
    for node in sorted(_AMD_NODES.glob("[0-9]*"), key=lambda path: int(path.name)):
        with suppress(OSError):  # In a container, the nodes of other cards cannot be read.
            found = re.search(r"gfx_target_version (\d+)", (node / "properties").read_text())
            if found and (version := int(found[1])):
                arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                cards.append(Device(kind="rocm", name=f"AMD {arch}", arch=arch))
    return cards
