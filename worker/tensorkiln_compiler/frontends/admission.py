"""Squares the symbols' ranges with what conversion found that their sizes must satisfy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.frontends.graph.requirements import Requirement
from tensorkiln_compiler.frontends.inputs import Inputs, bad_shape
from tensorkiln_compiler.frontends.model import Traits

# Sizes are tried in runs of this many, which is longer than a guard's usual period.
_RUN = 1024
# Stands in for the end of a range that has none.
_FAR = 1 << 20


class Admission:
    def __init__(self, inputs: Inputs, requirements: Sequence[Requirement]) -> None:
        self._inputs, self._requirements = inputs, requirements

    def broken(self, sizes: Mapping[str, int]) -> Requirement | None:
        return _first_broken(self._requirements, sizes)

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        return self.broken(sizes) is None

    def range_of(self, name: str, typical: Mapping[str, int]) -> DimRange:
        """It starts at the first size that can run. Refuses a spec that asks for more than can."""
        known = self._inputs.ranges.get(name, DimRange())
        asked = self._inputs.asked.get(name, DimRange())
        low = 1 if known.min is None else known.min
        alone = [r for r in self._requirements if {s.name for s in r.symbols} == {name}]
        pinning = [r for r in self._requirements if r.pins and name in {s.name for s in r.symbols}]

        def first(requirements: Sequence[Requirement], sizes: range) -> int | None:
            found = (s for s in sizes if not _first_broken(requirements, {**typical, name: s}))
            return next(found, None)

        def refuse(requirements: Sequence[Requirement], size: int, wish: str, fix: str) -> None:
            sizes = {**typical, name: size}
            broken = _first_broken(requirements, sizes)
            assert broken is not None
            detail = (
                f"{wish}, but a call with {name} = {size} would fail. {broken.complaint(sizes)}"
            )
            raise bad_shape(detail, fix)

        top = known.max or _FAR
        is_wanted = name in self._inputs.freed or asked.max is not None
        if (
            is_wanted
            and first([*alone, *pinning], range(top, max(top - _RUN, low - 1), -1)) is None
        ):
            wish = f"The spec lets {name} vary" + f" up to {top}" * bool(known.max)
            fix = "Fix that size in `shapes`, lower its `max`, or export the model with it dynamic."
            refuse([*alone, *pinning], min(top, 2 * typical[name] + _RUN), wish, fix)
        smallest = first(alone, range(low, min(low + _RUN, top) + 1))
        if smallest and asked.min is not None and smallest > asked.min:
            refuse(
                alone, low, f"`dims` asks for {name} from {low}", f"Raise its `min` to {smallest}."
            )
        return DimRange(min=smallest or low, max=known.max)

    def nearest(
        self, sizes: Mapping[str, int], ranges: Mapping[str, DimRange], traits: Traits
    ) -> dict[str, int]:
        """Sizes that can run, close to these; these themselves if none are found."""
        movable = [name for name in sizes if not self._inputs.asked.get(name, DimRange()).typical]

        def candidates() -> Iterator[dict[str, int]]:
            for distance in range(_RUN):
                for moved in [movable, *[[name] for name in movable]]:
                    for shift in {distance, -distance}:
                        shifted = {
                            name: _within(sizes[name] + shift, ranges[name]) for name in moved
                        }
                        yield traits.complete({**sizes, **shifted})

        return next(filter(self.accepts, candidates()), dict(sizes))


def _first_broken(
    requirements: Sequence[Requirement], sizes: Mapping[str, int]
) -> Requirement | None:
    return next((each for each in requirements if not each.holds(sizes)), None)


def _within(size: int, allowed: DimRange) -> int:
    return min(max(size, allowed.min or 1), allowed.max or _FAR * _RUN)
