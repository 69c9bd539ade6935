"""What the compiler is given, and how it tells of its progress. Importing this loads no TVM."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, Field

from tensorkiln.hardware import Hardware, Target
from tensorkiln.records import TuningRecord
from tensorkiln.report import Report
from tensorkiln.spec import Spec

LIBRARY_NAME = "model.so"


class Request(BaseModel):
    model: Path
    model_name: str = Field(description="The file's name as uploaded, for messages")
    spec: Spec
    target: Target
    hardware: Hardware
    folder: Path = Field(description="Empty; receives the library, and holds scratch files")
    inputs: Path | None = None
    records: list[TuningRecord] = Field(default_factory=list)
    cache: Path | None = Field(None, description="Keeps compiled device code across builds")


class Listener:
    """Hears of a build as it goes. This one ignores it all."""

    def progress(self, stage: str, fraction: float, message: str = "") -> None:
        """`fraction` is of the whole build."""

    def record(self, record: TuningRecord) -> None:
        """A checked tuning result, to be stored at once."""

    def snapshot(self, report: Report) -> None:
        """The report so far, after each stage: what is left to show if the process dies."""
