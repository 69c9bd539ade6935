"""The Python client of a TensorKiln service."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
from pydantic import TypeAdapter

from tensorkiln.job import Job, JobEvent, JobRequest, StoredFile, WorkerStatus
from tensorkiln.problem import KilnError, validated
from tensorkiln.report import Report
from tensorkiln.spec import Spec
from tensorkiln.transport import Transport, digest_of_file

Source = str | os.PathLike[str] | bytes


class Client:
    """Its URL and token default to TENSORKILN_SERVER and TENSORKILN_TOKEN. It raises KilnError."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._transport = Transport.from_environment(url, token)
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

    def upload(self, source: Source) -> str:
        """Stores a file or bytes unless the service has them, and returns their digest."""
        try:
            file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115
        except OSError as error:
            detail = f"Cannot read {error.filename}: {error.strerror}."
            raise KilnError("file_unreadable", detail, "Check the path.") from None
        with file:
            digest = digest_of_file(file)
            with suppress(KilnError):
                self._transport.request("HEAD", f"/v1/blobs/{digest}")
                return digest
            return self._transport.upload("/v1/blobs", file, digest)

    def submit(
        self,
        model: Source,
        spec: Spec | dict[str, Any],
        *,
        inputs: Source | None = None,
        name: str | None = None,
    ) -> Job:
        spec = validated(Spec, spec, "spec")
        request = JobRequest(
            model=self.upload(model),
            spec=spec,
            inputs=None if inputs is None else self.upload(inputs),
            name=name or ("model" if isinstance(model, bytes) else Path(model).name),
        )
        return Job.model_validate_json(self._transport.post("/v1/jobs", request).content)

    def job(self, job: Job | str, *, wait: float = 0) -> Job:
        return Job.model_validate_json(self._get(_path(job), wait=wait))

    def jobs(self, **filters: Any) -> list[Job]:
        """Newest first. The filters are `status`, `limit` and `before`."""
        return TypeAdapter(list[Job]).validate_json(self._get("/v1/jobs", **filters))

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job once it has ended, in whatever way. Raises TimeoutError after `timeout`."""
        until = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (isinstance(job, Job) and job.done):
            left = until - time.monotonic()
            job = self.job(job, wait=min(max(left, 0), 30))
            if left <= 0 and not job.done:
                raise TimeoutError(f"Job {job.id} is still {job.status}.")
        return job

    def events(self, job: Job | str) -> Iterator[JobEvent]:
        """Each step from the job's start, as it happens, until the job ends."""
        with self._transport.stream("GET", f"{_path(job)}/events") as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield JobEvent.model_validate_json(line.removeprefix("data:"))

    def cancel(self, job: Job | str) -> Job:
        answer = self._transport.request("POST", f"{_path(job)}/cancel")
        return Job.model_validate_json(answer.content)

    def delete(self, job: Job | str) -> None:
        self._transport.request("DELETE", _path(job))

    def report(self, job: Job | str) -> Report:
        return Report.model_validate_json(self._get(f"{_path(job)}/report"))

    def log(self, job: Job | str) -> str:
        return self._get(f"{_path(job)}/log").decode()

    def files(self, job: Job | str) -> list[StoredFile]:
        return TypeAdapter(list[StoredFile]).validate_json(self._get(f"{_path(job)}/files"))

    def download(
        self, job: Job | str, path: str | os.PathLike[str], *, file: str | None = None
    ) -> Path:
        """Saves the library, or another of the job's files, checked against its digest."""
        route = f"files/{file}" if file else "artifact"
        self._transport.download(f"{_path(job)}/{route}", Path(path))
        return Path(path)

    def workers(self) -> list[WorkerStatus]:
        return TypeAdapter(list[WorkerStatus]).validate_json(self._get("/v1/workers"))

    def _get(self, path: str, **query: Any) -> bytes:
        return self._transport.request("GET", path, params=query).content


def _path(job: Job | str) -> str:
    return f"/v1/jobs/{job if isinstance(job, str) else job.id}"
