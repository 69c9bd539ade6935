"""What `tensorkiln verify` found on some host. The service keeps it, and cannot confirm it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tensorkiln.contract.job import Digest, Label

Milliseconds = Annotated[float, Field(ge=0)]
MOST_FINDINGS, LONGEST_FINDING = 20, 500


class HostCheck(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    library: Digest
    host: Label
    device: Label
    passed: bool
    findings: list[Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=LONGEST_FINDING)]] = (
        Field(default_factory=list, max_length=MOST_FINDINGS, description="What did not match")
    )
    median_ms: Milliseconds | None = None
    spread_ms: tuple[Milliseconds, Milliseconds] | None = None


class ReceivedCheck(HostCheck):
    received: datetime
    token: str = Field(description="The id of the token that sent it")
