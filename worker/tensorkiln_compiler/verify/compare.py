"""How far an output may be from the reference, and how far it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.report import OutputCheck
from tensorkiln.spec import Precision
from tensorkiln_compiler.frontends.model import Traits

# The largest relative error of one rounding.
_ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_COMPUTES_IN = {"tf32": "float16", "fp16": "float16", "bf16": "bfloat16"}
# One element may be off by this many times the bound on the whole output.
_OUTLIER = 8
# A result that cancels to zero keeps the absolute error of its terms, taken to be this large.
_SMALLEST_SCALE = 1e-3


@dataclass(frozen=True)
class Tolerance:
    relative_l2: float
    rounding: float
    # The share of integers that may be one away, where they come from rounding real numbers.
    off_by_one: float = 0


def tolerance_for(traits: Traits, precision: Precision, *, stepwise: bool = False) -> Tolerance:
    """Set by the narrowest type that the build computes in, and by the model's depth.

    `stepwise` is for what lies between two quantizers, where their errors do not add up.
    """
    types = {*traits.float_types, _COMPUTES_IN.get(precision, "float64")}
    rounding = max(_ROUNDING[name] for name in types)
    if rounding > _ROUNDING["float32"]:
        ceiling = 0.1 if rounding == _ROUNDING["float16"] else 0.25
        bound = min(rounding * (12 + 3 * traits.layers), ceiling)
    elif rounding == _ROUNDING["float32"]:
        bound = min(1e-4 + 1e-5 * traits.layers, 2e-3)
    else:
        bound = 1e-6  # ONNX attributes are single precision even in a double-precision model.
    if traits.quantized:
        # A value on the edge between two steps may round either way, and later layers spread it.
        spread = 0 if stepwise else 0.002 * traits.layers
        return Tolerance(max(bound, min(0.01 + spread, 0.1)), rounding, 0.02)
    return Tolerance(bound, rounding)


def compare(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    tolerance: Tolerance,
    nearby: Sequence[np.ndarray] = (),
) -> OutputCheck:
    """`nearby` holds the reference's results for inputs that differ only by rounding errors.

    An element that moves among them is ill-conditioned, as an arg max is at a tie, and is
    allowed the distance that it moved.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        detail = f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
        return OutputCheck(name=name, passed=False, detail=detail)
    nearby = [other for other in nearby if other.shape == want.shape]
    with np.errstate(all="ignore"):
        if "float" in want.dtype.name:
            return _compare_reals(name, got, want, tolerance, nearby)
        return _compare_integers(name, got, want, tolerance, nearby)


def _compare_integers(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, nearby: list[np.ndarray]
) -> OutputCheck:
    error = np.abs(got.astype(np.float64) - want.astype(np.float64))
    differs = got != want
    wrong = differs
    for other in nearby:
        wrong = wrong & (other == want)
    if want.dtype.itemsize == 1 and wrong.sum() <= np.ceil(tolerance.off_by_one * want.size):
        wrong = wrong & (error > 1)
    detail = None
    if wrong.any():
        detail = _describe(wrong, got, want)
    elif differs.any():
        detail = f"{differs.sum()} of {want.size} values differ where rounding decides them"
    return OutputCheck(
        name=name, passed=not wrong.any(), max_abs_error=error.max(initial=0), detail=detail
    )


def _compare_reals(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, nearby: list[np.ndarray]
) -> OutputCheck:
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(theirs) & np.isfinite(ours)
    wrong = ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    error = np.where(finite, np.abs(ours - theirs), 0)
    size = np.where(finite, np.abs(theirs), 0)
    spread = np.zeros_like(error)
    for other in nearby:
        spread = np.fmax(spread, np.nan_to_num(np.abs(other.astype(np.float64) - theirs), posinf=0))
    excess = np.maximum(error - 2 * spread, 0)

    # Masks fill outputs with huge numbers, which must not set the scale for the others.
    ordinary = finite & (size < (6e4 if want.dtype == np.float16 else 1e9))
    if not ordinary.any():
        ordinary = finite
    scale = max(_root_mean_square(size[ordinary]), _SMALLEST_SCALE)
    bound = max(tolerance.relative_l2, 2 * _ROUNDING[want.dtype.name])
    wrong |= excess > _OUTLIER * bound * (size + scale)
    detail = None
    if wrong.any():
        detail = _describe(wrong, got, want)
    elif (overall := _root_mean_square(excess[ordinary]) / scale) > bound:
        detail = f"has a relative L2 error of {overall:.2g}, above the limit of {bound:.2g}"
    passed = detail is None
    if passed and nearby:
        detail = "is within what rounding errors in the inputs do to the reference itself"
    elif passed and want.size and not finite.any():
        detail = "has no finite value, here or in the reference"
    return OutputCheck(
        name=name,
        passed=passed,
        max_abs_error=float(error.max(initial=0)),
        relative_l2=_root_mean_square(error[ordinary]) / (_root_mean_square(size[ordinary]) or 1),
        detail=detail,
    )


def _root_mean_square(values: np.ndarray) -> float:
    largest = float(values.max(initial=0))
    return largest * float(np.sqrt(np.mean((values / largest) ** 2))) if largest else 0.0


def _describe(wrong: np.ndarray, got: np.ndarray, want: np.ndarray) -> str:
    where = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"differs in {wrong.sum()} of {want.size} values, first at {list(where)}: "
        f"{got[where]}, expected {want[where]}"
    )
