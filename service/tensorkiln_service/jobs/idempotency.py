"""A request that is sent again under its Idempotency-Key gets the job that it made before."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sqlalchemy import select, update

from tensorkiln.contract.job import JobRequest
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.fleet import digest_of
from tensorkiln_service.jobs.cache import results_intact
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

_ALWAYS_IN_FINGERPRINT = {
    *("target", "shapes", "dims", "precision", "tuning"),
    *("libraries", "weights", "verify", "dump_ir"),
}


@dataclass(frozen=True)
class Key:
    name: str
    fingerprint: str

    @staticmethod
    def of(name: str, request: JobRequest) -> Key:
        """A stored fingerprint must stay true when the spec gains a field."""
        unused = type(request.spec).model_fields.keys() - _ALWAYS_IN_FINGERPRINT
        unused -= request.spec.model_dump(exclude_defaults=True).keys()
        # The first two have become part of `model` and `inputs` by now.
        left_out: Any = {"model_data": True, "more_inputs": True, "spec": unused}
        left_out |= {} if request.calibration else {"calibration": True}
        return Key(name, digest_of(request.model_dump(mode="json", exclude=left_out)))


def earlier_job(service: Service, project: str, key: Key | None) -> JobRow | None:
    if key is None:
        return None
    same = select(JobRow).where(JobRow.project == project, JobRow.idempotency_key == key.name)
    with service.database.read() as session:
        job = session.scalar(same)
    if job and job.fingerprint != key.fingerprint:
        detail = f"This Idempotency-Key made job {job.id}, from another request."
        raise KilnError("idempotency_key_reused", detail, "Give each request a key of its own.")
    if job and job.status == "succeeded" and not results_intact(service, job):
        # The key passes to a new job, or a build system could never get its library again.
        with service.database.write() as session:
            session.execute(update(JobRow).where(JobRow.id == job.id).values(idempotency_key=None))
        return None
    return job
