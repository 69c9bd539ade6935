"""What this machine can run. This loads no TVM."""

from __future__ import annotations

from tensorkiln.contract.hardware import Hardware
from tensorkiln.targets.probe.cpu import probe_cpu
from tensorkiln.targets.probe.gpu import probe_devices, probe_gpus
from tensorkiln.targets.toolchain import installed_tools


def probe() -> Hardware:
    """Never starts CUDA in the calling process, which may therefore still fork."""
    tools = sorted(installed_tools())
    return Hardware(cpu=probe_cpu(), gpus=probe_gpus(), devices=probe_devices(), tools=tools)
