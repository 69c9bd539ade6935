"""HTTP to a service, for the client and for workers. Every failure becomes a KilnError."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import httpx
from pydantic import BaseModel, ValidationError

from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.sdk.errors import UnavailableError, error_from

DEFAULT_URL = "http://127.0.0.1:8000"
_CHUNK_BYTES = 1 << 20
_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


def or_environment(url: str | None, token: str | None) -> tuple[str, str | None]:
    url = url or os.environ.get("TENSORKILN_SERVER") or DEFAULT_URL
    return url, token or os.environ.get("TENSORKILN_TOKEN")


def connection(url: str, token: str | None) -> dict[str, Any]:
    """The options of an httpx client, blocking or not."""
    try:
        address = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        detail = f"The service's URL {url!r} is malformed: {error}."
        raise KilnError("invalid_setting", detail, f"Write it like {DEFAULT_URL}.") from None
    return {
        "base_url": address,
        "headers": {"Authorization": f"Bearer {token.strip()}"} if token else {},
        "timeout": httpx.Timeout(120, connect=10),
        # A proxy cannot reach this machine's own addresses.
        "trust_env": address.host not in _LOCAL_HOSTS,
    }


def unreachable(url: str, error: httpx.TransportError) -> KilnError:
    detail = f"The service at {url} did not answer ({str(error) or type(error).__name__})."
    fix = "Check the URL, and that `tensorkiln serve` is running there."
    return UnavailableError("unreachable", detail, fix, status=503)


def refusal(url: str, response: httpx.Response) -> KilnError:
    try:
        return error_from(Problem.model_validate_json(response.read()))
    except ValidationError:
        detail = f"{url} answered {response.status_code} {response.reason_phrase}."
        fix = "Check that the URL is a TensorKiln service's."
        error = KilnError("unexpected_answer", detail, fix, status=response.status_code)
        return error_from(error.problem)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def digest_of_file(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(file):
        digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


class Transport:
    def __init__(self, url: str, token: str | None) -> None:
        self.http = httpx.Client(**connection(url, token))
        self.url = str(self.http.base_url).rstrip("/")

    @classmethod
    def from_environment(cls, url: str | None = None, token: str | None = None) -> Transport:
        return cls(*or_environment(url, token))

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self.stream(method, path, **options) as response:
            response.read()
        return response

    def post(self, path: str, body: BaseModel, **options: Any) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        content = body.model_dump_json()
        return self.request("POST", path, content=content, headers=headers, **options)

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self.http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise refusal(self.url, response)
                yield response
        except httpx.TransportError as error:
            raise unreachable(self.url, error) from error

    def upload(self, folder: str, file: BinaryIO, digest: str) -> str:
        headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
        self.request("PUT", f"{folder}/{digest}", content=_chunks(file), headers=headers)
        return digest

    def download(
        self,
        path: str,
        destination: Path,
        digest: str | None = None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """All or nothing, and checked against `digest` or else the one that the service names."""
        draft = destination.with_name(f".{destination.name}.{os.getpid()}.part")
        try:
            with self.stream("GET", path) as response, draft.open("wb") as file:
                received = hashlib.sha256()
                for chunk in response.iter_bytes(_CHUNK_BYTES):
                    if not wanted():
                        return
                    file.write(chunk)
                    received.update(chunk)
            digest = digest or response.headers.get("etag", "").removeprefix("W/").strip('"')
            if digest.startswith("sha256:") and digest != f"sha256:{received.hexdigest()}":
                detail = f"What {path} sent does not have the digest {digest}."
                fix = "Try again. If it stays so, the service's blob store is damaged."
                raise KilnError("digest_mismatch", detail, fix)
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)
