"""How far an output may be from the reference, and how far it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.contract.check_file import OUTLIER
from tensorkiln.contract.report import OutputCheck
from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.frontends.model import Traits
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.ir.dtypes import FLOATS, HALF_OF, TYPES, is_float

_BITS = {name: TYPES[name].significant_bits for name in FLOATS}
# TF32 has the significant bits of float16.
_COMPUTES_IN = {"tf32": "float16", **HALF_OF}
# A build in float32 also rounds within each sum, and in another order than the original.
FLOAT32_BITS = 19
# For the narrowest type: the error that needs no evidence, and the most that evidence allows.
_LIMITS = {
    "float64": (1e-6, 2e-3),  # ONNX attributes are single precision in any model.
    "float32": (1e-4, 2e-3),
    "float16": (2.0**-9, 0.1),
    "bfloat16": (2.0**-6, 0.25),
}
_QUANTIZED_LIMITS = (0.01, 0.1)
# The limit is this many times the original's mean movement, plus this many standard deviations.
_MARGIN, _DEVIATIONS = 3, 8
# An output that is zero throughout has no scale of its own.
_SCALE_OF_ZEROS = 1e-3
_FLOAT16_STEP = 2.0**-24
# The fewest values that a row or a channel needs to be judged at its own scale.
_SMALLEST_SLICE = 16
_MANY_TIES = 16


@dataclass(frozen=True)
class Tolerance:
    """Relative L2 errors up to `floor` pass. Beyond it, the original must be seen to move."""

    floor: float
    ceiling: float
    rounding: Rounding
    # The share of 8-bit integers that may be one away, where they are a quantizer's steps.
    off_by_one: float = 0


@dataclass
class Evidence:
    """The original's results for one output: as it is, and when it rounds as a build may."""

    exact: np.ndarray
    rounded: list[np.ndarray] = field(default_factory=list)
    # With larger roundings, which show every value that is near a tie.
    coarse: list[np.ndarray] = field(default_factory=list)

    def movements(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        alike = (result for result in results if result.shape == self.exact.shape)
        return [_distance(result, self.exact) for result in alike]


def tolerance_for(traits: Traits, precision: Precision) -> Tolerance:
    types = {*traits.float_types, _COMPUTES_IN.get(precision, "float64")}
    narrowest = min(types, key=_BITS.__getitem__)
    floor, ceiling = _LIMITS[narrowest]
    if traits.quantized:
        floor, ceiling = map(max, (floor, ceiling), _QUANTIZED_LIMITS)
    if _BITS[narrowest] > FLOAT32_BITS:
        return Tolerance(floor, ceiling, Rounding(FLOAT32_BITS, "all"))
    rounding = Rounding(_BITS[narrowest], "halves" if precision == "model" else "products")
    return Tolerance(floor, ceiling, rounding)


def compare(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    tolerance: Tolerance,
    evidence: Evidence | None = None,
) -> OutputCheck:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        detail = f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
        return OutputCheck(name=name, passed=False, detail=detail)
    if evidence is None or evidence.exact.shape != want.shape:
        evidence = Evidence(want)
    with np.errstate(all="ignore"):
        if is_real(want):
            return _compare_reals(name, got, want, tolerance, evidence)
        return _compare_integers(name, got, want, tolerance, evidence)


def is_real(array: np.ndarray) -> bool:
    return is_float(array.dtype)


def least_limit(tolerance: Tolerance, dtype: np.dtype) -> float:
    return float(max(tolerance.floor, 2.0 ** (1 - _BITS[dtype.name])))


def scale_of(want: np.ndarray) -> float:
    """The size of an output's ordinary values."""
    values = want.astype(np.float64)
    size = np.where(finite := np.isfinite(values), np.abs(values), 0)
    return _root_mean_square(size[_ordinary(values, size, finite, want.dtype)]) or _SCALE_OF_ZEROS


def _compare_integers(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, evidence: Evidence
) -> OutputCheck:
    error, differs = _distance(got, want), got != want
    wrong = _beyond_ties(differs, error, evidence.movements([*evidence.rounded, *evidence.coarse]))
    is_steps = want.dtype in (np.int8, np.uint8)
    if is_steps and wrong.sum() <= np.ceil(tolerance.off_by_one * want.size):
        wrong = wrong & (error > 1)
    detail = None
    if wrong.any():
        detail = _describe(wrong, got, want)
    elif differs.any():
        detail = f"{differs.sum()} of {want.size} values differ where rounding decides them"
    return OutputCheck(
        name=name, passed=not wrong.any(), max_abs_error=error.max(initial=0), detail=detail
    )


def _beyond_ties(differs: np.ndarray, error: np.ndarray, movements: list[np.ndarray]) -> np.ndarray:
    """The integers that differ, less those that rounding moves in the original too."""
    if not movements:
        return differs
    # Where a few picks go is chance. Many must not go farther than the original's do.
    if differs.sum() >= _MANY_TIES and (
        error.max() > 2 * max(each.max() for each in movements)
        or _root_mean_square(error) > 1.5 * max(map(_root_mean_square, movements))
    ):
        return differs
    unseen = differs & ~np.any(movements, axis=0)
    # A few runs do not show every value that is near a tie.
    is_few = unseen.sum() <= max(np.count_nonzero(each) for each in movements) // 2
    return np.zeros_like(differs) if is_few else unseen


def _compare_reals(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, evidence: Evidence
) -> OutputCheck:
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(theirs) & np.isfinite(ours)
    wrong = ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    error, size = _distance(ours, theirs), np.where(finite, np.abs(theirs), 0)
    ordinary = _ordinary(theirs, size, finite, want.dtype)
    own_scale = _root_mean_square(size[ordinary])
    scale = own_scale or _SCALE_OF_ZEROS

    rounded = evidence.movements(evidence.rounded)
    limit = least_limit(tolerance, want.dtype)
    if distances := [_root_mean_square(each[ordinary]) / scale for each in rounded]:
        seen = float(_MARGIN * np.mean(distances) + _DEVIATIONS * np.std(distances))
        limit = max(limit, min(seen, tolerance.ceiling))
    excess = error
    if tolerance.rounding.bits == _BITS["float16"]:  # Its smallest numbers have fewer bits.
        excess = np.maximum(error - min(_FLOAT16_STEP, scale / 32), 0)
    allowed = OUTLIER * limit * (size + scale)
    movements = [*rounded, *evidence.movements(evidence.coarse)]
    spread = np.max(movements, axis=0) if movements else 0.0
    jump = min(OUTLIER * limit, tolerance.ceiling) * (size + scale)
    strict, excess = excess, _beyond_jumps(excess, movements, spread, jump, allowed)

    wrong |= excess > allowed + 2 * spread
    overall = _root_mean_square(excess[ordinary]) / scale
    detail: str | None
    if wrong.any():
        detail = _describe(wrong, got, want)
    elif overall > limit:
        detail = f"has a relative L2 error of {overall:.2g}, above the limit of {limit:.2g}"
    else:
        beyond = excess - 2 * spread - max(limit / 100, 1e-5) * scale
        detail = _faint_slice(beyond, np.where(ordinary, size, 0) / scale, limit, scale)
    passed = detail is None
    if (
        passed
        and movements
        and ((strict > allowed).any() or _root_mean_square(strict[ordinary]) > limit * scale)
    ):
        detail = "differs only where rounding moves the original's own values as far"
    elif passed and want.size and not finite.any():
        detail = "has no finite value, here or in the reference"
    return OutputCheck(
        name=name,
        passed=passed,
        max_abs_error=float(error.max(initial=0)),
        relative_l2=_root_mean_square(error[ordinary]) / (own_scale or 1),
        limit=limit,
        detail=detail,
    )


def _ordinary(
    values: np.ndarray, size: np.ndarray, finite: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Masks fill outputs with huge numbers, which must not set the scale for the others."""
    ordinary = finite & (size < (6e4 if dtype == np.float16 else 1e9))
    peak = size.max(initial=0, where=ordinary)
    if peak >= 1e3:
        others = ordinary & (values > -0.9 * peak)
        if 0 < size.max(initial=0, where=others) < peak / 100:
            return others
    return ordinary if ordinary.any() else finite


def _beyond_jumps(
    error: np.ndarray,
    movements: list[np.ndarray],
    spread: np.ndarray | float,
    jump: np.ndarray,
    allowed: np.ndarray,
) -> np.ndarray:
    """A value that rounding moves by more than `jump`, as it does what an arg max picks at a tie,
    is allowed twice that distance."""
    most = max((int((each > jump).sum()) for each in movements), default=0)
    if not most:
        return error
    error = np.where(spread > jump, np.maximum(error - 2 * spread, 0), error)
    unseen = (error > allowed) & (error <= 2 * np.max(spread))
    return np.where(unseen, 0, error) if unseen.sum() <= most // 2 else error


def _faint_slice(error: np.ndarray, size: np.ndarray, limit: float, scale: float) -> str | None:
    """Finds a row or a channel that is wrong throughout, but far smaller than the rest of its
    output, as a detector's scores are beside its boxes. `size` is in units of `scale`."""
    if not (error > 0).any():
        return None
    for axis, length in enumerate(error.shape):
        if length > 1 and error.size >= _SMALLEST_SLICE * length:
            others = tuple(other for other in range(error.ndim) if other != axis)
            own = np.sqrt(np.mean(size**2, others, keepdims=True))
            shares = np.mean(error > OUTLIER * limit * scale * own, others)
            if (shares > 0.5).any():
                return f"differs in most values at index {shares.argmax()} of axis {axis}"
    return None


def _distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Zero where either is not finite."""
    distance = np.abs(left.astype(np.float64, copy=False) - right.astype(np.float64, copy=False))
    return np.where(np.isfinite(distance), distance, 0)


def _root_mean_square(values: np.ndarray) -> float:
    largest = float(values.max(initial=0))
    return largest * float(np.sqrt(np.mean((values / largest) ** 2))) if largest else 0.0


def _describe(wrong: np.ndarray, got: np.ndarray, want: np.ndarray) -> str:
    where = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
    return (
        f"differs in {wrong.sum()} of {want.size} values, first at {list(where)}: "
        f"{got[where]}, expected {want[where]}"
    )
