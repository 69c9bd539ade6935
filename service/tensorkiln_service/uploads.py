"""Streams request bodies to disk, in flat memory."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from anyio import to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tensorkiln.contract.job import MOST_SETS
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.blobs import Upload
from tensorkiln_service.guard import MAX_JSON_BYTES, declared_size
from tensorkiln_service.jobs.retention import make_room
from tensorkiln_service.state import Service
from tensorkiln_service.storage import CHUNK_BYTES

_FILES = ("model", "inputs", "calibration")
_TEXTS = ("spec", "target", "model_url", "label", "webhook")
_MAX_HEADER_BYTES = 8 << 10
# Each is an open file until the form has been read.
_MAX_MODEL_FILES = 256


def malformed(detail: str) -> KilnError:
    fix = "Send `model`, then `spec` or `target`, and optionally `inputs`, for example with"
    fix += " curl -F model=@model.onnx -F target=native."
    return KilnError("invalid_request", detail, fix)


async def _batches(request: Request) -> AsyncIterator[bytes]:
    batch = bytearray()
    async for chunk in request.stream():
        batch += chunk
        if len(batch) >= CHUNK_BYTES:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)


async def _pour(request: Request, write: Callable[[bytes], object]) -> None:
    async for batch in _batches(request):
        await to_thread.run_sync(write, batch)


def store(service: Service, project: str, upload: Upload, *, within_quota: bool = True) -> None:
    if service.blobs.size(project, upload.digest) is None:
        if within_quota:
            make_room(service, upload.size)
        service.blobs.keep(project, upload)


async def receive_blob(
    service: Service, request: Request, project: str, digest: str, *, within_quota: bool = True
) -> tuple[int, bool]:
    """The blob's size, and whether it is new. The body of one that is stored is not read."""
    if (size := await to_thread.run_sync(service.blobs.size, project, digest)) is not None:
        return size, False
    if within_quota:
        await to_thread.run_sync(make_room, service, declared_size(request.headers))
    with closing(service.blobs.begin()) as upload:
        await _pour(request, upload.write)
        if upload.digest != digest:
            detail = f"The {upload.size:,} bytes received have the digest {upload.digest}."
            raise KilnError("digest_mismatch", detail, "Send the whole file under its own digest.")
        await to_thread.run_sync(lambda: store(service, project, upload, within_quota=within_quota))
        return upload.size, True


async def receive_unnamed_blob(service: Service, request: Request, project: str) -> Upload:
    with closing(service.blobs.begin()) as upload:
        await _pour(request, upload.write)
        await to_thread.run_sync(store, service, project, upload)
        return upload


@dataclass
class Form:
    # By file name: the model, and the files in which it keeps its weights.
    models: dict[str, Upload] = field(default_factory=dict)
    inputs: list[tuple[str, Upload]] = field(default_factory=list)
    calibration: tuple[str, Upload] | None = None
    texts: dict[str, bytearray] = field(default_factory=dict)


class _FormReader:
    """Starlette's reader spools files to /tmp, from where they would be read and written again."""

    def __init__(self, begin_upload: Callable[[], Upload]) -> None:
        self.form, self.complete = Form(), False
        self._begin_upload = begin_upload
        self._headers = bytearray()  # A line for each, its value straight after its name.
        self._name = ""
        self._upload: Upload | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": lambda: setattr(self, "complete", True),
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_HEADER_BYTES:
            raise malformed("A form field's headers are too long.")

    def _on_part(self) -> None:
        wanted, options = b"content-disposition", {}
        for line in bytes(self._headers).split(b"\n"):
            if line.lower().startswith(wanted):
                options = parse_options_header(line[len(wanted) :])[1]
        self._name = name = options.get(b"name", b"").decode(errors="replace")
        self._upload = None
        if name == "label" and name in self.form.texts:
            self.form.texts[name] += b"\n"
            return
        if name in self.form.texts or (name == "calibration" and self.form.calibration):
            raise malformed(f"The form has {name!r} twice.")
        if name in _FILES:
            if b"filename" not in options and b"content-type" not in self._headers.lower():
                raise malformed(f"The form's {name!r} is text, not a file (with curl, write @).")
            self._on_file(options.get(b"filename", b"").decode(errors="replace"))
        elif name in _TEXTS:
            self.form.texts[name] = bytearray()
        else:
            raise malformed(f"The form has an unknown field {name[:80]!r}.")

    def _on_file(self, file_name: str) -> None:
        form, self._upload = self.form, self._begin_upload()
        if self._name == "inputs":
            if len(form.inputs) == MOST_SETS:
                raise malformed(f"The form has over {MOST_SETS} `inputs` files.")
            form.inputs.append((file_name, self._upload))
        elif self._name == "calibration":
            form.calibration = file_name, self._upload
        elif file_name in form.models:
            raise malformed(f"The form has the file {file_name[:80]!r} twice.")
        elif len(form.models) == _MAX_MODEL_FILES:
            detail = f"The form has over {_MAX_MODEL_FILES} `model` files."
            raise KilnError("too_large", detail, "Send them as one zip or tar file.", status=413)
        else:
            form.models[file_name] = self._upload

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._upload:
            self._upload.write(data[start:end])
            return
        self.form.texts[self._name] += data[start:end]
        if len(self.form.texts[self._name]) > MAX_JSON_BYTES:
            detail = f"The form's {self._name!r} is over the limit of {MAX_JSON_BYTES:,} bytes."
            raise KilnError("too_large", detail, "Send a shorter one.", status=413)


async def receive_form(service: Service, request: Request, cleanup: ExitStack) -> Form:
    """The form's files are staged until `cleanup` closes."""
    reader = _FormReader(lambda: cleanup.enter_context(closing(service.blobs.begin())))
    boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
    if not boundary:
        raise malformed("The Content-Type header names no boundary.")
    try:
        await _pour(request, reader.parser(boundary).write)
    except FormParserError as error:
        raise malformed(f"The body is not a multipart form: {error}.") from None
    if not reader.complete:
        raise malformed("The form is cut off.")
    return reader.form
