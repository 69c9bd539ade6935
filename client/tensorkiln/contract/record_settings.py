"""The settings that each of the compiler's candidates takes, for any kernel.

They are here because the service checks records too, and may not import the compiler.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Allowed = Mapping[str, Sequence[Any]]

# The end of the `toolchain` of records whose candidates are all listed here.
REVISION = "/schedules-1"
_EITHER = (False, True)
_POWERS = tuple(2**power for power in range(11))
_VECTOR, _HEIGHT, _THREADS = _POWERS[:4], range(1, 9), _POWERS[5:]
CANDIDATES: dict[str, Allowed] = {
    "cpu.product": {"height": _HEIGHT, "block": range(1025), "prefetch": _EITHER},
    "cpu.deep_product": {"chunk": range(1, 4097)},
    "cpu.few_rows": {"columns": range(8, 4097, 8)},
    "cpu.winograd": {"height": _HEIGHT, "tiles": range(1, 17), "shared": _EITHER},
    "cpu.window": {"pixels": range(1, 13)},
    "cpu.planes": {},
    "cpu.rows": {"vectors": _POWERS[:3]},
    "cpu.group_norm": {},
    "cpu.reduction": {},
    "cpu.transpose": {},
    "cpu.copy": {},
    "cpu.flat_functions": {},
    "cpu.attention": {"shares": range(1, 4097), "vectors": _POWERS[:3]},
    "cpu.cached_attention": {"shares": range(1, 4097)},
    "cpu.packed_product": {},
    "cuda.gemm": {
        "math": ("fma", "mma", "wgmma", "persistent"),
        "rows": (16, 32, 64, 128, 256),
        "columns": (16, 32, 48, 64, 96, 128, 144, 160, 192, 256),
        "stages": range(2, 9),
        "split": (1, 2, 3, 4, 6, 8),
        "tma": _EITHER,
        "slices": _POWERS[:4],
        "turns": _EITHER,
        "cluster": (1, 2),
        "staged": _EITHER,
        "line": (64, 128),
    },
    "cuda.few_rows": {"tiles": range(1, 9), "warps": (8, 16)},
    "cuda.dots": {"lanes": (32, 128)},
    "cuda.span_attention": {"teams": (1, 2, 3), "keys": range(32, 129, 16), "turns": _EITHER},
    "cuda.mask_spans": {},
    "cuda.fourier": {},
    "cuda.group_norm": {"threads": range(32, 1025, 32), "parts": range(1, 1 << 20)},
    "cuda.attention": {"warps": _POWERS[:4], "keys": (32, 64, 128)},
    "cuda.fma_attention": {"rows": _POWERS[:4], "warps": (2, 4), "keys": (32, 64)},
    "cuda.cached_attention": {"threads": _THREADS},
    "cuda.rows": {"lanes": _POWERS, "threads": _THREADS},
    "cuda.window": {"pixels": _POWERS[:3], "vector": _VECTOR, "threads": _THREADS},
    "cuda.long_rows": {"parts": _POWERS[:10], "threads": _THREADS},
    "cuda.reduction": {"lanes": _POWERS, "across": _POWERS[:6], "parts": range(1, 1025)},
    "cuda.narrow_groups": {"pixels": _POWERS[:4]},
    "cuda.mean": {"across": _POWERS[:4], "threads": _THREADS},
    "cuda.elementwise": {"vector": _POWERS[:5], "threads": _THREADS},
    "portable.product": {
        "tile": ("16x32", "32x32", "64x32", "64x64", "128x64"),
        "split": (1, 2, 3, 4, 6, 8, 12, 16),
    },
    "portable.short_reduction": {"threads": range(1, 257)},
    "vendor.cublaslt": {"pick": range(3)},
    "vendor.cudnn": {"pick": range(2)},
    "dlight.Matmul": {},
    "dlight.Reduction": {},
    "dlight.GeneralReduction": {},
    "block_reduction": {"threads": _THREADS},
    "thread_reduction": {"threads": _THREADS},
    "generic": {"threads": range(1, 1025)},
    "single_thread": {},
    "serial": {},
}
TRACE = "metaschedule"
# A CPU's generic schedule has no threads to set, and a tiling leaves its defaults unsaid.
_OPTIONAL = {("generic", "threads")}
_OPTIONAL |= {("cuda.gemm", name) for name in ("slices", "turns", "cluster", "staged", "line")}


def fault_in(source: str, settings: Mapping[str, Any]) -> str | None:
    """Why no candidate takes these settings, if none does."""
    if source == TRACE:
        trace = settings.get("trace")
        is_trace = isinstance(trace, list) and [type(part) for part in trace] == [list, list]
        return None if is_trace and len(settings) == 1 else f"{TRACE} takes only a `trace`"
    if source not in CANDIDATES:
        return f"no candidate is called {source[:40]!r}"
    allowed = CANDIDATES[source]
    for name in settings.keys() - allowed.keys():
        return f"{source} has no setting {name[:40]!r}"
    for name, values in allowed.items():
        if name not in settings:
            if (source, name) not in _OPTIONAL:
                return f"{source} needs the setting {name!r}"
        elif type(settings[name]) is not type(values[0]) or settings[name] not in values:
            return f"{name!r} is {settings[name]!r:.40}, but {source} takes {_spell(values)}"
    return None


def _spell(values: Sequence[Any]) -> str:
    if not isinstance(values, range):
        return f"one of {', '.join(map(repr, values))}"
    return f"{values[0]} to {values[-1]}" + f" in steps of {values.step}" * (values.step > 1)
