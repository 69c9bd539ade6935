"""Builds, times and checks one option of a kernel. These run in the tuner's `Remote`s."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln.loading.host_memory import aligned_copy
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.execution.trials import Trial
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import FLOAT8, is_float
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Option, apply_option

_KEPT_BYTES = 2 << 30
_PATTERN_LENGTH = 65521  # prime, so that the repeating input matches no tile
# Relative L2 distances that another order of summation explains, by the output's type.
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-9}
_TF32_TOLERANCE = 4e-3


@dataclass
class _Operands:
    arguments: list[Any]
    # The places of those that are written.
    outputs: list[int]
    size: int
    expected: list[np.ndarray] | None = None


_operands: dict[str, _Operands] = {}


def build(
    kernel: FusedKernel, target: Target, option: Option, path: Path, cache: Path | None
) -> None:
    build_kernel(apply_option(kernel, backend_for(target), option), target, path, cache)


def measure(kernel: FusedKernel, target: Target, path: Path) -> float:
    """Seconds for one run."""
    with Trial(path, _operands_of(kernel).arguments) as trial:
        return trial.time(backend_for(target).trial_seconds)


def matches(kernel: FusedKernel, target: Target, path: Path, default: Path) -> bool:
    """Whether the library computes what the untuned one does."""
    operands = _operands_of(kernel)
    if operands.expected is None:
        operands.expected = _results(default, operands)
    anchor = find_anchor(kernel)
    types = [str(buffer.dtype) for buffer in kernel.buffers]
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in types)
    if anchor and getattr(anchor.operator, "tf32", False):
        tolerance = max(tolerance, _TF32_TOLERANCE)
    pairs = zip(_results(path, operands), operands.expected, strict=True)
    return all(_close(got, want, tolerance) for got, want in pairs)


def _results(path: Path, operands: _Operands) -> list[np.ndarray]:
    for output in map(operands.arguments.__getitem__, operands.outputs):
        # An element that the kernel never writes must not keep another's right answer.
        output[...] = np.nan if is_float(output.dtype) else 1
    with Trial(path, operands.arguments) as trial:
        trial.run()
        return list(map(trial.result, operands.outputs))


def _close(got: np.ndarray, want: np.ndarray, tolerance: float) -> bool:
    if not is_float(want.dtype):
        return bool(np.array_equal(got, want))
    got, want = (array.astype(np.result_type(np.float32, array.dtype)) for array in (got, want))
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return False
        got, want = got[finite], want[finite]
    error = np.abs(got - want)
    worst_allowed = 10 * tolerance * np.abs(want).max(initial=0)
    overall = np.linalg.norm(error) <= tolerance * np.linalg.norm(want)
    return bool(overall and error.max(initial=0) <= worst_allowed)


def _operands_of(kernel: FusedKernel) -> _Operands:
    if kernel.key not in _operands:
        if sum(kept.size for kept in _operands.values()) > _KEPT_BYTES:
            _operands.clear()
        rng = np.random.default_rng(0)
        arguments = [
            aligned_copy(_sample(kernel, param, rng))
            if tirx.is_buffer_var(param)
            else kernel.size(param)
            for param in kernel.func.params
        ]
        outputs = [n for n, param in enumerate(kernel.func.params) if param in kernel.written]
        _operands[kernel.key] = _Operands(arguments, outputs, kernel.bytes)
    return _operands[kernel.key]


def _sample(kernel: FusedKernel, buffer: tirx.Var, rng: np.random.Generator) -> np.ndarray:
    shape, dtype = [kernel.size(size) for size in buffer.shape], str(buffer.dtype)
    length = min(math.prod(shape), _PATTERN_LENGTH)
    low, high = (-1, 1) if is_float(dtype) or dtype == FLOAT8 else (0, 16)
    if dtype in ("int32", "int64"):
        # They may be indices, on any axis of another operand. Those beyond it would be clamped.
        sizes = (kernel.size(n) for other in kernel.buffers for n in other.shape)
        high = min((size for size in sizes if size > 1), default=2)
    pattern = rng.uniform(low, high, length) if dtype != "bool" else rng.random(length) < 0.5
    return np.resize(pattern.astype(dtype), shape)
