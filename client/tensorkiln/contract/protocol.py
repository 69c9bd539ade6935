"""What workers and the service say to each other."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.job import Digest, Lane, WorkerId
from tensorkiln.contract.limits import Limits
from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.contract.records import RECORD_FORMAT, TuningRecord
from tensorkiln.contract.spec import Spec

LIBRARY = "model.so"
CHECK = "check.bin"
REPORT = "report.json"
_MAX_RECORD_BYTES = 128 << 10
FILE_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"
FileName = Annotated[str, Field(pattern=FILE_NAME_PATTERN)]
KernelKey = Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]
RECORDS = TypeAdapter(list[TuningRecord])


class Welcome(BaseModel):
    """The answer to a worker that registers, which it does again every `interval` seconds."""

    queues: dict[Lane, str]
    interval: float
    local_broker: str | None = Field(description="The broker's URL, if it is a folder")
    stored_paths: list[str] = Field(default_factory=list, description="No job may read these")


class Claim(BaseModel):
    worker: WorkerId
    lane: Lane


class Lease(BaseModel):
    """The right to run a job. Every later call names the attempt, and a newer one voids it."""

    job: str
    attempt: int
    project: str
    name: str
    model: Digest
    inputs: Digest | None
    calibration: Digest | None = None
    spec: Spec
    target: Target
    part: tuple[int, int]
    records: list[TuningRecord] = Field(description="Those of the job in `records_from`")
    limits: Limits
    seconds: float = Field(description="The job's deadline")
    interval: float = Field(description="Between heartbeats")
    inspect: bool = Field(False, description="Only read the model, and build no library")


class LookUp(BaseModel):
    """Asks for the stored records of a job's kernels, for its target and toolchain."""

    kernels: list[KernelKey]


class Step(BaseModel):
    stage: str = Field(pattern=r"^[a-z_]{1,32}$")
    progress: float = Field(ge=0, le=1)
    message: str = Field("", max_length=500)


class Heartbeat(BaseModel):
    """What is new since the last one. Sent again with the same number until it is answered."""

    number: int = Field(ge=1, lt=2**31)
    steps: list[Step] = Field(default_factory=list)
    log: str = ""
    records: list[TuningRecord] = Field(default_factory=list)
    tuning_seconds: float = Field(0, ge=0, allow_inf_nan=False, description="Spent in `tune`")
    tuning_trials: int = Field(0, ge=0, lt=2**31, description="Those behind its records")


class Verdict(BaseModel):
    proceed: bool = Field(description="False once the job is cancelled or given to another")


class Outcome(BaseModel):
    """`interrupted` counts as an attempt and `released` does not; both queue the job again."""

    status: Literal["succeeded", "failed", "interrupted", "released"]
    error: Problem | None = None
    files: dict[FileName, Digest] = Field(default_factory=dict)
    verification: Literal["passed", "graph_only", "not_run", "failed"] | None = None
    kernels: list[str] = Field(default_factory=list, description="The keys that were looked up")
    records_state: str = Field("", pattern=r"^[0-9a-f]{0,64}$")


def deadline_exceeded(stage: str | None) -> KilnError:
    detail = f"The job ran past its deadline during {stage or 'its start'}."
    fix = "Raise TENSORKILN_MAX_JOB_SECONDS. If the job's log shows no progress, report a bug."
    return KilnError("deadline_exceeded", detail, fix, status=504)


def is_storable(record: TuningRecord) -> bool:
    """Whether every store can keep this record and give it back. One that cannot spoils a list."""
    keys = (record.target, record.toolchain, record.device, record.kernel)
    if not all(key.isprintable() and 0 < len(key.encode()) <= 200 for key in keys):
        return False
    try:
        text = record.model_dump_json()
        is_whole = TuningRecord.model_validate_json(text) == record
    except ValueError:
        return False
    return is_whole and record.format == RECORD_FORMAT and len(text) <= _MAX_RECORD_BYTES


def best_records(records: Iterable[TuningRecord]) -> list[TuningRecord]:
    """The record that a store would keep for each target, toolchain, device and kernel."""
    best: dict[tuple[str, ...], TuningRecord] = {}
    for record in records:
        key = (record.target, record.toolchain, record.device, record.kernel)
        if key not in best or record.supersedes(best[key]):
            best[key] = record
    return list(best.values())


def records_state(records: Iterable[TuningRecord], kernels: Collection[str]) -> str:
    """A digest that changes when the records would choose differently for these kernels."""
    wanted = set(kernels)
    choices = sorted(
        json.dumps([record.kernel, record.device, record.source, record.settings], sort_keys=True)
        for record in best_records(record for record in records if record.kernel in wanted)
    )
    return hashlib.sha256("\n".join(choices).encode()).hexdigest()
