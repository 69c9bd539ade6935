"""Joins a model with its weights files, or several sets of inputs, into the blob that a job has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

from tensorkiln.contract.job import InspectionRequest
from tensorkiln.contract.problem import KilnError
from tensorkiln.files.external_data import is_plain_name
from tensorkiln.files.model_archive import layout, layout_of_sets
from tensorkiln_service import uploads
from tensorkiln_service.blobs import missing
from tensorkiln_service.state import Service

_Read = Callable[[], Iterator[bytes]]
# How to read a file, and its size.
_File = tuple[_Read, int]


def store_model(service: Service, project: str, form: uploads.Form) -> tuple[str, str]:
    """The digest and the name. Of several files, the one called *.onnx is the model."""
    if not form.models:
        raise uploads.malformed("The form has no `model`.")
    if len(form.models) == 1:
        ((name, upload),) = form.models.items()
        uploads.store(service, project, upload)
        return upload.digest, name[-255:]
    graphs = [name for name in form.models if name.lower().endswith(".onnx")]
    if len(graphs) != 1:
        detail = f"Of the form's {len(form.models)} `model` files, {len(graphs)} end in .onnx."
        fix = "Send one .onnx file, and the files in which it keeps its weights."
        raise KilnError("invalid_request", detail, fix)
    files: dict[str, _File] = {name: (each.read, each.size) for name, each in form.models.items()}
    return _join(service, project, files.pop(graphs[0]), files), graphs[0][-255:]


def joined(service: Service, project: str, request: InspectionRequest) -> str:
    """The digest of the whole model that a request names as stored blobs."""
    assert request.model
    if not request.model_data:
        return request.model
    data = {x: _stored(service, project, x, digest) for x, digest in request.model_data.items()}
    return _join(service, project, _stored(service, project, "model", request.model), data)


def joined_inputs(service: Service, project: str, digests: Sequence[str]) -> str:
    if len(digests) == 1:
        return digests[0]
    sets = [_stored(service, project, "inputs", digest) for digest in digests]
    return _store(service, project, "sample inputs", sets, layout_of_sets(sets))


def _stored(service: Service, project: str, name: str, digest: str) -> _File:
    if (size := service.blobs.size(project, digest)) is None:
        raise missing(name, digest)
    return partial(service.blobs.storage.read, service.blobs.key(project, digest)), size


def _join(service: Service, project: str, model: _File, data: Mapping[str, _File]) -> str:
    if unsafe := [name for name in data if not is_plain_name(name)]:
        detail = f"The file name {unsafe[0][:200]!r} is empty, or leads out of the model's folder."
        raise KilnError("unsafe_path", detail, "Use the name that the model gives that file.")
    return _store(service, project, "model's files", [model, *data.values()], layout(model, data))


def _store(
    service: Service, project: str, what: str, files: list[_File], pieces: Iterator[bytes | _Read]
) -> str:
    size = sum(size for _, size in files)
    if size > (most := service.settings.max_upload_bytes):
        detail = f"The {what} have {size:,} bytes, over the limit of {most:,}."
        fix = "Send less, or raise TENSORKILN_MAX_UPLOAD_BYTES."
        raise KilnError("too_large", detail, fix, status=413)
    with closing(service.blobs.begin()) as upload:
        for piece in pieces:
            for chunk in [piece] if isinstance(piece, bytes) else piece():
                upload.write(chunk)
        uploads.store(service, project, upload)
        return upload.digest
