"""Files by digest. Each project has its own, so a digest tells nothing of another's."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.database import Database
from tensorkiln_service.privacy import private_folder
from tensorkiln_service.settings import Settings
from tensorkiln_service.storage import CHUNK_BYTES, open_storage
from tensorkiln_service.tables import BlobRow, FileRow

log = logging.getLogger(__name__)
# One job asks for a file several times in a row, and a large one takes seconds to hash.
_TRUST_SECONDS = 60
_HELD = exists().where(FileRow.project == BlobRow.project, FileRow.digest == BlobRow.digest)


class Upload:
    """A file on its way in, hashed as it is written."""

    def __init__(self, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self.path = Path(name)
        self.size = 0
        self._file = os.fdopen(descriptor, "wb")
        self._hash = hashlib.sha256()
        # The lock tells a live upload from one whose process died.
        fcntl.flock(self._file, fcntl.LOCK_EX)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._hash.update(data)
        self.size += len(data)

    def read(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()


class Blobs:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.storage = open_storage(settings)
        self._database = database
        self._staging = private_folder(settings.data_dir / "staging")
        # For each key and stamp that matched its digest: until when it need not be read again.
        self._checked: dict[tuple[str, Hashable], float] = {}

    @staticmethod
    def key(project: str, digest: str) -> str:
        hexadecimal = digest.removeprefix("sha256:")
        return f"{project}/{hexadecimal[:2]}/{hexadecimal}"

    def begin(self) -> Upload:
        return Upload(self._staging)

    def keep(self, project: str, upload: Upload) -> None:
        row = {"project": project, "digest": upload.digest, "size": upload.size, "stored": False}
        with self._database.write() as session:
            listing = self._database.upsert(BlobRow).values(**row, used=time.time())
            session.execute(
                listing.on_conflict_do_update(
                    index_elements=["project", "digest"], set_={"used": time.time()}
                )
            )
        key = self.key(project, upload.digest)
        self.storage.put(key, upload.path)
        self._trust(key, self.storage.stamp(key))
        with self._database.write() as session:
            session.merge(BlobRow(**row | {"stored": True}, used=time.time()))

    def size(self, project: str, digest: str) -> int | None:
        """None if it is not stored intact. Otherwise it stays for the grace period at least."""
        with self._database.write() as session:
            size = _use(session, project, digest)
        return size if size is not None and self.is_intact(project, digest) else None

    def is_intact(self, project: str, digest: str) -> bool:
        """Whether the stored bytes have their digest. If not, the next upload replaces them."""
        key = self.key(project, digest)
        if (stamp := self.storage.stamp(key)) is None:
            return False
        if time.monotonic() < self._checked.get((key, stamp), 0):
            return True
        found = hashlib.sha256()
        try:
            for chunk in self.storage.read(key):
                found.update(chunk)
        except OSError as error:
            if error.errno != errno.EIO and not isinstance(error, FileNotFoundError):
                raise
        if digest != f"sha256:{found.hexdigest()}":
            log.error("The stored file %s is damaged", key, extra={"project": project})
            return False
        self._trust(key, stamp)
        return True

    def _trust(self, key: str, stamp: Hashable) -> None:
        self._checked[key, stamp] = time.monotonic() + _TRUST_SECONDS

    def forget_old_checks(self) -> None:
        now = time.monotonic()
        self._checked = {file: until for file, until in self._checked.copy().items() if until > now}

    def require_intact(self, file: FileRow) -> None:
        if not self.is_intact(file.project, file.digest):
            raise lost(file)

    def read(self, file: FileRow) -> Iterator[bytes]:
        self.require_intact(file)
        try:
            return self.storage.read(self.key(file.project, file.digest))
        except FileNotFoundError:
            raise lost(file) from None

    def total_bytes(self) -> int:
        with self._database.read() as session:
            return int(session.scalar(select(func.sum(BlobRow.size))) or 0)

    def remove_unused(self, grace_seconds: float) -> int:
        """Removes the blobs that no job holds, and returns their bytes."""
        unused = (BlobRow.used <= time.time() - grace_seconds, ~_HELD)
        with self._database.read() as session:
            candidates = session.execute(select(BlobRow.project, BlobRow.digest).where(*unused))
            keys = candidates.all()
        freed = 0
        for project, digest in keys:
            # The row stays locked until its bytes are gone, so a new upload of them waits.
            with self._database.write() as session:
                same = (BlobRow.project == project, BlobRow.digest == digest)
                size = session.scalar(delete(BlobRow).where(*same, *unused).returning(BlobRow.size))
                if size is not None:
                    self.storage.delete(self.key(project, digest))
                    freed += size
        return freed

    def remove_abandoned_uploads(self) -> None:
        for path in self._staging.iterdir():
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A new upload is unlocked for an instant.
                if path.stat().st_mtime < time.time() - 1:
                    path.unlink()


def hold(session: Session, job: str, project: str, name: str, digest: str) -> None:
    """Makes a stored blob one of a job's files."""
    size = _use(session, project, digest)
    if size is None:
        raise missing(name, digest)
    session.merge(FileRow(job=job, name=name, project=project, digest=digest, size=size))


def missing(name: str, digest: str) -> KilnError:
    fix = f"Upload it with PUT /v1/blobs/{digest}, then send the request again."
    return KilnError("blob_missing", f"No blob {digest} is stored for {name.lstrip('.')}.", fix)


def lost(file: FileRow) -> KilnError:
    detail = f"The stored {file.name.lstrip('.')} ({file.digest}) is damaged or gone."
    return KilnError(
        "blob_lost", detail, "Submit the model again, to have it built anew.", status=410
    )


def _use(session: Session, project: str, digest: str) -> int | None:
    same = (BlobRow.project == project, BlobRow.digest == digest, BlobRow.stored)
    touch = update(BlobRow).where(*same).values(used=time.time()).returning(BlobRow.size)
    return session.scalar(touch)
