"""The examples in the OpenAPI description. Each is made by its own model, so none can go stale."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from tensorkiln.contract.job import Blob, InspectionRequest, Job, JobRequest
from tensorkiln.contract.problem import Problem
from tensorkiln.contract.report import Inspection
from tensorkiln.contract.spec import Spec

_DIGEST = "sha256:" + "9f86d081884c7d65" * 4
_SPEC = {
    "target": "h100",
    "shapes": {"image": ["batch", 3, 224, 224]},
    "dims": {"batch": {"typical": 8, "max": 32}},
    "precision": "fp16",
    "tuning": {"mode": "tune", "seconds": 120},
}
_MODEL = {"model": _DIGEST, "name": "resnet.onnx"}
_REQUEST = _MODEL | {"spec": _SPEC, "labels": {"commit": "4f2a9c1"}}
_STATE = {"status": "running", "stage": "tune", "progress": 0.4, "created": "2026-01-15T09:30:00Z"}
_EXAMPLES: dict[type[BaseModel], dict[str, Any]] = {
    Spec: _SPEC,
    JobRequest: _REQUEST,
    InspectionRequest: _MODEL,
    Job: {"id": "06486a1f3c2b10a7e41c09d2", "target": "nvidia/nvidia-h100"} | _STATE | _REQUEST,
    Blob: {"digest": _DIGEST, "size": 46_758_048},
    Inspection: {
        "model": {"name": "resnet.onnx", "sha256": _DIGEST[7:], "size": 46_758_048, "nodes": 49},
        "inputs": [{"name": "image", "dtype": "float32", "shape": ["batch", 3, 224, 224]}],
        "outputs": [{"name": "logits", "dtype": "float32", "shape": ["batch", 1000]}],
        "unsupported": [],
    },
    Problem: {
        "title": "Job not found",
        "status": 404,
        "code": "job_not_found",
        "detail": "There is no job 42.",
        "fix": "GET /v1/jobs lists the jobs of your project.",
    },
}


def add_examples(document: dict[str, Any]) -> None:
    for model, fields in _EXAMPLES.items():
        example = model.model_validate(fields).model_dump(mode="json", exclude_unset=True)
        for name, schema in document["components"]["schemas"].items():
            # FastAPI may describe a model twice, as Spec-Input and Spec-Output.
            if name.partition("-")[0] == model.__name__:
                schema["examples"] = [example]
