"""Tells a kernel's time from a disturbance, by timing it until the best two agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln_compiler.tuning.remote import RemoteError

_MOST_APART, _MOST_TURNS = 1.25, 6


class Disturbed(RemoteError):
    pass


def steady_times(
    sides: Sequence[Callable[[], float]],
    is_settled: Callable[[list[list[float]]], bool] = lambda times: False,
) -> list[list[float]]:
    """Takes turns, and gives each side's best two times, or fewer if `is_settled` ends it early."""
    best: list[list[float]] = [[] for _ in sides]
    for _ in range(_MOST_TURNS):
        best = [sorted([*times, side()])[:2] for times, side in zip(best, sides, strict=True)]
        if is_settled(best) or all(len(x) == 2 and x[1] <= _MOST_APART * x[0] for x in best):
            return best
    raise Disturbed("was disturbed")
