"""A target while it is being completed."""

from __future__ import annotations

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.problem import Diagnostic, KilnError

Config = dict[str, Any]
Part = TypeVar("Part", bound=BaseModel)


@dataclass
class Draft:
    config: Config
    fleet: Sequence[Hardware]
    name: str = ""
    key: str = ""
    limits: dict[str, int | float] = field(default_factory=dict)
    architectures: list[str] = field(default_factory=list)
    repairs: list[Diagnostic] = field(default_factory=list)

    def repair(
        self, code: str, message: str, fix: str = "", severity: Literal["info", "warning"] = "info"
    ) -> None:
        self.repairs.append(
            Diagnostic(code=code, severity=severity, stage="target", message=message, fix=fix)
        )

    def fill_limits(self, limits: dict[str, int], *, announce: bool) -> None:
        """Without these, TVM's schedule rules throw or assume limits that the device lacks."""
        config = self.config
        if "max_num_threads" in config and "max_threads_per_block" not in config:
            config["max_threads_per_block"] = config["max_num_threads"]
        missing = {name: value for name, value in limits.items() if name not in config}
        config.update(missing)
        config.setdefault("max_num_threads", config["max_threads_per_block"])
        if missing and announce:
            added = ", ".join(f"{name}={value}" for name, value in missing.items())
            self.repair("target_limits_added", f"The target lacked limits, so it got {added}.")

    def cap_limits(self, limits: dict[str, int]) -> None:
        for name, most in limits.items():
            given = self.config[name]
            if given > most or (name == "thread_warp_size" and given != most):
                self.config[name] = most
                self.repair(
                    "target_limit_corrected",
                    f"{name}={given} is not what generated kernels can use, so it became {most}.",
                    f"Leave {name} out.",
                )


@cache
def tvm_facts() -> dict[str, dict[str, Any]]:
    """TVM's tags and options and LLVM's CPUs, as scripts/write_tvm_facts.py recorded them."""
    return dict(json.loads(Path(__file__).with_name("tvm_facts.json").read_text()))


def commonest(parts: Iterable[Part]) -> Part | None:
    """The same answer whatever order the workers joined in."""
    listed = list(parts)
    counts = Counter(part.model_dump_json() for part in listed)
    return min(
        listed,
        key=lambda part: (-counts[part.model_dump_json()], part.model_dump_json()),
        default=None,
    )


def suggest(given: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(given, sorted(known), 3, 0.4)
    return f"The nearest are {', '.join(nearest)}. " if nearest else ""


def invalid(detail: str, fix: str) -> KilnError:
    return KilnError("invalid_target", detail, fix)
