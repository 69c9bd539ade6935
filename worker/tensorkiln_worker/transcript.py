"""Makes sense of a child's output. A hostile model may write it, so all is checked and capped."""

from __future__ import annotations

import codecs
import time

from pydantic import ValidationError

from tensorkiln.contract.protocol import Lease, Step, is_storable
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln_worker.heartbeat import Pulse
from tensorkiln_worker.orders import Note

_MAX_NOTE_BYTES = 32 << 20
_MAX_LOG_CHARACTERS = 2 << 20
_TAIL_CHARACTERS = 8 << 10
_MAX_RECORDS = 20_000
_MAX_LOOK_UPS = 8


class Transcript:
    def __init__(self, lease: Lease, toolchain: str, device: str, pulse: Pulse) -> None:
        self._scope = (lease.target.key, toolchain, device)
        self._pulse = pulse
        self._line = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._logged = 0
        self._began = self.stage_began = time.monotonic()
        self.tail = ""
        self.records: list[TuningRecord] = []
        # Each list of kernels whose stored records the child has asked for.
        self.look_ups: list[list[str]] = []
        self.snapshot: Report | None = None
        self.report: Report | None = None
        self.fault: str | None = None

    def on_log(self, data: bytes) -> None:
        self._write(self._decoder.decode(data))

    def on_notes(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            try:
                self._take(Note.model_validate_json(self._line + line))
            except ValidationError as error:
                self.fault = f"a message that is not valid ({error.errors()[0]['msg']})"
            self._line.clear()
        self._line += rest
        if len(self._line) > _MAX_NOTE_BYTES:
            self.fault = f"a message of over {_MAX_NOTE_BYTES:,} bytes"
            self._line.clear()

    def close(self) -> None:
        if self._logged > _MAX_LOG_CHARACTERS:
            self._pulse.write(f"\n[The log is cut here. It ended:]\n{self.tail}")

    def _take(self, note: Note) -> None:
        if note.step:
            self._step(note.step)
        if note.record:
            self._record(note.record)
        if note.look_up is not None and len(self.look_ups) == _MAX_LOOK_UPS:
            self.fault = "too many requests for tuning records"
        elif note.look_up is not None:
            self.look_ups.append(note.look_up)
        self.snapshot = note.snapshot or self.snapshot
        self.report = note.report or self.report

    def _step(self, step: Step) -> None:
        is_new = step.stage != self._pulse.stage
        if is_new:
            self.stage_began = time.monotonic()
        if is_new or step.message:
            line = f"[{time.monotonic() - self._began:7.2f} s] {step.stage} {step.message}"
            self._write(line.rstrip() + "\n")
        self._pulse.step(step)

    def _record(self, record: TuningRecord) -> None:
        if (record.target, record.toolchain, record.device) != self._scope:
            self.fault = "a tuning record for another target, toolchain or device"
        elif len(self.records) >= _MAX_RECORDS or not is_storable(record):
            self.fault = "a malformed tuning record, or too many"
        else:
            self.records.append(record)
            self._pulse.record(record)

    def _write(self, text: str) -> None:
        if self._logged < _MAX_LOG_CHARACTERS:
            self._pulse.write(text[: _MAX_LOG_CHARACTERS - self._logged])
        self._logged += len(text)
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
