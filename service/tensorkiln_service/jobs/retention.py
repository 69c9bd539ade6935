"""Removes the blobs that no job holds, and old jobs if the operator set a retention or a quota."""

from __future__ import annotations

import time

from sqlalchemy import delete, func, select

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.state import Service
from tensorkiln_service.tables import BlobRow, FileRow, JobRow


def sweep(service: Service) -> None:
    days = service.settings.retention_days
    while days is not None and _remove_oldest(service, time.time() - days * 86400, 200):
        pass
    service.blobs.remove_unused(service.settings.blob_grace_seconds)
    service.blobs.remove_abandoned_uploads()
    service.blobs.forget_old_checks()
    service.fleet.forget_silent()
    _shrink(service, 0)


def make_room(service: Service, size: int) -> None:
    """Raises unless `size` more bytes fit under the quota, after removing old jobs if need be."""
    if not _shrink(service, size):
        quota = service.settings.max_storage_bytes
        detail = f"{size:,} more bytes do not fit under the quota of {quota:,}: the rest is in use."
        fix = "Try again when some jobs have ended, or raise TENSORKILN_MAX_STORAGE_BYTES."
        raise KilnError("storage_full", detail, fix, status=507)


def _shrink(service: Service, size: int) -> bool:
    quota, grace = service.settings.max_storage_bytes, service.settings.blob_grace_seconds
    if quota is None or (excess := service.blobs.total_bytes() + size - quota) <= 0:
        return True
    # Results stay for the grace period too, so that whoever asked for them can fetch them.
    settled = time.time() - grace
    if size and _pinned_bytes(service, settled) + size > quota:
        return False
    while (excess := excess - service.blobs.remove_unused(grace)) > 0:
        if not _remove_oldest(service, settled, 1):
            return False
    return True


def _pinned_bytes(service: Service, settled: float) -> int:
    """What removing every old job would leave: no job goes for an upload that still cannot fit."""
    holder = select(FileRow.job).join(JobRow, JobRow.id == FileRow.job)
    holder = holder.where(FileRow.project == BlobRow.project, FileRow.digest == BlobRow.digest)
    recent = holder.where(JobRow.finished.is_(None) | (JobRow.finished > settled)).exists()
    with service.database.read() as session:
        pinned = select(func.sum(BlobRow.size)).where((BlobRow.used > settled) | recent)
        return int(session.scalar(pinned) or 0)


def _remove_oldest(service: Service, ended_before: float, count: int) -> bool:
    old = select(JobRow.id).where(JobRow.finished <= ended_before, JobRow.parent == "")
    with service.database.write() as session:
        ids = session.scalars(old.order_by(JobRow.finished).limit(count)).all()
        session.execute(delete(JobRow).where(JobRow.id.in_(ids) | JobRow.parent.in_(ids)))
    return bool(ids)
