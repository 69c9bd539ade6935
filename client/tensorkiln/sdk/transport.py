"""HTTP to a service, for the client and for workers. Every failure becomes a KilnError."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.sdk.calls import Call
from tensorkiln.sdk.errors import UnavailableError, error_from

DEFAULT_URL = "http://127.0.0.1:8000"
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
        # Even then, SSL_CERT_FILE names a private CA.
        "verify": httpx.create_ssl_context(trust_env=True),
    }


def unreachable(url: str, error: httpx.TransportError) -> KilnError:
    detail = f"The service at {url} did not answer ({str(error) or type(error).__name__})."
    fix = "Check the URL, and that `tensorkiln serve` is running there."
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        fix = "Use the host name in its certificate. For a private CA, set SSL_CERT_FILE."
    return UnavailableError("unreachable", detail, fix, status=503)


def refusal(url: str, response: httpx.Response) -> KilnError:
    try:
        return error_from(Problem.model_validate_json(response.read()))
    except ValidationError:
        code, status = "unexpected_answer", response.status_code
        detail = f"{url} answered {status} {response.reason_phrase}."
        fix = "Check that the URL is a TensorKiln service's."
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            code, detail = "too_large", f"A proxy before {url} refused the upload for its size."
            fix = "Have its operator raise that limit. In nginx it is client_max_body_size."
        elif status in (httpx.codes.BAD_GATEWAY, httpx.codes.GATEWAY_TIMEOUT):
            fix = "A proxy there cannot reach the service. Check that it is running."
        return error_from(KilnError(code, detail, fix, status=status).problem)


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

    def open(self, call: Call) -> AbstractContextManager[httpx.Response]:
        options = call.options()
        options["content"] = call.chunks() if call.upload else None
        return self.stream(options.pop("method"), options.pop("url"), **options)

    def send(self, call: Call) -> httpx.Response:
        with self.open(call) as answer:
            if call.download is None:
                answer.read()
            else:
                call.download.begin(answer)
                for chunk in answer.iter_bytes():
                    call.download.write(chunk)
        return answer
