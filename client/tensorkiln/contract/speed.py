"""What calls' times amount to, and when two builds' times may be compared."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from tensorkiln.contract.report import Latency, Report

_REFRESH = 'Build it again with "cache": "refresh".'


class SpeedVerdict(BaseModel):
    """Of a build beside a baseline."""

    outcome: Literal["faster", "slower", "alike", "unknown"]
    ratio: float | None = Field(None, description="Its median over the baseline's")
    reason: str


def latency_of(seconds: Sequence[float], device: str) -> Latency:
    times = sorted(round(each * 1e3, 4) for each in seconds)
    margin = len(times) // 10
    return Latency(
        median_ms=round(statistics.median(times), 4),
        min_ms=times[0],
        spread_ms=(times[margin], times[-1 - margin]),
        runs=len(times),
        device=device,
    )


def compare_speed(baseline: Report, build: Report) -> SpeedVerdict:
    """A verdict needs the same work on the same device, and spreads that do not overlap."""
    old, new = baseline.latency, build.latency
    obstacle = _other_work(baseline, build) if old and new else None
    if obstacle := obstacle or _untrusted("The baseline", old) or _untrusted("The build", new):
        return SpeedVerdict(outcome="unknown", reason=obstacle)
    assert old and new and old.spread_ms and new.spread_ms
    ratio, figures = new.median_ms / old.median_ms, f"{new.spell()} against {old.spell()}"
    drift = _drift(baseline, build)
    if new.spread_ms[0] > old.spread_ms[1] * max(drift, 1):
        reason = f"It is {ratio:.3g} times as slow: {figures}."
        return SpeedVerdict(outcome="slower", ratio=ratio, reason=reason)
    if new.spread_ms[1] < old.spread_ms[0] * min(drift, 1):
        reason = f"It is {1 / ratio:.3g} times as fast: {figures}."
        return SpeedVerdict(outcome="faster", ratio=ratio, reason=reason)
    overlap = new.spread_ms[0] <= old.spread_ms[1] and old.spread_ms[0] <= new.spread_ms[1]
    cause = "the spreads overlap" if overlap else "the original's time has moved as far"
    reason = f"No difference was measured, as {cause}: {figures}."
    return SpeedVerdict(outcome="alike", ratio=ratio, reason=reason)


def _drift(baseline: Report, build: Report) -> float:
    """How much slower the CPU itself has become, by the time of the same original on it."""
    old, new = (each.latency and each.latency.reference_ms for each in (baseline, build))
    is_yardstick = build.target.is_cpu and build.model.sha256 == baseline.model.sha256
    return new / old if is_yardstick and old and new else 1


def _untrusted(side: str, latency: Latency | None) -> str | None:
    if latency is None or not latency.median_ms:
        return f"{side} was not timed."
    if latency.spread_ms is None:
        return f"{side} has a time with no spread. {_REFRESH}"
    return f"{side} has an unreliable time. {_REFRESH}" if latency.unreliable else None


def _other_work(baseline: Report, build: Report) -> str | None:
    old, new = baseline.latency, build.latency
    assert old and new
    if old.device != new.device:
        return f"They were timed on different devices: {old.device} and {new.device}."
    if (before := _timed_shapes(baseline)) != (now := _timed_shapes(build)):
        return f"They were timed at different sizes: {before} and {now}."
    if (old.depends_on_data or new.depends_on_data) and old.inputs != new.inputs:
        return "The work depends on the data, and they were timed on different inputs."
    return None


def _timed_shapes(report: Report) -> str:
    sizes = report.latency.dims if report.latency else {}
    shapes = (each.shape or () for each in (report.signature.inputs if report.signature else ()))
    return ", ".join(str([sizes.get(str(size), size) for size in shape]) for shape in shapes)
