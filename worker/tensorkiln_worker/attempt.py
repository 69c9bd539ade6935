"""One attempt at a job: fetch its files, watch the compiler, and hand in what came of it."""

from __future__ import annotations

import io
import logging
import os
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tensorkiln.contract.job import Lane, Worker
from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.contract.protocol import (
    LIBRARY,
    RECORDS,
    REPORT,
    Lease,
    Outcome,
    deadline_exceeded,
    records_state,
)
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Artifact, Report, StageTime
from tensorkiln.targets import device_name
from tensorkiln_compiler.request import Request
from tensorkiln_worker.child import Child
from tensorkiln_worker.heartbeat import Pulse
from tensorkiln_worker.orders import Order, answer_file
from tensorkiln_worker.outputs import bad_output, open_outputs
from tensorkiln_worker.sandbox import Level
from tensorkiln_worker.scratch import JobFolder, Scratch
from tensorkiln_worker.settings import Settings
from tensorkiln_worker.transcript import Transcript
from tensorkiln_worker.uplink import UnwantedError, Uplink, is_passing, persist

log = logging.getLogger(__name__)
_MEMORY_CHECK_SECONDS = 0.25
_PARTING_SECONDS = 3


@dataclass
class Slot:
    """A lane's place in its worker."""

    settings: Settings
    worker: Worker
    lane: Lane
    level: Level
    scratch: Scratch
    orders: socket.socket
    private: list[Path]
    # When the worker is stopping: the time by which a job in hand must be given back.
    release_at: float = float("inf")


class Attempt:
    def __init__(self, slot: Slot, uplink: Uplink, lease: Lease) -> None:
        self._slot, self._uplink, self._lease = slot, uplink, lease
        self._began = time.monotonic()
        self._pulse = Pulse(uplink, lease)
        # The stored records that the child was given, for each of its look-ups.
        self._answers: list[list[TuningRecord]] = []
        device = device_name(lease.target, slot.worker.hardware)
        self._transcript = Transcript(lease, slot.worker.tuning_toolchain, device, self._pulse)

    def run(self) -> None:
        fields = {"job": self._lease.job, "attempt": self._lease.attempt}
        log.info("Compiling %s for %s", self._lease.name, self._lease.target.name, extra=fields)
        try:
            outcome = self._produce()
        except UnwantedError:
            outcome = self._outcome("released")
        except KilnError as error:
            outcome = self._outcome("interrupted" if is_passing(error) else "failed", error.problem)
        except OSError as error:
            detail = f"The worker could not use its folders: {error.strerror}."
            fix = "Free space in TENSORKILN_SCRATCH_DIR and TENSORKILN_CACHE_DIR on that worker."
            outcome = self._outcome("interrupted", KilnError("worker_fault", detail, fix).problem)
        finally:
            self._transcript.close()
            self._pulse.close(_PARTING_SECONDS if self._must_release() else None)
        with suppress(KilnError):  # The job has gone to another worker, or will.
            persist(lambda: self._uplink.finish(self._lease, outcome), self._keep_trying)
        log.info("Attempt ended: %s", "void" if self._pulse.void else outcome.status, extra=fields)

    def _keep_trying(self) -> bool:
        return self._pulse.in_touch and not self._pulse.void and not self._must_release()

    def _must_release(self) -> bool:
        # Tuning that cannot end in time goes back at once, and goes on elsewhere from its records.
        tuning = self._lease.spec.tuning
        soonest_end = self._began + (tuning.seconds or 0) * (tuning.mode == "tune")
        return max(time.monotonic(), soonest_end) >= self._slot.release_at

    def _produce(self) -> Outcome:
        with ExitStack() as cleanup:
            path = self._slot.scratch.folder / self._slot.lane
            folder = cleanup.enter_context(closing(JobFolder(path)))
            self._fetch(folder)
            if not self._keep_trying():
                return self._outcome("released")
            home = cleanup.enter_context(self._slot.scratch.cache(self._lease.project))
            outcome = self._supervise(self._prepare(folder, home))
            if outcome.status in ("succeeded", "failed") or self._pulse.void:
                is_whole = outcome.status == "succeeded" and self._lease.part[1] == 1
                files = open_outputs(
                    folder.output, cleanup, library=is_whole and not self._lease.inspect
                )
                self._hand_in(outcome, files)
            return outcome

    def _fetch(self, folder: JobFolder) -> None:
        lease, wanted = self._lease, self._keep_trying
        files = {"model": lease.model, "inputs": lease.inputs, "calibration": lease.calibration}
        for name, digest in files.items():
            if digest:
                fetch = partial(self._uplink.fetch, lease, digest, folder.given / name, wanted)
                persist(fetch, wanted)

    def _prepare(self, folder: JobFolder, home: Path) -> Order:
        slot, lease = self._slot, self._lease
        lock = slot.scratch.device_lock(lease.target.is_cpu)
        request = Request(
            model=folder.given / "model",
            model_name=lease.name,
            inputs=folder.given / "inputs" if lease.inputs else None,
            calibration=folder.given / "calibration" if lease.calibration else None,
            spec=lease.spec,
            target=lease.target,
            hardware=slot.worker.hardware,
            folder=folder.output,
            records=lease.records,
            cache=home,
            limits=lease.limits,
            part=lease.part,
            inspect=lease.inspect,
            device_lock=lock,
            cpu_lock=slot.scratch.cpu_lock(),
        )
        subject = folder.given / "request.json"
        subject.write_text(request.model_dump_json())
        readable = [lock, slot.scratch.cpu_lock(), *slot.settings.sandbox_readable]
        order = folder.order(
            "compile", subject, slot.level, home=home, readable=readable, private=slot.private
        )
        with request.model.open("rb") as model:
            order.is_archive = model.read(2) == b"PK"
        return order

    def _supervise(self, order: Order) -> Outcome:
        heard, most = self._transcript, self._slot.settings.max_job_memory
        next_check = time.monotonic() + _MEMORY_CHECK_SECONDS
        with Child(self._slot.orders, order, heard.on_notes, heard.on_log) as child:
            while not child.ended and heard.report is None:
                child.read(0.05)
                now = time.monotonic()
                if self._pulse.void or self._must_release():
                    return self._outcome("released")
                if heard.fault:
                    return self._outcome("failed", bad_output(heard.fault).problem)
                self._answer_look_ups(order.subject.parent)
                if now > self._began + self._lease.seconds:
                    return self._outcome("failed", deadline_exceeded(self._pulse.stage).problem)
                if now > next_check:
                    if child.memory(exact=False) > most and child.memory(exact=True) > most:
                        return self._outcome("failed", self._out_of_memory().problem)
                    next_check = time.monotonic() + _MEMORY_CHECK_SECONDS
        if heard.report is None:
            return self._explain_death(child.exit_status)
        return self._outcome("failed" if heard.report.error else "succeeded", heard.report.error)

    def _answer_look_ups(self, given: Path) -> None:
        for kernels in self._transcript.look_ups[len(self._answers) :]:
            found = persist(partial(self._uplink.look_up, self._lease, kernels), self._keep_trying)
            self._pulse.count_from(found)
            draft = given / "records.part"
            draft.write_bytes(RECORDS.dump_json(found))
            draft.replace(answer_file(given, len(self._answers)))
            self._answers.append(found)

    def _out_of_memory(self) -> KilnError:
        most = self._slot.settings.max_job_memory.human_readable()
        detail = f"The compiler used more than {most} of memory during {self._stage}."
        fix = "Raise TENSORKILN_MAX_JOB_MEMORY on the worker, or use one with more memory."
        return KilnError("out_of_memory", detail, fix)

    def _explain_death(self, status: int | None) -> Outcome:
        if status is None or status == -signal.SIGKILL:
            # That came from outside, so another attempt may fare better.
            detail = f"The compiler was killed during {self._stage}."
            fix = "The kernel does that when memory runs out: use a worker with more."
            error = KilnError("compiler_killed", detail, fix, status=500)
            return self._outcome("interrupted", error.problem)
        if status < 0:
            cause = signal.strsignal(-status)
        else:
            last_line = self._transcript.tail.strip().rpartition("\n")[2][:300]
            cause = f"exit status {status}: {last_line}"
        detail = f"The compiler crashed during {self._stage} ({cause})."
        fix = "This is a bug: report it with the job's log. Other jobs are not affected."
        error = KilnError("compiler_crashed", detail, fix, status=500)
        return self._outcome("failed", error.problem)

    @property
    def _stage(self) -> str:
        return self._pulse.stage or "its start"

    def _outcome(self, status: str, error: Problem | None = None) -> Outcome:
        if error:
            error = error.model_copy(update={"stage": error.stage or self._pulse.stage})
        return Outcome.model_validate({"status": status, "error": error})

    def _hand_in(self, outcome: Outcome, files: dict[str, BinaryIO]) -> None:
        def store(file: BinaryIO) -> str:
            return persist(lambda: self._uplink.store(self._lease, file), self._keep_trying)

        outcome.files = {name: store(file) for name, file in files.items()}
        report = self._report(outcome)
        if report is None:
            return
        if library := files.get(LIBRARY):
            facts = {
                "sha256": outcome.files[LIBRARY].removeprefix("sha256:"),
                "size": os.fstat(library.fileno()).st_size,
            }
            report.artifact = Artifact(**dict(report.artifact or ()) | facts)
        outcome.files[REPORT] = store(io.BytesIO(report.model_dump_json().encode()))
        outcome.verification = report.verification.status
        outcome.kernels = sorted({kernel.key for kernel in report.kernels})
        used = chain(self._lease.records, *self._answers, self._transcript.records)
        outcome.records_state = records_state(used, outcome.kernels)

    def _report(self, outcome: Outcome) -> Report | None:
        """The child's, with what the worker knows for itself in place of its word."""
        heard, stage = self._transcript, self._pulse.stage
        report = heard.report or heard.snapshot
        if report is None:
            return None
        if heard.report is None and stage and all(done.name != stage for done in report.stages):
            seconds = time.monotonic() - heard.stage_began
            report.stages.append(StageTime(name=stage, seconds=seconds, status="failed"))
        report.error, report.target = outcome.error, self._lease.target
        report.model.sha256 = self._lease.model.removeprefix("sha256:")
        if outcome.status != "succeeded":
            report.artifact = None
        return report
