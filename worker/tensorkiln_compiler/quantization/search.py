"""Finds the fewest layers that must stay in float for an accuracy limit to hold."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.spec import Accuracy

Layer = TypeVar("Layer")
# Neighbours are ranked together in a larger model, since each trial sets a runtime up anew.
_MOST_TRIALS = 64


@dataclass
class Search(Generic[Layer]):
    """Each function takes the layers that are lowered."""

    layers: Sequence[Layer]
    guard: Accuracy
    # How far the outputs move, and the guard's metric: both by simulation.
    distance: Callable[[Sequence[Layer]], float]
    estimate: Callable[[Sequence[Layer]], float]
    # The metric of a real build.
    measure: Callable[[Sequence[Layer]], float]
    # Whether a simulation that is well within the limit needs no build.
    trusts_estimates: bool
    sensitivities: dict[Layer, float] = field(default_factory=dict)

    def run(self) -> list[Layer]:
        """The layers that go back to float. Raises if even one lowered layer is too many."""
        guard, last = self.guard, len(self.layers) - 1
        first = self.estimate(self.layers)
        if self.trusts_estimates and guard.error(first) < guard.error(guard.limit) / 2:
            return []
        if guard.holds(first) and guard.holds(first := self.measure(self.layers)):
            return []
        order = self._ranked()
        count = bisect.bisect_left(
            range(last), True, min(1, last), key=lambda n: guard.holds(self.estimate(order[n:]))
        )
        nearest, step = (first, len(order)), 1
        while not guard.holds(value := self.measure(order[count:])):
            nearest = min(nearest, (value, len(order) - count), key=lambda x: guard.error(x[0]))
            if count == last:
                how = f"with {nearest[1]} of {len(order)} layers lowered"
                raise not_met(guard, nearest[0], how)
            count, step = min(count + step, last), 2 * step
        return order[:count]

    def _ranked(self) -> list[Layer]:
        """The most sensitive first: that which moves the outputs most when it alone is lowered."""
        size = -(-len(self.layers) // _MOST_TRIALS)
        for start in range(0, len(self.layers), size):
            group = self.layers[start : start + size]
            self.sensitivities |= dict.fromkeys(group, self.distance(group))
        return sorted(self.layers, key=self.sensitivities.__getitem__, reverse=True)


def not_met(guard: Accuracy, nearest: float, how: str) -> KilnError:
    return KilnError(
        "accuracy_not_met",
        f"`accuracy` asks for {guard.spell()}, but the nearest was {nearest:.7g}, {how}.",
        "Loosen the limit, give more calibration samples, or choose a higher `precision`.",
    )
