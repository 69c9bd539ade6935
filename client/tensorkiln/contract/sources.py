"""The files in which a job keeps its kernels' source and its IR, for the report to show."""

from __future__ import annotations

from pydantic import BaseModel, Field

SOURCES = "sources.json"
SOURCES_FORMAT = 1
# Such as ir-3-optimize.txt: the module after that stage.
IR_PREFIX = "ir-"


class Listing(BaseModel):
    language: str
    text: str


class Sources(BaseModel):
    format: int = SOURCES_FORMAT
    kernels: dict[str, Listing] = Field(default_factory=dict)
