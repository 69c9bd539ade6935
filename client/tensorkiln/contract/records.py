"""Tuning records: the fastest known way to run one kernel on one device."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from tensorkiln.contract.record_settings import CANDIDATES, REVISION, fault_in

RECORD_FORMAT = 1


class TuningRecord(BaseModel):
    """A store keeps one record for each (target, toolchain, device, kernel)."""

    format: int = RECORD_FORMAT
    target: str = Field(description="The target's key")
    toolchain: str = Field(description="Changes when old settings would mean something else")
    device: str = Field(description="The hardware that was timed")
    kernel: str = Field(description="A digest of the kernel's structure, shapes and types")
    name: str = Field(description="What the kernel was called in the model that was tuned")
    source: str = Field(description="The candidate that won")
    settings: dict[str, Any] = Field(default_factory=dict)
    seconds: FiniteFloat = Field(gt=0, description="One run of the winner")
    default_seconds: FiniteFloat = Field(gt=0, description="One run of the untuned choice")
    trials: int = Field(0, description="Spent on this kernel so far")
    budget: FiniteFloat = Field(
        0, description="`Tuning.effort` of the last job that ran to its end; 0 if none has"
    )
    model: str = Field("", description="The name of the model that was tuned")
    shapes: str = Field("", description="The kernel's operands and result, for people to read")

    def fault(self) -> str | None:
        """What is wrong with its settings. Another revision may have candidates of its own."""
        is_known = self.source in CANDIDATES or self.toolchain.endswith(REVISION)
        return fault_in(self.source, self.settings) if is_known else None

    def supersedes(self, other: TuningRecord) -> bool:
        mine = (bool(self.fault()), self.seconds, -self.trials, -self.budget)
        return mine < (bool(other.fault()), other.seconds, -other.trials, -other.budget)
