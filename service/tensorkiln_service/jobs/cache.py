"""The build cache: the succeeded jobs, found by what was asked and checked for staleness."""

from __future__ import annotations

from sqlalchemy import select
from sqlalchemy.orm import undefer

from tensorkiln.contract.protocol import records_state
from tensorkiln.contract.records import TuningRecord
from tensorkiln_service.fleet import digest_of
from tensorkiln_service.jobs.lifecycle import GIVEN
from tensorkiln_service.state import Service
from tensorkiln_service.tables import FileRow, JobRow


def request_key(job: JobRow) -> str:
    """Equal for requests that differ only in the file's name or in how they spell the target."""
    facts = {name: fact for name, fact in job.target.items() if name not in ("given", "repairs")}
    target = [job.spec["target"]] if job.provisional else facts
    # What a request does not use is left out, so that the keys of stored jobs stay true.
    unused = {"cache", *(name for name in ("keep_precision", "accuracy") if not job.spec.get(name))}
    spec = {name: value for name, value in job.spec.items() if name not in unused}
    parts = [job.project, job.model, job.inputs, spec | {"target": target}]
    return digest_of([*parts, job.calibration] if job.calibration else parts)


def fresh_build(service: Service, job: JobRow) -> JobRow | None:
    """An earlier job whose result is what this one would get now."""
    route = service.fleet.route(job)
    builders = route.members or service.fleet.members()
    query = select(JobRow).where(
        JobRow.request_key == job.request_key,
        JobRow.status == "succeeded",
        JobRow.toolchain.in_({member.toolchain for member in builders}),
    )
    if route.on_target:
        # A build that could not be run or tuned must not hide one that now can.
        query = query.where(JobRow.on_target)
    with service.database.read() as session:
        latest = query.order_by(JobRow.id.desc()).limit(1).options(undefer(JobRow.kernels))
        build = session.scalar(latest)
    if build and _records_unchanged(service, build) and results_intact(service, build):
        return build
    return None


def results_intact(service: Service, job: JobRow) -> bool:
    results = select(FileRow.digest).where(FileRow.job == job.id, FileRow.name.not_in(GIVEN))
    with service.database.read() as session:
        digests = session.scalars(results).all()
    return all(service.blobs.is_intact(job.project, digest) for digest in digests)


def _records_unchanged(service: Service, build: JobRow) -> bool:
    if build.spec["tuning"]["mode"] == "off" or build.spec["tuning"].get("records_from"):
        return True
    kernels = build.kernels or []
    return records_state(records_for(service, build, kernels), kernels) == build.records_state


def records_for(service: Service, job: JobRow, kernels: list[str]) -> list[TuningRecord]:
    toolchain = job.tuning_toolchain or ""
    return service.records.applicable(job.project, job.target["key"], toolchain, kernels)
