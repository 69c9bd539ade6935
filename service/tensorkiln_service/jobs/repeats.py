"""`tuning.records_from`: a job that builds with exactly the tuning records of an earlier one."""

from __future__ import annotations

from sqlalchemy.orm import Session

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import REPORT
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln_service.blobs import hold
from tensorkiln_service.jobs.lifecycle import EARLIER_REPORT
from tensorkiln_service.state import Service
from tensorkiln_service.tables import FileRow, JobRow


def hold_earlier_report(session: Session, job: JobRow, earlier_id: str) -> None:
    """As one of this job's files, it outlives the earlier job."""
    earlier = session.get(JobRow, earlier_id)
    report = session.get(FileRow, (earlier_id, REPORT))
    if not (earlier and report and (earlier.project, earlier.status) == (job.project, "succeeded")):
        raise KilnError(
            "records_not_found",
            f"`records_from` names {earlier_id}, which is no succeeded job of this project.",
            "Name one that is, or give its bundle's records.jsonl to `tensorkiln tuning import`.",
        )
    hold(session, job.id, job.project, EARLIER_REPORT, report.digest)


def earlier_records(service: Service, job: JobRow) -> list[TuningRecord]:
    with service.database.read() as session:
        file = session.get_one(FileRow, (job.id, EARLIER_REPORT))
    return Report.model_validate_json(b"".join(service.blobs.read(file))).tuning.records
