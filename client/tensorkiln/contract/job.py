"""Jobs and workers, as the API shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.problem import Problem
from tensorkiln.contract.spec import Spec, Strict

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")
# Of sample inputs, in one job.
MOST_SETS = 16
DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
WorkerId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
LABEL_PATTERN = r"^[^\x00-\x1f]{1,200}$"
Label = Annotated[str, Field(pattern=LABEL_PATTERN)]
# A worker has one slot in each of its lanes, so a short build never waits behind tuning.
Lane = Literal["build", "tune"]


LABEL_KEY = r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}"
Labels = Annotated[
    dict[
        Annotated[str, Field(pattern=f"^{LABEL_KEY}$")],
        Annotated[str, Field(pattern=r"^[^\x00-\x1f]{0,200}$")],
    ],
    Field(max_length=32),
]
Url = Annotated[str, Field(pattern=r"^[a-z0-9]+://[^\x00-\x20]+$", max_length=4096)]


class InspectionRequest(Strict):
    """A model that is stored as a blob, or that the service can fetch."""

    model: Digest | None = None
    model_data: dict[Annotated[str, Field(max_length=255)], Digest] = Field(
        default_factory=dict,
        description="The files in which an ONNX model keeps its weights, by its names for them",
    )
    model_url: Url | None = Field(None, description="http, https or s3, under an allowed prefix")
    name: str = Field("model", max_length=255, description="The model's file name, for reports")

    @model_validator(mode="after")
    def _check_one_model(self) -> Self:
        if (self.model is None) == (self.model_url is None):
            raise ValueError("give either `model`, a digest, or `model_url`")
        if self.model_data and self.model_url:
            raise ValueError("`model_data` goes with `model`. Name an archive in `model_url`")
        return self


class JobRequest(InspectionRequest):
    """A job whose files are stored as blobs, or whose model the service can fetch."""

    spec: Spec
    inputs: Digest | None = None
    more_inputs: list[Digest] = Field(
        default_factory=list,
        max_length=MOST_SETS - 1,
        description="Further sets of sample inputs. The job's `inputs` is then a tar file of all",
    )
    calibration: Digest | None = Field(
        None, description="An .npz file whose arrays hold many samples along their first axis"
    )
    labels: Labels = Field(default_factory=dict, description="To find the job by")
    webhook: Url | None = Field(None, description="Is told when the job ends")


class Webhook(BaseModel):
    url: str
    status: Literal["pending", "delivered", "abandoned"] = "pending"
    attempts: int = 0
    last_answer: str = ""


class Job(BaseModel):
    id: str
    status: Status
    stage: str | None = None
    progress: float = Field(0, description="From 0 to 1")
    message: str = ""
    cached: bool = Field(False, description="Answered with another job's build")
    error: Problem | None = None
    waiting: Problem | None = Field(None, description="Why no worker can take a queued job")
    waits_for: str | None = Field(None, description="What a queued job waits for, in words")
    project: str = "default"
    name: str
    model: Digest
    inputs: Digest | None = None
    calibration: Digest | None = None
    spec: Spec
    labels: dict[str, str] = Field(default_factory=dict)
    webhook: Webhook | None = None
    target: str = Field(description="The resolved target's name")
    verification: str | None = Field(None, description="The report's `verification.status`")
    attempts: int = 0
    worker: str | None = None
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None

    @property
    def done(self) -> bool:
        return self.status not in ACTIVE


class JobEvent(BaseModel):
    """One step of a job. The last event of every job has a final status."""

    time: datetime
    status: Status
    stage: str | None = None
    progress: float = 0
    message: str = ""
    error: Problem | None = None


class Blob(BaseModel):
    digest: Digest
    size: int


class StoredFile(Blob):
    name: str


class Worker(BaseModel):
    id: WorkerId
    name: Label
    state: Literal["starting", "ready", "draining"]
    hardware: Hardware
    lanes: list[Lane]
    toolchain: dict[str, str]
    tuning_toolchain: Label
    sandbox: str | None = Field(None, description="The confinement that its jobs were seen to get")
    own_files_only: bool = Field(
        False, description="It is unconfined, so takes only the jobs of the command that started it"
    )


class WorkerStatus(Worker):
    seen: datetime
    running: int = Field(description="Jobs in hand")
    busy_lanes: list[Lane] = Field(default_factory=list)
    in_touch: bool = Field(True, description="False once a registration is overdue")
