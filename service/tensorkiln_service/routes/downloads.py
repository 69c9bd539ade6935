"""Sends a stored file, whole or in part. Its ETag is its digest."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fastapi import Response
from fastapi.responses import StreamingResponse

from tensorkiln_service import blobs
from tensorkiln_service.routes.context import BINARY, send_file
from tensorkiln_service.state import Service
from tensorkiln_service.storage import S3Storage
from tensorkiln_service.tables import FileRow


def send_download(service: Service, file: FileRow, asked: Mapping[str, str]) -> Response:
    """Honours If-None-Match, Range and If-Range. Starlette does the last two for a file on disk."""
    tag, storage = f'"{file.digest}"', service.blobs.storage
    known = [each.strip().removeprefix("W/") for each in asked.get("if-none-match", "").split(",")]
    if tag in known or "*" in known:
        return Response(status_code=304, headers={"ETag": tag})
    span = _span(asked.get("range", ""), file.size) if asked.get("if-range", tag) == tag else None
    if span is None or not isinstance(storage, S3Storage):
        answer = send_file(service, file)
        answer.headers["Accept-Ranges"] = "bytes"
        return answer
    if not span:
        return Response(status_code=416, headers={"Content-Range": f"bytes */{file.size}"})
    service.blobs.require_intact(file)
    try:
        chunks = storage.read(service.blobs.key(file.project, file.digest), span)
    except FileNotFoundError:
        raise blobs.lost(file) from None
    part = f"bytes {span.start}-{span.stop - 1}/{file.size}"
    headers = {"ETag": tag, "Content-Range": part, "Content-Length": str(len(span))}
    return StreamingResponse(chunks, 206, headers, BINARY)


def _span(header: str, size: int) -> range | None:
    """None unless it is one range: a server may answer any other with the whole file."""
    found = re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", header.strip())
    if found is None or not any(found.groups()):
        return None
    first, last = found.groups()
    return (
        range(size)[int(first) : int(last or size) + 1]
        if first
        else range(size)[max(size - int(last), 0) :]
    )
