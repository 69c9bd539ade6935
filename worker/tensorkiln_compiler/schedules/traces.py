"""Schedules that MetaSchedule found, replayed from their traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.blocks import new_schedule
from tensorkiln_compiler.schedules.candidate import Settings


class TraceReplay:
    source = "metaschedule"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        """Too large to list: `tuning/evolution.py` searches it."""
        return []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        schedule = new_schedule(kernel.func)
        s_tir.Trace.apply_json_to_schedule(settings["trace"], schedule)
        return schedule.mod["main"]


def trace_settings(schedule: s_tir.Schedule) -> Settings:
    return {"trace": _plain(schedule.trace.as_json())}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value
