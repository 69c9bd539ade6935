"""What `tensorkiln run --profile` prints."""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from typing import Any

from tensorkiln.cli.printing import say
from tensorkiln.contract.problem import KilnError
from tensorkiln.loading.model import Opening
from tensorkiln.loading.opening import open_model

_CALLS, _NODES_SHOWN = 5, 6


def print_kernel_times(options: argparse.Namespace, inputs: dict[str, Any]) -> None:
    """Each kernel's time in one call, over all its runs in that call."""
    calls: list[dict[str, float]] = []

    def note(name: str, seconds: float) -> None:
        calls[-1][name] += seconds

    opening = Opening(options.weights, options.device, seed=options.seed, on_kernel=note)
    with open_model(options.library, opening) as model:
        if (origin := model.manifest.origin) is None:
            detail = f"{options.library} does not name its kernels' nodes."
            raise KilnError("invalid_library", detail, "Compile the model again.")
        for _ in range(max(options.repeat, _CALLS)):
            calls.append(defaultdict(float))
            model.reset()
            model.run(inputs)
    # Only the first call of a CUDA graph shows its kernels.
    times = {
        name: statistics.median(seen)
        for name in origin.kernels
        if (seen := [call[name] for call in calls if name in call])
    }
    total = sum(times.values())
    say(f"{'MS':>9}  SHARE  KERNEL: NODES")
    for name, seconds in sorted(times.items(), key=lambda pair: -pair[1]):
        nodes = origin.kernels[name]
        more = f" and {len(nodes) - _NODES_SHOWN} more" * (len(nodes) > _NODES_SHOWN)
        figures = f"{1e3 * seconds:9.4f}  {seconds / (total or 1):5.0%}"
        say(f"{figures}  {name[:60]}: {', '.join(nodes[:_NODES_SHOWN])}{more}")
    say(f"{1e3 * total:9.4f}  in all kernels")
