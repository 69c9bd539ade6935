"""The Python client of a TensorKiln service."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from tensorkiln.contract.host_check import HostCheck, ReceivedCheck
from tensorkiln.contract.job import Job, JobEvent, StoredFile, WorkerStatus
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.report import Inspection, Report
from tensorkiln.files.reading import Source, open_source
from tensorkiln.sdk.calls import Action, Call, EventCursor, Plan, T
from tensorkiln.sdk.errors import UnavailableError
from tensorkiln.sdk.operations import Build, JobFilters, JobOptions, Operations, SpecLike, job_path
from tensorkiln.sdk.transport import Transport


class Client:
    """Its URL and token default to TENSORKILN_SERVER and TENSORKILN_TOKEN. It raises KilnError.

    While the service is away or overloaded, it tries again for up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, patience: float = 120
    ) -> None:
        self._transport = Transport.from_environment(url, token)
        self._plans = Operations(patience)
        self.url = self._transport.url

    @property
    def http(self) -> httpx.Client:
        """For the routes that have no method here."""
        return self._transport.http

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.http.close()

    def compile(
        self,
        model: Any,
        spec: SpecLike,
        *,
        output: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Build:
        """Submits, waits, and saves the library as `output`. A failed job raises JobError."""
        return self._run(self._plans.compile(model, spec, output, timeout, options))

    def submit(self, model: Any, spec: SpecLike, **options: Unpack[JobOptions]) -> Job:
        """`model`: a path, a URL, bytes, an ONNX model, an ExportedProgram, or a module with
        `example_inputs`, which a language model with `kv_cache` in the spec does without.
        `spec`: a Spec, a dict of its fields, or a target's name."""
        return self._run(self._plans.submit(model, spec, options))

    def inspect(self, model: Any, **options: Unpack[JobOptions]) -> Inspection:
        """The model's inputs, outputs and unsupported operators, without a build."""
        return self._run(self._plans.inspect(model, options))

    def upload(self, source: Source) -> str:
        """Stores a file or bytes unless the service has them, and returns their digest."""
        return self._run(self._plans.upload(open_source(source)))

    def job(self, job: Job | str, *, wait: float = 0) -> Job:
        return self._run(self._plans.job(job, wait))

    def jobs(self, **filters: Unpack[JobFilters]) -> list[Job]:
        """One page, newest first. `before` is the last id of the page before."""
        return self._run(self._plans.jobs(filters))

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job once it has ended, in whatever way. Raises WaitTimeoutError after `timeout`."""
        return self._run(self._plans.wait(job, timeout))

    def events(self, job: Job | str) -> Iterator[JobEvent]:
        """Each step from the job's start, as it happens, until the job ends."""
        cursor = EventCursor(job_path(self.job(job), "events"), self._plans.patience)
        while not cursor.ended:
            try:
                with self._transport.open(cursor.call()) as answer:
                    yield from filter(None, map(cursor.read, answer.iter_lines()))
                time.sleep(0 if cursor.ended else 0.2)
            except UnavailableError as error:
                time.sleep(cursor.outage.pause(error))

    def cancel(self, job: Job | str) -> Job:
        return self._run(self._plans.cancel(job))

    def delete(self, job: Job | str) -> None:
        self._run(self._plans.delete(job))

    def report(self, job: Job | str) -> Report:
        return self._run(self._plans.report(job))

    def report_html(self, job: Job | str) -> str:
        return self._run(self._plans.text(job, "report.html"))

    def log(self, job: Job | str) -> str:
        return self._run(self._plans.text(job, "log"))

    def checks(self, job: Job | str) -> list[ReceivedCheck]:
        """What `tensorkiln verify` has said of the job's library on each host, newest first."""
        return self._run(self._plans.checks(job))

    def attach_check(self, job: Job | str, check: HostCheck) -> ReceivedCheck:
        return self._run(self._plans.attach_check(job, check))

    def files(self, job: Job | str) -> list[StoredFile]:
        return self._run(self._plans.files(job))

    def download(
        self, job: Job | str, path: str | os.PathLike[str], *, file: str | None = None
    ) -> Path:
        """Saves the library, or another of the job's files, checked against its digest."""
        return self._run(self._plans.download(job, path, file or LIBRARY))

    def save(self, job: Job | str, library: str | os.PathLike[str]) -> list[Path]:
        """Saves the library, and beside it what goes with it, such as separate weights."""
        return self._run(self._plans.save(job, library))

    def workers(self) -> list[WorkerStatus]:
        return self._run(self._plans.fetch(list[WorkerStatus], Call("GET", "/v1/workers")))

    def _run(self, plan: Plan[T]) -> T:
        with closing(plan):
            try:
                action = next(plan)
                while True:
                    try:
                        result = self._take(action)
                    except Exception as error:
                        action = plan.throw(error)
                    else:
                        action = plan.send(result)
            except StopIteration as end:
                value: T = end.value
                return value

    def _take(self, action: Action) -> object:
        if callable(action):
            return action()
        if not isinstance(action, Call):
            time.sleep(action)
            return None
        return self._transport.send(action)
