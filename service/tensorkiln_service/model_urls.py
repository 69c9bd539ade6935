"""Fetches a model that a request names by URL, from under the prefixes that the operator allows."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from urllib.parse import unquote

import httpx

from tensorkiln.contract.problem import KilnError
from tensorkiln_service import uploads
from tensorkiln_service.settings import Settings, is_loopback
from tensorkiln_service.state import Service
from tensorkiln_service.storage import CHUNK_BYTES, S3Storage

_MAX_REDIRECTS = 5


def fetch(service: Service, project: str, url: str) -> tuple[str, str]:
    """Stores the file as a blob. Returns its digest and its name."""
    settings = service.settings
    address = _allowed(settings, url)
    chunks = (
        _from_bucket(settings, address) if address.scheme == "s3" else _from_web(settings, address)
    )
    deadline = time.monotonic() + settings.max_job_seconds
    with closing(service.blobs.begin()) as upload:
        for chunk in chunks:
            upload.write(chunk)
            if upload.size > settings.max_upload_bytes:
                detail = f"The model is over the limit of {settings.max_upload_bytes:,} bytes."
                raise KilnError(
                    "too_large", detail, "Raise TENSORKILN_MAX_UPLOAD_BYTES.", status=413
                )
            if time.monotonic() > deadline:
                raise _failed(address, "it took longer than TENSORKILN_MAX_JOB_SECONDS")
        uploads.store(service, project, upload)
    return upload.digest, address.path.rpartition("/")[2][-255:]


def _allowed(settings: Settings, url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        # The other server may decode the path again, or take a backslash or `..;` for a step up.
        steps = unquote(address.path).replace("\\", "/").split("/")
        is_plain = not address.userinfo and all(step.split(";")[0] != ".." for step in steps)
        for prefix in map(httpx.URL, settings.model_url_prefixes.split()):
            same_server = (prefix.scheme, prefix.netloc) == (address.scheme, address.netloc)
            if is_plain and same_server and address.path.startswith(prefix.path.rstrip("/") + "/"):
                return address
    detail = f"{url.partition('?')[0][:200]!r} is not under a prefix that this service may read."
    fix = "Upload the file, or ask the operator to extend TENSORKILN_MODEL_URL_PREFIXES."
    raise KilnError("model_url_not_allowed", detail, fix)


def _from_web(settings: Settings, address: httpx.URL) -> Iterator[bytes]:
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            by_proxy = not is_loopback(address.host)
            with httpx.stream("GET", address, timeout=60, trust_env=by_proxy) as answer:
                if answer.is_success:
                    yield from answer.iter_bytes(CHUNK_BYTES)
                    return
                if answer.next_request is None:
                    raise _failed(address, f"its server answered {answer.status_code}")
                address = _allowed(settings, str(answer.next_request.url))
    except httpx.HTTPError as error:
        raise _failed(address, str(error) or type(error).__name__) from None
    raise _failed(address, "it redirects too often")


def _from_bucket(settings: Settings, address: httpx.URL) -> Iterator[bytes]:
    from obstore.exceptions import BaseError

    try:
        bucket = S3Storage(f"s3://{address.host}", settings.store_timeout_seconds)
        yield from bucket.read(address.path.lstrip("/"))
    except FileNotFoundError:
        raise _failed(address, "the bucket has no such object") from None
    except (KilnError, BaseError, ValueError, OSError):
        raise _failed(address, "the bucket refused the service, or cannot be reached") from None


def _failed(address: httpx.URL, cause: str) -> KilnError:
    # Without the query, which may be a signature.
    detail = f"Cannot fetch {address.copy_with(query=None)}: {cause}."
    return KilnError("model_url_failed", detail, "Check the address, or upload the file.")
