"""One call to the service, as data, so that the blocking and the async client can both make it."""

from __future__ import annotations

import hashlib
import os
import random
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

import httpx

from tensorkiln.contract.job import ACTIVE, JobEvent
from tensorkiln.contract.problem import KilnError
from tensorkiln.sdk.errors import UnavailableError

T = TypeVar("T")
# Is told the bytes so far, and the total.
Progress = Callable[[int, int], None]
_CHUNK_BYTES = 1 << 20
# A service that has never answered is more likely misnamed than restarting.
_FIRST_CONTACT_SECONDS = 2


class Download:
    """Receives a file, and after a break asks for the rest. `on_chunk` may raise to stop it."""

    def __init__(self, file: BinaryIO, on_chunk: Callable[[], None] = lambda: None) -> None:
        self._on_chunk = on_chunk
        self._file, self._hash, self._tag = file, hashlib.sha256(), ""

    def headers(self) -> dict[str, str]:
        done = self._file.tell()
        return {"Range": f"bytes={done}-", "If-Range": self._tag} if done and self._tag else {}

    def begin(self, answer: httpx.Response) -> None:
        self._tag = answer.headers.get("etag", "")
        if answer.status_code != httpx.codes.PARTIAL_CONTENT:
            self._file.seek(0)
            self._file.truncate()
            self._hash = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self._on_chunk()
        self._file.write(chunk)
        self._hash.update(chunk)

    def check(self, route: str, digest: str | None) -> None:
        if digest != f"sha256:{self._hash.hexdigest()}":
            detail = f"What {route} sent does not have the digest that the job lists."
            fix = "Try again. If it stays so, the service's blob store is damaged."
            raise KilnError("digest_mismatch", detail, fix)


@dataclass
class Call:
    method: str
    path: str
    query: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    json: Any = None
    upload: BinaryIO | None = None
    progress: Progress | None = None
    download: Download | None = None
    read_seconds: float | None = 120

    def options(self) -> dict[str, Any]:
        """For httpx, all but the upload's bytes."""
        headers = self.headers | (self.download.headers() if self.download else {})
        if self.upload:
            headers["Content-Length"] = str(self.upload.seek(0, os.SEEK_END))
        return {
            "method": self.method,
            "url": self.path,
            "params": {name: value for name, value in self.query.items() if value is not None},
            "headers": headers,
            "json": self.json,
            "timeout": httpx.Timeout(120, connect=10, read=self.read_seconds),
        }

    def chunks(self) -> Iterator[bytes]:
        assert self.upload
        size = self.upload.seek(0, os.SEEK_END)
        self.upload.seek(0)
        while chunk := self.upload.read(_CHUNK_BYTES):
            yield chunk
            if self.progress:
                self.progress(self.upload.tell(), size)


# An operation yields calls to make, seconds to pause, or blocking work, and is sent each result.
Action = Call | float | Callable[[], Any]
Plan = Generator[Action, Any, T]


class Outage:
    """Says how long to pause before each new try, or raises once the patience is spent."""

    def __init__(self, patience: float, *, met_before: bool) -> None:
        self._patience = patience if met_before else min(patience, _FIRST_CONTACT_SECONDS)
        self._since: float | None = None

    def pause(self, error: UnavailableError) -> float:
        self._since = self._since or time.monotonic()
        lasted = time.monotonic() - self._since
        if lasted >= self._patience or error.problem.code.startswith("no_worker"):
            raise error
        pause = max(min(0.1 + lasted / 2, 3), 2 * (error.problem.status == 429))
        return pause * random.uniform(1, 1.25)


class EventCursor:
    """A place in a job's server-sent events, from which a broken stream is taken up again."""

    def __init__(self, path: str, patience: float) -> None:
        self._path, self._patience = path, patience
        self._seen = self._coming = "0"
        self.outage = Outage(patience, met_before=True)
        self.ended = False

    def call(self) -> Call:
        return Call("GET", self._path, headers={"Last-Event-ID": self._seen})

    def read(self, line: str) -> JobEvent | None:
        self.outage = Outage(self._patience, met_before=True)
        name, _, value = line.partition(":")
        if name == "id":
            self._coming = value.strip()
        if name != "data":
            return None
        event = JobEvent.model_validate_json(value)
        self._seen, self.ended = self._coming, event.status not in ACTIVE
        return event
