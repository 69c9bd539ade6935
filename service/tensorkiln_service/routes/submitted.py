"""The body of a submission, as a form or as JSON."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from anyio import to_thread
from fastapi import Request
from pydantic import TypeAdapter, ValidationError

from tensorkiln.contract.job import JobRequest
from tensorkiln.contract.problem import invalid, validated
from tensorkiln.contract.spec import Spec
from tensorkiln.files.reading import decode_text
from tensorkiln_service import model_data, uploads
from tensorkiln_service.guard import is_multipart
from tensorkiln_service.jobs import submission
from tensorkiln_service.state import Service

_OBJECT = TypeAdapter(dict[str, Any])
_FILE = {"type": "string", "format": "binary"}
MODEL_FILES = _FILE | {
    "description": "ONNX or .pt2, recognised by content. Repeat it for each file in which an ONNX "
    "model keeps its weights"
}
_TARGET = Spec.model_fields["target"].description
_FORM = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "model": MODEL_FILES,
        "spec": {"type": "string", "description": "A Spec, as JSON"},
        "target": {
            "type": "string",
            "description": f"Short for a spec with only this. {_TARGET}",
        },
        "inputs": _FILE
        | {"description": "An .npz file, for verification and timing. May be repeated"},
        "calibration": _FILE | {"description": JobRequest.model_fields["calibration"].description},
        "model_url": {"type": "string", "description": "In place of `model`: where to fetch it"},
        "label": {"type": "string", "description": "KEY=VALUE. It may be repeated"},
        "webhook": {"type": "string", "description": "A URL that is told when the job ends"},
    },
}
_SUBMISSION = {
    "multipart/form-data": {"schema": _FORM},
    "application/json": {"schema": {"$ref": "#/components/schemas/JobRequest"}},
}
SUBMISSION_BODY = {"requestBody": {"required": True, "content": _SUBMISSION}}


async def receive_request(service: Service, request: Request, project: str) -> JobRequest:
    """Its files are stored by then, and a model of several files is one blob."""
    if is_multipart(request.headers):
        with ExitStack() as cleanup:
            form = await uploads.receive_form(service, request, cleanup)
            return await to_thread.run_sync(_store_form, service, project, form)
    if not (body := await request.body()).lstrip().startswith(b"{"):
        raise uploads.malformed("The body is neither a multipart form nor a JSON object.")
    asked = validated(JobRequest, json_object(body))
    if asked.model_data:
        asked.model = await to_thread.run_sync(model_data.joined, service, project, asked)
        asked.model_data = {}
    if asked.more_inputs:
        sets = [*filter(None, [asked.inputs]), *asked.more_inputs]
        asked.inputs = await to_thread.run_sync(model_data.joined_inputs, service, project, sets)
        asked.more_inputs = []
    return asked


def json_object(text: str | bytes | bytearray, *within: str) -> dict[str, Any]:
    try:
        return _OBJECT.validate_json(text)
    except ValidationError as error:
        raise invalid(error.errors(), within) from None


def _spec_of(form: uploads.Form) -> Spec:
    # With curl, either may be the content of a file.
    spec, target = (
        decode_text(bytes(form.texts.get(n, b"")), n).strip() for n in ("spec", "target")
    )
    if not spec and not target:
        raise uploads.malformed("The form has neither `spec` nor `target`.")
    fields = json_object(spec, "spec") if spec else {}
    if target.startswith("{"):
        fields.setdefault("target", json_object(target, "spec", "target"))
    elif target:
        fields.setdefault("target", target)
    return validated(Spec, fields, "spec")


def _store_form(service: Service, project: str, form: uploads.Form) -> JobRequest:
    if not form.models and "model_url" not in form.texts:
        raise uploads.malformed("The form has no `model`.")
    fields: dict[str, Any] = {"spec": _spec_of(form)}
    submission.check_spec(service, fields["spec"])
    if form.models:
        fields["model"], fields["name"] = model_data.store_model(service, project, form)
    # A browser sends an empty part for a file that was not chosen.
    if sets := [upload for name, upload in form.inputs if upload.size or name]:
        for upload in sets:
            uploads.store(service, project, upload)
        fields["inputs"] = model_data.joined_inputs(service, project, [x.digest for x in sets])
    if form.calibration and (form.calibration[0] or form.calibration[1].size):
        uploads.store(service, project, form.calibration[1])
        fields["calibration"] = form.calibration[1].digest
    texts = {name: text.decode(errors="replace") for name, text in form.texts.items()}
    labels = dict(line.partition("=")[::2] for line in texts.get("label", "").split("\n") if line)
    urls = {name: texts[name].strip() for name in ("model_url", "webhook") if texts.get(name)}
    return validated(JobRequest, fields | urls | {"labels": labels})
