"""Judges outputs by how far rounding moves the original itself, on the same inputs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.contract.report import OutputCheck
from tensorkiln_compiler.frontends.model import Reference
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.verify.compare import FLOAT32_BITS, Evidence, Tolerance, compare, is_real

_log = logging.getLogger(__name__)

# Few bits each, so that the small whole numbers among a model's weights stay exact.
_FACTORS = (1.3125, 1.6875, 1.1875, 1.8125, 1.4375, 1.5625, 1.0625, 1.9375)
_COARSE_RUNS, _COARSER_BY_BITS = 6, 2


class Judge:
    """For one set of inputs. The original runs again only while a comparison needs it."""

    def __init__(
        self,
        reference: Reference,
        inputs: Sequence[np.ndarray],
        wanted: Sequence[np.ndarray],
        tolerance: Tolerance,
        fixed: Sequence[np.ndarray] = (),
    ) -> None:
        """`fixed` are further inputs of the reference, which no run moves."""
        self._reference, self._inputs, self._fixed = reference, inputs, fixed
        self._tolerance, self._evidence = tolerance, [Evidence(array) for array in wanted]
        self._batches = self._gather()

    def check(
        self,
        place: int,
        name: str,
        got: np.ndarray,
        want: np.ndarray | None = None,
        off_by_one: float = 0,
    ) -> OutputCheck:
        """Compares with the reference's output at `place`, or with another runtime's."""
        evidence, tolerance = self._evidence[place], replace(self._tolerance, off_by_one=off_by_one)
        want = evidence.exact if want is None else want
        while True:
            check = compare(name, got, want, tolerance, evidence)
            if check.passed or got.shape != want.shape or not next(self._batches, False):
                return check

    def _gather(self) -> Iterator[bool]:
        rounding = self._tolerance.rounding
        for seed, factor in enumerate(_FACTORS):
            for evidence, result in self._run(replace(rounding, factor=factor), seed):
                evidence.rounded.append(result)
            if seed in (0, 2, len(_FACTORS) - 1):
                yield True
        for seed, factor in enumerate(_FACTORS[:_COARSE_RUNS], len(_FACTORS)):
            coarse = Rounding(rounding.bits - _COARSER_BY_BITS, rounding.scope, factor)
            for evidence, result in self._run(coarse, seed):
                evidence.coarse.append(result)
        yield True

    def _run(self, rounding: Rounding, seed: int) -> list[tuple[Evidence, np.ndarray]]:
        rng = np.random.default_rng(seed)
        inputs = [*(_moved(array, rounding, rng) for array in self._inputs), *self._fixed]
        try:
            results = self._reference.run_rounded(inputs, rounding)
        except Exception as error:  # Each runtime has error classes of its own.
            _log.info("%s does not run with its values rounded: %s", self._reference.name, error)
            return []
        return list(zip(self._evidence, results, strict=True))


def _moved(array: np.ndarray, rounding: Rounding, rng: np.random.Generator) -> np.ndarray:
    """By up to one rounding of the type that the build holds it in, so that each run rounds
    differently. Whole numbers are counts and masks, and stay."""
    if not is_real(array):
        return array
    bits = rounding.bits if array.itemsize == 2 or rounding.scope == "all" else FLOAT32_BITS
    wide = array.astype(np.promote_types(array.dtype, np.float32))
    moved = wide * (1 + 2.0**-bits * rng.uniform(-1, 1, array.shape))
    # Half precision is widened on its way into the reference, so it need not be rounded here.
    return np.asarray(np.where(wide == np.rint(wide), wide, moved), wide.dtype)
