"""Chooses the sizes of a model's symbols at which a library is compared."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tensorkiln_compiler.frontends.model import ImportedModel
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.verify.cost import Cost, Estimator

Sizes = dict[str, int]

LIMIT = Cost(values=2**24, operations=1e11)
_MOST_RUNS, _MOST_ATTEMPTS = 16, 48
# The estimate knows nothing of loops. So the largest size is reached in steps, each with this
# many times the cost of the last, and no step follows one that took longer than this.
_STEP, _STEP_SECONDS = 16, 5.0
# How far to look for a size that the model's guards accept.
_REACH = 64
_UNBOUNDED = 2**40


class Ranges:
    """The sizes that a library takes."""

    def __init__(self, model: ImportedModel) -> None:
        self._traits, dims = model.traits, model.signature.dims
        self.complete = model.traits.complete
        self.free = [name for name in dims if name not in model.traits.derived]
        self.low = {name: 1 if each.min is None else each.min for name, each in dims.items()}
        self.high = {name: each.max or _UNBOUNDED for name, each in dims.items()}

    def takes(self, sizes: Mapping[str, int]) -> bool:
        for name, size in sizes.items():
            step, remainder = self._traits.strides.get(name, (1, 0))
            if not self.low[name] <= size <= self.high[name] or size % step != remainder:
                return False
        return self._traits.accepts(sizes)

    def near(self, start: Sizes, wanted: Mapping[str, int]) -> Sizes:
        """From sizes that it takes, as near to the wanted ones as it also takes."""
        complete = self.complete
        wanted = {name: self._stepped(name, size) for name, size in wanted.items()}
        if self.takes(sizes := complete(start | wanted)):
            return sizes
        sizes = start
        for name, size in wanted.items():
            around = (size + sign * far for far in range(_REACH) for sign in (-1, 1))
            tried = (complete(sizes | {name: each}) for each in around if each != start[name])
            sizes = next(filter(self.takes, tried), sizes) if size != start[name] else sizes
        return sizes

    def stride(self, name: str) -> int:
        return self._traits.strides.get(name, (1, 0))[0]

    def _stepped(self, name: str, size: int) -> int:
        step, remainder = self._traits.strides.get(name, (1, 0))
        size = min(max(size, self.low[name]), self.high[name])
        size -= (size - remainder) % step
        return size if size >= self.low[name] else size + step

    def others(self, first: Sizes) -> Iterator[Sizes]:
        """Sizes not far from `first`, the most telling first.

        Odd sizes show faults at the edges of tiles, but a model may take only multiples of its
        stride, or tie two symbols together, without saying so. Later sizes give way on each count.
        """
        proposals = [
            lambda size, place: (
                size + 2 + place if size < 16 else size // 3 * 2 - 1 - 2 * place | 1
            ),
            lambda size, place: size + 2 if size < 16 else size // 3 * 2 - 1 | 1,
            lambda size, place: size + 1 if size < 16 else size + 32,
            lambda size, place: size * 2,
            lambda size, place: size if size < 16 else size * 2,
            lambda size, place: max(size // 2, 1),
        ]
        changes = [
            {name: propose(first[name], place % 4) for place, name in enumerate(self.free)}
            for propose in proposals
        ]
        seen = [first]
        for change in [*changes, *({name: first[name] * 2} for name in self.free[:8])]:
            if (sizes := self.near(first, change)) not in seen:
                seen.append(sizes)
                yield sizes


class Survey:
    """Goes on from the sizes that were compared first, until each kind of size has been."""

    def __init__(
        self,
        model: ImportedModel,
        kernels: Sequence[FusedKernel],
        seen: Sequence[Sizes],
        attempt: Callable[[Sizes, bool], bool],
    ) -> None:
        """`attempt` compares at some sizes and says whether it could. Its second argument marks
        sizes at the edge of what a model may be meant for."""
        self._ranges, self._attempt = Ranges(model), attempt
        self._first, self._seen, self._tried = seen[0], list(seen), list(seen)
        self._stretched = model.traits.stretched
        self._cost = Estimator(model.signature, kernels)
        self._limit = Cost(*map(max, LIMIT, self._cost(self._first)))

    def run(self) -> None:
        first = self._first
        varied: set[str] = set()
        for sizes in self._ranges.others(first):
            changed = {name for name in self._ranges.free if sizes[name] != first[name]}
            if changed - varied and self._try(sizes, edge=False):
                varied |= changed
        for name in self._stretched[:4]:
            self._try(max(self._seen, key=lambda sizes: sizes[name]) | {name: 1}, edge=False)
        smallest = self._try_smallest()
        self._try_largest(smallest)
        self._try_pairs(smallest)

    def gaps(self) -> list[str]:
        """What could not be compared."""
        ranges, notes, unvaried = self._ranges, [], self._unvaried()
        if unvaried:
            notes.append(
                f"Only one size of {_some(unvaried)} was compared: the original model ran at no "
                "other that was tried."
            )
        short = []
        for name in (name for name in ranges.free if name not in unvaried):
            sizes = [each[name] for each in self._seen]
            low, high = (
                ranges.near(self._first, {name: end[name]})[name]
                for end in (ranges.low, ranges.high)
            )
            if min(sizes) > low or (ranges.high[name] < _UNBOUNDED and max(sizes) < high):
                short.append(f"{name} from {min(sizes)} to {max(sizes)}")
        if short:
            notes.append(
                f"Compared with {_some(short)} only: beyond that the original did not run, or "
                "would pass the limits on memory and time."
            )
        pairs = [f"{a} > {b}" for a, b in self._missing_pairs() if not {a, b} & {*unvaried}]
        return notes + [f"No run had {_some(pairs)}."] * bool(pairs)

    def _unvaried(self) -> list[str]:
        ranges, seen = self._ranges, self._seen
        return [
            name
            for name in ranges.free
            if ranges.low[name] < ranges.high[name] and len({each[name] for each in seen}) == 1
        ]

    def _try(self, sizes: Sizes, edge: bool = True) -> bool:
        if sizes in self._tried or self._is_spent:
            return sizes in self._seen
        self._tried.append(sizes)
        if self._attempt(sizes, edge):
            self._seen.append(sizes)
        return sizes in self._seen

    @property
    def _is_spent(self) -> bool:
        return len(self._seen) >= _MOST_RUNS or len(self._tried) >= _MOST_ATTEMPTS

    def _fits(self, sizes: Sizes) -> bool:
        return self._cost(sizes).fits(self._limit)

    def _first_compared(self, candidates: Iterable[Sizes]) -> Sizes | None:
        return next((sizes for sizes in candidates if self._fits(sizes) and self._try(sizes)), None)

    def _try_smallest(self) -> Sizes:
        """Gives the smallest sizes, none of them zero, at which the model ran."""
        ranges, first = self._ranges, self._first
        ladder = (
            ranges.near(first, {name: min(2**power, first[name] or 1) for name in ranges.free})
            for power in range(13)
        )
        smallest = self._first_compared(ladder) or first
        for name in ranges.free[:8]:
            for size in dict.fromkeys((max(ranges.low[name], 1), ranges.low[name])):
                if all(each[name] != size for each in self._seen):
                    self._try(ranges.near(smallest, {name: size}))
        return smallest

    def _try_largest(self, smallest: Sizes) -> None:
        ranges, first = self._ranges, self._first
        bounded = {n: ranges.high[n] for n in ranges.free if ranges.high[n] < _UNBOUNDED}
        together = ranges.near(first, bounded)
        if len(bounded) > 1 and self._cost(together).fits(Cost(*(x / _STEP for x in LIMIT))):
            self._try(together, edge=False)
        for name, high in bounded.items():
            if max(each[name] for each in self._seen) < high:
                self._climb(smallest, name)
        # A symbol with no bound has no largest size, but must not only be seen to shrink.
        stayed = [
            name
            for name in ranges.free
            if name not in bounded and max(each[name] for each in self._seen) <= first[name]
        ]
        if stayed:
            grown = ranges.near(smallest, {name: 2 * first[name] for name in stayed})
            if self._fits(grown):
                self._try(grown, edge=False)

    def _climb(self, start: Sizes, name: str) -> None:
        """Towards a symbol's largest size, with the others at their smallest."""
        steps = [Cost(*(each / _STEP**power for each in self._limit)) for power in (2, 1, 0)]
        for limit in steps:
            reached = max(each[name] for each in self._seen)
            size = self._largest_within(start, name, reached, limit)
            if size > reached and (size > 2 * reached or limit is steps[-1]):
                began = time.monotonic()
                # A model may take only multiples of its stride without saying so.
                rounder = size - size % self._first[name] if self._first[name] else size
                near = (self._ranges.near(start, {name: each}) for each in (size, rounder))
                if not any(self._try(sizes, edge=False) for sizes in near if sizes[name] > reached):
                    return
                if time.monotonic() - began > _STEP_SECONDS:
                    return

    def _largest_within(self, start: Sizes, name: str, low: int, limit: Cost) -> int:
        def fits(size: int) -> bool:
            return self._cost(self._ranges.complete(start | {name: size})).fits(limit)

        high = min(self._ranges.high[name], int(limit.values))
        if fits(high):
            return high
        while high - low > 1 + low // 16:
            middle = max(int((max(low, 1) * high) ** 0.5), low + 1)
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    def _try_pairs(self, smallest: Sizes) -> None:
        """Two runs, with the symbols in rising and in falling order, settle most pairs."""
        ranges, first = self._ranges, self._first
        for order in (ranges.free, ranges.free[::-1]):
            if set(self._missing_pairs()).intersection(itertools.combinations(order[::-1], 2)):
                steps = dict.fromkeys((1, max(smallest.values())))
                self._first_compared(self._rising(order, smallest, step) for step in steps)
        for a, b in self._missing_pairs():
            if self._is_spent:
                return
            if all(each[a] <= each[b] for each in self._seen):
                times = smallest[b] // max(smallest[a], 1) + 1
                changes = [{a: first[a]}, {a: smallest[a] * times}, {a: 2 * smallest[b]}]
                near = (ranges.near(smallest, change) for change in changes)
                self._first_compared(sizes for sizes in near if sizes[a] > sizes[b])

    def _rising(self, order: Sequence[str], smallest: Sizes, step: int) -> Sizes:
        sizes, last = smallest, 1
        for name in order:
            wanted = last + step if last >= smallest[name] else smallest[name]
            stride = self._ranges.stride(name)
            sizes = self._ranges.near(sizes, {name: wanted + stride - 1})
            last = max(last, sizes[name])
        return sizes

    def _missing_pairs(self) -> list[tuple[str, str]]:
        """Those of which the first could be the larger, and has not been."""
        ranges = self._ranges
        return [
            (a, b)
            for a, b in itertools.permutations(ranges.free, 2)
            if ranges.high[a] > ranges.low[b] and all(each[a] <= each[b] for each in self._seen)
        ]


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:6]) + f" and {len(items) - 6} more" * (len(items) > 6)
