"""Where the bytes of blobs are kept: a folder, or an S3 bucket."""

from __future__ import annotations

import logging
import os
import re
import shutil
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.privacy import private_folder
from tensorkiln_service.problems import unreachable
from tensorkiln_service.settings import Settings

if TYPE_CHECKING:
    from obstore.store import S3Store

CHUNK_BYTES = 1 << 20
log = logging.getLogger(__name__)


class Storage(Protocol):
    def put(self, key: str, staged: Path) -> None:
        """Stores a whole file, all or nothing. It may be moved."""

    def stamp(self, key: str) -> Hashable | None:
        """Something that changes whenever the file is written. None if there is no such file."""

    def read(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError at once, not at the first chunk."""

    def local_path(self, key: str) -> Path | None: ...

    def delete(self, key: str) -> None: ...

    def check(self) -> None:
        """Raises unless a blob could be stored now."""


class DiskStorage:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(parents=True, exist_ok=True, mode=0o700)

    def local_path(self, key: str) -> Path:
        return self._root / key

    def put(self, key: str, staged: Path) -> None:
        path = self.local_path(key)
        private_folder(self._root / key.partition("/")[0])
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            shutil.move(staged, draft)
            _flush(draft)
            draft.replace(path)
            _flush(path.parent)
        finally:
            draft.unlink(missing_ok=True)

    def stamp(self, key: str) -> Hashable | None:
        with suppress(FileNotFoundError):
            facts = self.local_path(key).stat()
            return facts.st_ino, facts.st_size, facts.st_ctime_ns
        return None

    def read(self, key: str) -> Iterator[bytes]:
        file = self.local_path(key).open("rb")

        def chunks() -> Iterator[bytes]:
            with file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk

        return chunks()

    def delete(self, key: str) -> None:
        path = self.local_path(key)
        for file in path.parent.glob(f"{path.name}*"):  # With any draft that a crash left.
            file.unlink(missing_ok=True)

    def check(self) -> None:
        if not os.access(self._root, os.W_OK) or shutil.disk_usage(self._root).free < CHUNK_BYTES:
            raise OSError("the folder is full or not writable")


class S3Storage:
    """Credentials and endpoint come from the usual AWS_* variables."""

    def __init__(self, url: str, patience: float) -> None:
        self._store = _bucket(url, patience)
        # A store says nothing while it receives a part of a file, or joins the parts.
        self._writer = _bucket(url, 6 * patience)

    def local_path(self, key: str) -> None:
        return None

    def put(self, key: str, staged: Path) -> None:
        with _reaching_bucket():
            self._writer.put(key, staged, max_concurrency=4)

    def stamp(self, key: str) -> Hashable | None:
        with _reaching_bucket(), suppress(FileNotFoundError):
            facts = self._store.head(key)
            return facts["e_tag"], facts["size"], facts["last_modified"]
        return None

    def read(self, key: str, span: range | None = None) -> Iterator[bytes]:
        options: Any = {"range": (span.start, span.stop)} if span else None
        with _reaching_bucket():
            stream = self._store.get(key, options=options).stream(min_chunk_size=CHUNK_BYTES)

        def chunks() -> Iterator[bytes]:
            with _reaching_bucket():
                yield from map(bytes, stream)

        return chunks()

    def delete(self, key: str) -> None:
        with _reaching_bucket(), suppress(FileNotFoundError):
            self._store.delete(key)

    def check(self) -> None:
        with _reaching_bucket():
            self._store.put("ready", b"")


def _bucket(url: str, patience: float) -> S3Store:
    from obstore.store import S3Store

    silence, backoff = timedelta(seconds=patience), timedelta(seconds=0.5)
    return S3Store.from_url(
        url,
        retry_config={
            "max_retries": 3,
            "retry_timeout": silence,
            "backoff": {"max_backoff": backoff},
        },
        # The default `timeout` of 30 s is for a whole download, however large.
        client_options={"timeout": timedelta(hours=1), "read_timeout": silence, "allow_http": True},
    )


@contextmanager
def _reaching_bucket() -> Iterator[None]:
    from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
            raise
        log.warning("The blob store failed: %s", error)
        # Not 503, which tells a client that trying again will help.
        if "NoSuchBucket" in str(error):
            detail = "The bucket in TENSORKILN_BLOB_URL does not exist."
            fix = "The service's operator must create it, or correct that setting."
            raise KilnError("bucket_missing", detail, fix, status=500) from error
        if isinstance(error, PermissionDeniedError | UnauthenticatedError):
            causes = "".join(f" ({code})" for code in re.findall(r"<Code>(\w+)<", str(error))[:1])
            detail = f"The blob store refuses the service's credentials{causes}."
            fix = "The service's operator must correct AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY,"
            fix += " or let that key read, write and delete in the bucket."
            raise KilnError("bucket_denied", detail, fix, status=500) from error
        raise unreachable("The blob store") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_storage(settings: Settings) -> Storage:
    if (folder := settings.blob_folder) is None:
        return S3Storage(str(settings.blob_url), settings.store_timeout_seconds)
    return DiskStorage(folder if settings.blob_url else private_folder(folder))
