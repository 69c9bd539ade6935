"""What a lane asks of the fork server, and what the child answers."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from tensorkiln.contract.protocol import KernelKey, Step
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln_worker.sandbox import Confinement

MAX_ORDER_BYTES = 1 << 16
Preload = Literal["all", "onnx", "nothing"]


def fork_server_command(orders: int, parent: int, preload: Preload) -> list[str]:
    module = "tensorkiln_worker.fork_server"
    return [sys.executable, "-Pu", "-m", module, str(orders), str(parent), preload]


class Order(BaseModel):
    """Paths only. Whatever the fork server read, every later child would have in its memory."""

    task: Literal["compile", "check", "check_with_gpu"]
    subject: Path
    output: Path
    temporary: Path
    home: Path
    confinement: Confinement
    is_archive: bool = Field(False, description="The model is a zip file, so likely a .pt2")


def answer_file(given: Path, number: int) -> Path:
    """Where the worker puts the records for a child's nth `look_up`."""
    return given / f"records-{number}.json"


class Note(BaseModel):
    """One line from the child, which is not to be trusted."""

    step: Step | None = None
    record: TuningRecord | None = None
    look_up: list[KernelKey] | None = Field(None, description="It waits for their stored records")
    snapshot: Report | None = None
    report: Report | None = None
