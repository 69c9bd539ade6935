"""What the tuner knows of one kernel, and what it should try next."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.records import TuningRecord
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.choice import Option, spaces
from tensorkiln_compiler.schedules.traces import TraceReplay

# MetaSchedule gives up on a kernel after this many trials without a win, and after a quarter of
# them if its best is still this many times slower than another candidate's.
_PATIENCE, _HOPELESS = 128, 3.0
# MetaSchedule spends twenty times as long on each trial of these as on a product, and cannot win.
_MANY_STAGES = ("cpu.winograd", "cpu.attention")


@dataclass(eq=False)
class Search:
    kernel: FusedKernel
    default: Option
    stored: TuningRecord | None
    """An earlier result on this device, which the search goes on from."""
    listed: deque[Option]
    """Untried options of the candidates that can list theirs."""
    best: Option
    seconds: float = math.inf
    default_seconds: float = math.inf
    default_library: Path | None = None
    best_library: Path | None = None
    trials: int = 0
    evolves: bool = True
    batch_times: list[float | None] = field(default_factory=list)
    """What MetaSchedule's last batch took, which it learns from."""
    _trace_seconds: float = math.inf
    _traces_since_win: int = 0

    @classmethod
    def start(
        cls,
        kernel: FusedKernel,
        target: Target,
        default: Option,
        stored: TuningRecord | None,
        only_libraries: bool = False,
    ) -> Search:
        """`only_libraries`: the stored record has settled all the other candidates."""
        # The libraries and the default's whole space. The other candidates are fallbacks for it,
        # and can take seconds for one run.
        found = [option for space in spaces(kernel, backend_for(target)) for option in space]
        options = [option for option in found if option.is_vendor]
        if not only_libraries:
            rivals = {default.source} if default.is_specialized else {default.source, "generic"}
            options += [option for option in found if option.source in rivals]
        if stored:
            options.insert(0, Option(stored.source, stored.settings))
        listed = [o for i, o in enumerate(options) if o != default and o not in options[:i]]
        # MetaSchedule tiles only loops of known length.
        evolves = not kernel.symbols and not only_libraries
        evolves = evolves and default.source not in _MANY_STAGES
        return cls(kernel, default, stored, deque(listed), default, evolves=evolves)

    @property
    def is_measured(self) -> bool:
        return self.default_library is not None

    @property
    def is_open(self) -> bool:
        return self.is_measured and (bool(self.listed) or self.evolves)

    def priority(self, planned: int) -> float:
        """The kernel's part of the model's time, less as trials are spent on it."""
        # MetaSchedule often beats a generic schedule, and seldom one made for the operator.
        promise = 1.0 if self.listed else 0.001 if self.best.is_specialized else 0.5
        return self.seconds * self.kernel.calls * promise / (1 + (self.trials + planned) / 16)

    def note(self, option: Option, seconds: float | None, won: bool) -> None:
        """Counts a trial. `seconds` is None where it failed."""
        self.trials += 1
        if option.source != TraceReplay.source:
            return
        self._trace_seconds = min(self._trace_seconds, seconds or math.inf)
        self._traces_since_win = 0 if won else self._traces_since_win + 1
        behind = self._trace_seconds > _HOPELESS * self.seconds
        if self._traces_since_win >= (_PATIENCE // 4 if behind else _PATIENCE):
            self.evolves = False
