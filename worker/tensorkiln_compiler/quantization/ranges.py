"""What is kept of a tensor's values as samples stream by, and the range that is chosen from it.

Each call counts relative to its own size. So one wild sample, which would stretch a plain minimum
and maximum until the others round to nothing, can cost no more than its own share.
"""

from __future__ import annotations

import numpy as np

# A bin holds the floats that share their sign, exponent and first four bits: 16 to an octave.
_SHIFT = 19
_BINS = 1 << (31 - _SHIFT)
_FINITE_BINS = 0x7F800000 >> _SHIFT
_EDGES = (np.arange(_FINITE_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_MIDDLES = (_EDGES[:-1] + _EDGES[1:]) / 2
# Thirty octaves below the largest value, nothing matters.
_SEARCHED_BINS = 480
_PIECE = 1 << 20


class Histogram:
    def __init__(self) -> None:
        # Of the positive values, and of the negative ones.
        self._weights = np.zeros((2, len(_MIDDLES)))
        self._peaks = np.zeros(2)

    def add(self, values: np.ndarray) -> None:
        bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        counts = np.zeros(2 * _BINS)
        for start in range(0, len(bits), _PIECE):
            counts += np.bincount(bits[start : start + _PIECE] >> _SHIFT, minlength=2 * _BINS)
        sides = counts.reshape(2, -1)[:, : len(_MIDDLES)]
        sides[:, 0] = 0  # Zero is exact in any range.
        if energy := (sides @ _MIDDLES**2).sum():
            self._weights += sides / energy
            self._peaks = np.maximum(self._peaks, [values.max(), -values.min()])

    def best_range(self, steps: float, symmetric: bool) -> tuple[float, float]:
        """That with the least squared error from rounding and clipping. It includes 0."""
        if symmetric and self._peaks[1]:
            ends, clipping = _clipping(self._weights.sum(0), self._peaks.max())
            end = ends[np.argmin(clipping + self._rounding(2 * ends / steps))]
            return -float(end), float(end)
        (highs, above), (lows, below) = map(_clipping, self._weights, self._peaks)
        errors = above[:, None] + below + self._rounding((highs[:, None] + lows) / steps)
        high, low = np.unravel_index(np.argmin(errors), errors.shape)
        return -float(lows[low]), float(highs[high])

    def _rounding(self, step: np.ndarray) -> np.ndarray:
        """A value loses a twelfth of the squared step, or all of itself if that is less."""
        weights = self._weights.sum(0)
        lost_whole = np.concatenate([[0], np.cumsum(weights * _MIDDLES**2)])
        larger = np.concatenate([np.cumsum(weights[::-1])[::-1], [0]])
        place = np.searchsorted(_MIDDLES, step / np.sqrt(12))
        return np.asarray(lost_whole[place] + larger[place] * step**2 / 12)


def _clipping(weights: np.ndarray, peak: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends that one side's range could have, the widest first, and what each clips."""
    if not weights.any():
        return np.zeros(1), np.zeros(1)
    last = int(np.flatnonzero(weights)[-1])
    bins = np.arange(last, max(last - _SEARCHED_BINS, 0), -1)
    ends = np.minimum(_EDGES[bins + 1], peak)
    beyond = np.maximum(np.minimum(_MIDDLES[bins], peak) - ends[:, None], 0)
    return ends, beyond**2 @ weights[bins]


class Channels:
    """Each channel's mean, mean square, and usual largest magnitude."""

    def __init__(self, axis: int) -> None:
        self._axis, self._calls, self._log_size = axis, 0, 0.0
        self._sums = np.zeros((3, 1))

    def add(self, values: np.ndarray) -> None:
        others = tuple(axis for axis in range(values.ndim) if axis != self._axis % values.ndim)
        peaks = np.maximum(values.max(others), -values.min(others)).astype(np.float64)
        if not (peak := peaks.max()):
            return
        relative = values / np.float32(peak)
        means, squares = relative.mean(others), np.square(relative).mean(others)
        size = np.sqrt(squares.mean(dtype=np.float64))
        self._sums = self._sums + np.stack([means / size, squares / size**2, peaks / peak / size])
        self._calls, self._log_size = self._calls + 1, self._log_size + np.log(size * peak)

    @property
    def means(self) -> np.ndarray:
        return self._usual(0, 1)

    @property
    def squares(self) -> np.ndarray:
        return self._usual(1, 2)

    @property
    def peaks(self) -> np.ndarray:
        return self._usual(2, 1)

    def _usual(self, row: int, power: int) -> np.ndarray:
        calls = max(self._calls, 1)
        return np.asarray(self._sums[row] / calls * np.exp(power * self._log_size / calls))
