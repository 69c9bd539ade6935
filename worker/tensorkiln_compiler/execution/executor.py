"""A model's library as the verifier and the profiler see it, through the entry that users run."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.manifest import WEIGHTS_FILE
from tensorkiln.loading.c_entry import CEntry, Library
from tensorkiln.loading.gpu_call import GpuCall
from tensorkiln.loading.gpu_tensors import GpuMemory
from tensorkiln.loading.host_memory import aligned_copy
from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln_compiler.execution import timing
from tensorkiln_compiler.request import FILES_FOLDER

Arrays = Sequence[np.ndarray]
_KERNELS_SECONDS = 0.2
# A GPU's memory settles in the second call, which is also when a graph is made.
_WARMING_CALLS = 3


class Executor:
    """For a library that this machine can run, where a build has left it."""

    def __init__(self, path: Path, level: int = 0) -> None:
        """`level` is as in `TkOptions`."""
        library, weights = Library(path), path.parent / FILES_FOLDER / WEIGHTS_FILE
        signature = library.fields["signature"]
        self._state: dict[str, str] = signature["state"]
        self._cached: list[str] = (signature.get("kv_cache") or {}).get("tensors", [])
        self._inputs, self._outputs = (
            [each["name"] for each in signature[side]] for side in ("inputs", "outputs")
        )
        file = weights if signature["weights"] else None
        self._open = partial(CEntry, library, weights_file=file, key=REFERENCE_KEY, level=level)
        self._entry = self._open()
        self._memory = GpuMemory(0) if library.takes_gpu_tensors else None

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        """With the random numbers that the references get, and state as inputs and outputs."""
        given = self._set_state(self._entry, list(map(np.asarray, arrays)))
        return self._results(given)

    def run_on(self, arrays: Arrays) -> list[np.ndarray]:
        """As `run`, but from the state that the last call left, whatever `arrays` has for it."""
        pairs = zip(self._inputs, arrays, strict=True)
        return self._results([array for name, array in pairs if name not in self._state])

    def state(self) -> dict[str, np.ndarray]:
        return {name: self._entry.get(name) for name in self._state}

    def _results(self, given: Arrays) -> list[np.ndarray]:
        returned = iter(self._entry.run(given))
        kept = {output: self._entry.get(name) for name, output in self._state.items()}
        return [kept[name] if name in kept else next(returned) for name in self._outputs]

    def time_calls(self, arrays: Arrays, seconds: float) -> list[float]:
        """Seconds for each of some calls, with the tensors on the device."""
        return self._time(self._entry, arrays, seconds)

    def time_kernels(self, arrays: Arrays, wanted: Callable[[str], bool]) -> dict[str, float]:
        """Seconds for one run of each kernel, within calls."""
        times: dict[str, list[float]] = defaultdict(list)
        entry = self._open(on_kernel=lambda name, seconds: times[name].append(seconds))
        self._time(entry, arrays, _KERNELS_SECONDS, warmed=times.clear)
        return {name: statistics.median(each) for name, each in times.items() if wanted(name)}

    def _time(
        self,
        entry: CEntry,
        arrays: Arrays,
        seconds: float,
        warmed: Callable[[], object] = lambda: None,
    ) -> list[float]:
        memory, times = self._memory, list[float]()
        placed = [memory.copy_of(x) if memory else aligned_copy(x) for x in map(np.asarray, arrays)]
        run: Callable[[Any], object]
        run = partial(GpuCall(entry).run_in_place, memory=memory) if memory else entry.run

        def once() -> float:
            # State that went on from call to call could outgrow its bounds.
            return timing.once(partial(run, self._set_state(entry, placed, self._cached)))

        for _ in range(_WARMING_CALLS if memory else 1):
            once()
        warmed()
        while not times or (sum(times) < seconds and len(times) < timing.MOST_CALLS):
            times.append(once())
        return times

    def _set_state(
        self, entry: CEntry, tensors: Sequence[Any], kept: Sequence[str] = ()
    ) -> list[Any]:
        """Gives the other inputs. The state that is named in `kept` stays as it is."""
        named = dict(zip(self._inputs, tensors, strict=True))
        for name in self._state:
            value = named.pop(name)
            if name not in kept:
                entry.set(name, value)
        return list(named.values())
