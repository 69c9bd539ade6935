"""What the compiler is given, and how it tells of its progress. Importing this loads no TVM."""

from __future__ import annotations

import fcntl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, Field

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.limits import Limits
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import EIGHT_BIT_PRECISIONS, Spec

LIBRARY_NAME = "model.so"
# The files in this folder of `Request.folder` reach the user beside the library.
FILES_FOLDER = "files"
_DEVICE_PATIENCE_SECONDS = 20


class Request(BaseModel):
    model: Path
    model_name: str = Field(description="The file's name as uploaded, for messages")
    spec: Spec
    target: Target
    hardware: Hardware
    folder: Path = Field(description="Empty; receives the library, and holds scratch files")
    inputs: Path | None = None
    calibration: Path | None = None
    records: list[TuningRecord] = Field(default_factory=list)
    cache: Path | None = Field(None, description="Keeps compiled device code across builds")
    limits: Limits = Field(default_factory=Limits)
    part: tuple[int, int] = Field(
        (0, 1), description="(i, n): tune only every nth kernel from the ith; others do the rest"
    )
    inspect: bool = Field(False, description="Only read the model, and build no library")
    device_lock: Path | None = Field(None, description="Shared by the jobs on one device")
    cpu_lock: Path | None = Field(None, description="Shared by the jobs on one machine")

    @property
    def measures_accuracy(self) -> bool:
        is_eight = self.spec.precision in EIGHT_BIT_PRECISIONS
        return bool(is_eight or self.spec.accuracy or self.calibration)

    @property
    def chooses_layers(self) -> bool:
        """Whether some may get another precision than the others."""
        return self.measures_accuracy or bool(self.spec.keep_precision)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Keeps other jobs from timing anything on the device meanwhile. Not reentrant."""
        if self.device_lock is None:
            yield
            return
        with self.device_lock.open("rb") as lock:
            # A job that hangs with the lock must not take this one with it.
            waiting = threading.Thread(target=fcntl.flock, args=(lock, fcntl.LOCK_EX), daemon=True)
            waiting.start()
            waiting.join(_DEVICE_PATIENCE_SECONDS)
            try:
                yield
            finally:
                # Closing is not enough: a process forked meanwhile shares the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)


class Listener:
    """Hears of a build as it goes, and keeps its records. This one ignores it all."""

    def progress(self, stage: str, fraction: float, message: str = "") -> None:
        """`fraction` is of the whole build."""

    def stored_records(self, kernels: Sequence[str]) -> list[TuningRecord]:
        """Those that the service has for these keys. They add to the request's."""
        return []

    def record(self, record: TuningRecord) -> None:
        """A checked tuning result, to be stored at once."""

    def snapshot(self, report: Report) -> None:
        """The report so far, after each stage: what is left to show if the process dies."""
