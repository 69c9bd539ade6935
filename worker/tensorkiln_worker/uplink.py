"""A worker's calls to the service."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel

from tensorkiln.contract.job import Lane, Worker
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import (
    RECORDS,
    Claim,
    Heartbeat,
    Lease,
    LookUp,
    Outcome,
    Verdict,
    Welcome,
)
from tensorkiln.contract.records import TuningRecord
from tensorkiln.files.reading import digest_of_file
from tensorkiln.sdk.calls import Call, Download
from tensorkiln.sdk.transport import Transport
from tensorkiln_worker.settings import Settings

Result = TypeVar("Result")


class UnwantedError(Exception):
    """The attempt was given up while one of its files was still coming."""


def is_passing(error: KilnError) -> bool:
    """Whether the same call may work later."""
    return error.problem.status >= 500 or error.problem.status == 429


def persist(call: Callable[[], Result], keep_trying: Callable[[], bool]) -> Result:
    """Outlasts a restart of the service or of what it depends on."""
    pause = 0.1
    while True:
        try:
            return call()
        except KilnError as error:
            if not is_passing(error) or not keep_trying():
                raise
        time.sleep(pause)
        pause = min(2 * pause, 1)


class Uplink:
    def __init__(self, settings: Settings) -> None:
        token = settings.token.get_secret_value() if settings.token else None
        self._transport = Transport(settings.server, token)
        self._id = settings.worker_id

    def register(self, worker: Worker) -> Welcome:
        return Welcome.model_validate_json(self._post("/v1/workers/register", worker, 5))

    def leave(self) -> None:
        self._transport.request("DELETE", f"/v1/workers/{self._id}", timeout=2)

    def claim(self, job: str, lane: Lane) -> Lease:
        answer = self._post(f"/v1/leases/{job}", Claim(worker=self._id, lane=lane), 30)
        return Lease.model_validate_json(answer)

    def fetch(self, lease: Lease, digest: str, path: Path, wanted: Callable[[], bool]) -> None:
        """Raises UnwantedError, and leaves part of the file, once `wanted` says no."""

        def check_wanted() -> None:
            if not wanted():
                raise UnwantedError

        route = f"{_of(lease)}/files/{path.name}"
        with path.open("wb") as file:
            download = Download(file, check_wanted)
            self._transport.send(Call("GET", route, download=download))
        download.check(route, digest)

    def look_up(self, lease: Lease, kernels: list[str]) -> list[TuningRecord]:
        answer = self._post(f"{_of(lease)}/records", LookUp(kernels=kernels), 30)
        return RECORDS.validate_json(answer)

    def heartbeat(self, lease: Lease, beat: Heartbeat) -> bool:
        return Verdict.model_validate_json(self._post(f"{_of(lease)}/heartbeat", beat, 10)).proceed

    def store(self, lease: Lease, file: BinaryIO) -> str:
        digest = digest_of_file(file)
        self._transport.send(Call("PUT", f"{_of(lease)}/blobs/{digest}", upload=file))
        return digest

    def finish(self, lease: Lease, outcome: Outcome) -> None:
        self._post(f"{_of(lease)}/outcome", outcome, 30)

    def _post(self, path: str, body: BaseModel, timeout: float) -> bytes:
        return self._transport.post(path, body, timeout=timeout).content


def _of(lease: Lease) -> str:
    return f"/v1/leases/{lease.job}/{lease.attempt}"
