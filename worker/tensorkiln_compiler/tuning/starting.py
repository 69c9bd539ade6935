"""The tuning records that come with the compiler, so that a first build is already tuned."""

from __future__ import annotations

from pathlib import Path

from pydantic import TypeAdapter

from tensorkiln.contract.records import TuningRecord
from tensorkiln_compiler.request import Request

_FOLDER = Path(__file__).parent / "starting_records"


def starting_records(target_key: str) -> list[TuningRecord]:
    """From the file named after a target's key: cuda-sm_90.json for cuda/sm_90."""
    files = {path.stem: path for path in _FOLDER.glob("*.json")}
    path = files.get(target_key.replace("/", "-"))
    return TypeAdapter(list[TuningRecord]).validate_json(path.read_bytes()) if path else []


def with_starting_records(request: Request) -> Request:
    if request.spec.tuning.mode == "off":
        return request
    records = overridden(starting_records(request.target.key), request.records)
    return request.model_copy(update={"records": records})


def overridden(earlier: list[TuningRecord], later: list[TuningRecord]) -> list[TuningRecord]:
    """Both lists, less what the later replaces: the service's own record goes before ours."""
    taken = {(record.device, record.kernel) for record in later}
    return [record for record in earlier if (record.device, record.kernel) not in taken] + later
