"""A command to paste for each operation of the API, by its id.

Submitting a job sets the shell's $JOB, and claiming one sets $ATTEMPT, for the others to use.
"""

from __future__ import annotations

import json
import shlex
from urllib.parse import quote

_JSON = "-H 'Content-Type: application/json' -d"
_DIGEST = "sha256:$(sha256sum model.onnx | cut -c-64)"
_JOB, _LEASE = "URL/v1/jobs/$JOB", "URL/v1/leases/$JOB/$ATTEMPT"
_CPU = {"name": "example", "arch": "x86_64", "mcpu": "x86-64", "cores": 1}
_WORKER = {"id": "example", "name": "example", "state": "ready", "hardware": {"cpu": _CPU}}
_WORKER_TOOLS = {"lanes": ["build"], "toolchain": {}, "tuning_toolchain": "example"}
_CHECK = {"library": "sha256:HEX", "host": "example", "device": "example", "passed": True}
_LIBRARY_HEX = '"$(sha256sum model.so | cut -c-64)"'
_BEAT = {"number": 1, "steps": [{"stage": "import", "progress": 0.1}]}


def _body(document: object) -> str:
    return f"{_JSON} {shlex.quote(json.dumps(document))}"


_EXAMPLES = {
    "submit_job": 'JOB=$(CURL -F model=@model.onnx -F target=native "URL/v1/jobs" | jq -r .id)',
    "list_jobs": 'CURL "URL/v1/jobs?search=model&limit=10"',
    "get_job": f'CURL "{_JOB}?wait=600"',
    "follow_job": f'CURL -N "{_JOB}/events"',
    "cancel_job": f'CURL -X POST "{_JOB}/cancel"',
    "delete_job": f'CURL -X DELETE "{_JOB}"',
    "compile_model": 'CURL -F model=@model.onnx -F target=native -o model.so "URL/v1/compile"',
    "inspect_model": 'CURL -F model=@model.onnx "URL/v1/inspect"',
    "get_artifact": f'CURL -o model.so "{_JOB}/artifact"',
    "get_report": f'CURL "{_JOB}/report"',
    "get_report_page": f'CURL -o report.html "{_JOB}/report.html"',
    "compare_with_baseline": f'CURL "{_JOB}/speed?baseline=$JOB"',
    "attach_check": f'CURL {_body(_CHECK)} "{_JOB}/checks"'.replace("HEX", f"'{_LIBRARY_HEX}'"),
    "list_checks": f'CURL "{_JOB}/checks"',
    "get_log": f'CURL "{_JOB}/log"',
    "get_calibration": f'CURL -o "calibration-$JOB.npz" "{_JOB}/calibration"',
    "get_inputs": f'CURL -o "inputs-$JOB.npz" "{_JOB}/inputs"',
    "list_files": f'CURL "{_JOB}/files"',
    "get_file": f'CURL -O "{_JOB}/files/model.so"',
    "get_bundle": f'CURL -o bundle.zip "{_JOB}/bundle"',
    "post_blob": 'CURL -X POST -T model.onnx "URL/v1/blobs"',
    "put_blob": f'CURL -T model.onnx "URL/v1/blobs/{_DIGEST}"',
    "check_blob": f'CURL -I "URL/v1/blobs/{_DIGEST}"',
    "list_targets": 'CURL "URL/v1/targets"',
    "resolve_target": f"""CURL {_JSON} '{{"target": "native"}}' "URL/v1/targets/resolve\"""",
    "list_workers": 'CURL "URL/v1/workers"',
    "list_projects": 'CURL "URL/v1/projects"',
    "list_records": 'CURL -o records.json "URL/v1/tuning?target=cuda/sm_90"',
    "list_record_origins": 'CURL "URL/v1/tuning/origins?search=model"',
    "import_records": f'CURL {_JSON} @records.json "URL/v1/tuning"',
    "prune_records": 'CURL -X DELETE "URL/v1/tuning?job=$JOB"',
    "share_records": 'CURL -X POST "URL/v1/tuning/share?job=$JOB"',
    "health": 'CURL "URL/healthz"',
    "readiness": 'CURL "URL/readyz"',
    "metrics": 'CURL "URL/metrics"',
    "register_worker": f'CURL {_body(_WORKER | _WORKER_TOOLS)} "URL/v1/workers/register"',
    "claim_job": f"ATTEMPT=$(CURL {_body({'worker': 'example', 'lane': 'build'})} "
    '"URL/v1/leases/$JOB" | jq .attempt)',
    "fetch_file": f'CURL -o given.onnx "{_LEASE}/files/model"',
    "look_up_records": f'CURL {_body({"kernels": ["4f2a9c1"]})} "{_LEASE}/records"',
    "heartbeat": f'CURL {_body(_BEAT)} "{_LEASE}/heartbeat"',
    "store_result": f'CURL -T model.so "{_LEASE}/blobs/sha256:$(sha256sum model.so | cut -c-64)"',
    "finish_job": f'CURL {_body({"status": "released"})} "{_LEASE}/outcome"',
    "remove_worker": 'CURL -X DELETE "URL/v1/workers/example"',
}


def curl_examples(url: str, *, needs_token: bool) -> dict[str, str]:
    curl = "curl -fsS" + ' -H "Authorization: Bearer $TENSORKILN_TOKEN"' * needs_token
    # The address is made of the request's headers, and goes between a shell's double quotes.
    address = quote(url, safe=":/[]")
    return {
        name: command.replace("CURL", curl).replace('"URL/', f'"{address}/')
        for name, command in _EXAMPLES.items()
    }
