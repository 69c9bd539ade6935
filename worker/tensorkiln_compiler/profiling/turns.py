"""Times several runtimes in turns, so that a change in the machine's load reaches each of them."""

from __future__ import annotations

import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

# Takes a budget in seconds, and gives the seconds of each call that it made.
Side = Callable[[float], list[float]]

_TURNS, _TURN_SECONDS = 3, 0.1
# Of the slowest turn's median over the fastest's, and of the upper quartile over the lower.
_MOST_DRIFT, _MOST_SCATTER = 1.25, 1.5
# On two cores, an idle machine gave up to 80 a second, and one with a busy loop over 400.
_MOST_PREEMPTIONS_A_SECOND, _CHANCE_PREEMPTIONS = 200, 2
_NAP_SECONDS, _MOST_NAPS = 0.004, 50


@dataclass
class Timing:
    turns: list[list[float]] = field(default_factory=list)
    preemptions: int = 0

    @property
    def times(self) -> list[float]:
        return [each for turn in self.turns for each in turn]

    @property
    def is_disturbed(self) -> bool:
        times, medians = sorted(self.times), list(map(statistics.median, self.turns))
        quarter = len(times) // 4
        return (
            max(medians) > _MOST_DRIFT * min(medians)
            or times[-1 - quarter] > _MOST_SCATTER * times[quarter]
            or self.preemptions > _CHANCE_PREEMPTIONS + _MOST_PREEMPTIONS_A_SECOND * sum(times)
        )


def time_in_turns(sides: Sequence[Side]) -> list[Timing]:
    """Starts again once if the first side is disturbed."""
    timings = _take_turns(sides)
    return _take_turns(sides) if timings[0].is_disturbed else timings


def _take_turns(sides: Sequence[Side]) -> list[Timing]:
    timings = [Timing() for _ in sides]
    for _ in range(_TURNS):
        for side, timing in zip(sides, timings, strict=True):
            wait_for_own_threads()
            before = _preemptions()
            timing.turns.append(side(_TURN_SECONDS))
            timing.preemptions += _preemptions() - before
    return timings


def wait_for_own_threads() -> None:
    """A runtime's threads spin for a while after its last call."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 4:
            return


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
