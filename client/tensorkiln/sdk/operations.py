"""What the clients do, written once and without I/O. Each operation is a `Plan`."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypedDict
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter, ValidationError

from tensorkiln.contract.host_check import HostCheck, ReceivedCheck
from tensorkiln.contract.job import Job, JobRequest, Status, StoredFile
from tensorkiln.contract.problem import KilnError, validated
from tensorkiln.contract.protocol import CHECK, LIBRARY
from tensorkiln.contract.report import Inspection, Report
from tensorkiln.contract.sources import SOURCES
from tensorkiln.contract.spec import Spec, check_samples
from tensorkiln.files.destinations import (
    beside,
    check_apart,
    check_ours,
    check_writable,
    claim_places,
)
from tensorkiln.files.reading import Source, digest_of_file
from tensorkiln.files.replacing import replacing_all
from tensorkiln.sdk import model_files
from tensorkiln.sdk.calls import Call, Download, Outage, Plan, Progress, T
from tensorkiln.sdk.errors import (
    JobError,
    NotFoundError,
    UnavailableError,
    WaitTimeoutError,
    error_from,
)

_POLL_SECONDS = 30
Inputs = Source | Mapping[str, Any]
SpecLike = Spec | Mapping[str, Any] | str


class JobOptions(TypedDict, total=False):
    inputs: Inputs | list[Inputs] | None
    calibration: Inputs | None
    name: str | None
    labels: Mapping[str, str]
    webhook: str | None
    idempotency_key: str | None
    example_inputs: Any
    dynamic_shapes: Any
    on_upload: Progress | None


class JobFilters(TypedDict, total=False):
    status: Status | None
    label: Sequence[str] | str
    name: str | None
    model: str | None
    library: str | None
    target: str | None
    search: str | None
    limit: int
    before: str | None


@dataclass(frozen=True)
class Build:
    """A job that succeeded. `library` is where it was saved, if it was."""

    job: Job
    report: Report
    library: Path | None


def job_path(job: Job | str, *parts: str) -> str:
    steps = (job if isinstance(job, str) else job.id, *parts)
    return "/v1/jobs/" + "/".join(quote(step, safe="") for step in steps)


class Operations:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._met = False

    def send(self, call: Call) -> Plan[httpx.Response]:
        """Every call of ours is safe to repeat."""
        outage = Outage(self.patience, met_before=self._met)
        while True:
            try:
                answer: httpx.Response = yield call
            except UnavailableError as error:
                yield outage.pause(error)
            else:
                self._met = True
                return answer

    def fetch(self, kind: type[T], call: Call) -> Plan[T]:
        answer = yield from self.send(call)
        try:
            return TypeAdapter(kind).validate_json(answer.content)
        except ValidationError:
            detail = f"What {answer.url} answered is not what a TensorKiln service would."
            raise KilnError("unexpected_answer", detail, "Check the URL.") from None

    def text(self, job: Job | str, part: str) -> Plan[str]:
        return (yield from self.send(Call("GET", job_path(job, part)))).text

    def job(self, job: Job | str, wait: float = 0) -> Plan[Job]:
        return self.fetch(Job, Call("GET", job_path(job), {"wait": wait}, read_seconds=wait + 60))

    def jobs(self, filters: JobFilters) -> Plan[list[Job]]:
        return self.fetch(list[Job], Call("GET", "/v1/jobs", dict(filters)))

    def cancel(self, job: Job | str) -> Plan[Job]:
        return self.fetch(Job, Call("POST", job_path(job, "cancel")))

    def report(self, job: Job | str) -> Plan[Report]:
        return self.fetch(Report, Call("GET", job_path(job, "report")))

    def files(self, job: Job | str) -> Plan[list[StoredFile]]:
        return self.fetch(list[StoredFile], Call("GET", job_path(job, "files")))

    def attach_check(self, job: Job | str, check: HostCheck) -> Plan[ReceivedCheck]:
        call = Call("POST", job_path(job, "checks"), json=check.model_dump(mode="json"))
        return self.fetch(ReceivedCheck, call)

    def checks(self, job: Job | str) -> Plan[list[ReceivedCheck]]:
        return self.fetch(list[ReceivedCheck], Call("GET", job_path(job, "checks")))

    def upload(
        self, file: BinaryIO, progress: Progress | None = None, spec: Spec | None = None
    ) -> Plan[str]:
        """With the spec of a model, nothing is sent for a target that the service would refuse."""
        with file:
            digest: str = yield lambda: digest_of_file(file)
            path = f"/v1/blobs/{digest}"
            try:
                # The answer to HEAD has no body, so only PUT can say why it is refused.
                yield from self.send(Call("HEAD", path))
                return digest
            except UnavailableError:
                raise
            except KilnError as error:
                self._met = self._met or isinstance(error, NotFoundError)
            if spec:
                yield from self._check_target(spec)
            yield from self.send(Call("PUT", path, upload=file, progress=progress))
            return digest

    def _check_target(self, spec: Spec) -> Plan[None]:
        # An older service lacks the route, and refuses the job itself.
        with suppress(NotFoundError):
            yield from self.send(Call("POST", "/v1/targets/resolve", json={"target": spec.target}))

    def _name_model(
        self, model: Any, options: JobOptions, spec: Spec | None = None
    ) -> Plan[dict[str, Any]]:
        if model_files.is_url(model):
            return {"model_url": model, "name": options.get("name") or "model"}
        examples = (options.get("example_inputs"), options.get("dynamic_shapes"))
        cache = spec.kv_cache if spec else None
        file, name = yield lambda: model_files.open_model(model, *examples, cache)
        digest = yield from self.upload(file, options.get("on_upload"), spec)
        return {"model": digest, "name": options.get("name") or name}

    def inspect(self, model: Any, options: JobOptions) -> Plan[Inspection]:
        request = yield from self._name_model(model, options)
        call = Call("POST", "/v1/inspect", json=request, read_seconds=None)
        return (yield from self.fetch(Inspection, call))

    def submit(self, model: Any, spec: SpecLike, options: JobOptions) -> Plan[Job]:
        if unknown := options.keys() - JobOptions.__annotations__.keys():
            raise TypeError(
                f"{min(unknown)!r} is not an option. A field of the spec goes in `spec`."
            )
        checked = model_files.completed(_checked(spec), model)
        calibration = options.get("calibration")
        check_samples(checked, calibration is not None, bool(_sets_of(options)))
        request = yield from self._name_model(model, options, checked)
        if calibration is not None:
            request["calibration"] = yield from self.upload(model_files.open_inputs(calibration))
        digests = []
        for each in _sets_of(options):
            digests.append((yield from self.upload(model_files.open_inputs(each))))
        request |= {"inputs": digests[0], "more_inputs": digests[1:]} if digests else {}
        request |= {"labels": dict(options.get("labels", {})), "webhook": options.get("webhook")}
        # Without defaults, so that a service that lacks a newer field still takes the request.
        body = validated(JobRequest, request | {"spec": checked}).model_dump(exclude_defaults=True)
        if "tuning" in body["spec"]:
            body["spec"]["tuning"]["mode"] = checked.tuning.mode
        key = {"Idempotency-Key": options.get("idempotency_key") or str(uuid.uuid4())}
        patience = None if "model_url" in request else 120
        call = Call("POST", "/v1/jobs", headers=key, json=body, read_seconds=patience)
        return (yield from self.fetch(Job, call))

    def wait(self, job: Job | str, timeout: float | None) -> Plan[Job]:
        until = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (isinstance(job, Job) and job.done):
            left = until - time.monotonic()
            job = yield from self.job(job, min(max(left, 0), _POLL_SECONDS))
            if left <= 0 and not job.done:
                raise timed_out(job)
        return job

    def download(self, job: Job | str, path: str | os.PathLike[str], name: str) -> Plan[Path]:
        yield from self._download_all(job, {name: Path(path)}, (yield from self.files(job)))
        return Path(path)

    def save(self, job: Job | str, library: str | os.PathLike[str]) -> Plan[list[Path]]:
        """The library comes last, so that a build system never sees it without its weights."""
        library, files = Path(library), (yield from self.files(job))
        check_writable(library)
        others = (file.name for file in files if file.name not in (LIBRARY, SOURCES, CHECK))
        paths = {name: beside(library, name) for name in others}
        for name, path in paths.items():
            check_ours(path, name)
        paths[LIBRARY] = library
        yield from self._download_all(job, paths, files)
        return list(paths.values())

    def _download_all(
        self, job: Job | str, paths: dict[str, Path], listed: list[StoredFile]
    ) -> Plan[None]:
        digests = {file.name: file.digest for file in listed}
        with replacing_all(list(paths.values())) as drafts:
            for name, draft in zip(paths, drafts, strict=True):
                # For a file that is not listed, the service says why.
                route = job_path(job, *(["artifact"] if name == LIBRARY else ["files", name]))
                download = Download(draft)
                yield from self.send(Call("GET", route, download=download))
                download.check(route, digests.get(name))

    def compile(
        self,
        model: Any,
        spec: SpecLike,
        output: str | os.PathLike[str] | None,
        timeout: float | None,
        options: JobOptions,
    ) -> Plan[Build]:
        if output is not None:
            given = (*model_files.files_of(model), *_sets_of(options), options.get("calibration"))
            inputs = [each for each in given if isinstance(each, str | os.PathLike)]
            check_writable(Path(output))
            check_apart(claim_places(Path(output), _checked(spec)), inputs)
        job = yield from self.wait((yield from self.submit(model, spec, options)), timeout)
        report = yield from self.report(job)
        if job.error:
            error = error_from(job.error, JobError)
            assert isinstance(error, JobError)
            error.job, error.report, error.diagnostics = job, report, report.diagnostics
            raise error
        saved = None if output is None else (yield from self.save(job, output))[-1]
        return Build(job, report, saved)

    def delete(self, job: Job | str) -> Plan[None]:
        yield from self.job(job)
        with suppress(NotFoundError):  # A first try went through, and its answer was lost.
            yield from self.send(Call("DELETE", job_path(job)))


def _sets_of(options: JobOptions) -> list[Inputs]:
    given = options.get("inputs")
    return given if isinstance(given, list) else [] if given is None else [given]


def _checked(spec: SpecLike) -> Spec:
    return validated(Spec, {"target": spec} if isinstance(spec, str) else spec, "spec")


def timed_out(job: Job) -> WaitTimeoutError:
    fix = "It goes on. Wait longer, or cancel it."
    return WaitTimeoutError("wait_timeout", f"Job {job.id} is still {job.status}.", fix, status=408)
