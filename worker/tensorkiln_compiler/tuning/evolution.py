"""MetaSchedule's evolutionary search, a batch at a time. It runs in a `Remote`."""

from __future__ import annotations

import os
import sys
import types
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tensorkiln.contract.hardware import Target
from tensorkiln.targets.probe.cpu import usable_cores
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.choice import Option
from tensorkiln_compiler.schedules.traces import TraceReplay, trace_settings
from tensorkiln_compiler.targets import to_tvm

BATCH = 16
_INTRINSICS = "tvm.s_tir.tensor_intrin"


@dataclass
class _Search:
    context: ms.TuneContext
    database: ms.database.Database
    proposed: list[Any] = field(default_factory=list)


_searches: dict[str, _Search] = {}


def propose(
    kernel: FusedKernel, target: Target, seed: int, times: list[float | None]
) -> list[Option]:
    """Learns the times of the last batch, None for a failure, and returns the next batch."""
    if kernel.key not in _searches:
        _searches[kernel.key] = _start(kernel, target, seed)
    search = _searches[kernel.key]
    if search.proposed and len(times) == len(search.proposed):
        _learn(search, times)
    search.proposed = list(search.context.generate_measure_candidates() or [])
    return [
        Option(TraceReplay.source, trace_settings(candidate.sch)) for candidate in search.proposed
    ]


def _start(kernel: FusedKernel, target: Target, seed: int) -> _Search:
    # The rules that TVM picks from the target name tensor intrinsics, which take half a minute to
    # import, as TuneContext would. Our own kernels are the ones that use those instructions.
    sys.modules.setdefault(_INTRINSICS, types.ModuleType(_INTRINSICS))
    rules = backend_for(target).search_rules
    cores = usable_cores()
    population = min(512, 32 * cores)
    context = ms.TuneContext(
        kernel.func,
        target=to_tvm(target),
        space_generator=ms.space_generator.PostOrderApply(None, rules, rules, rules),
        search_strategy=ms.search_strategy.EvolutionarySearch(
            population_size=population, init_min_unmeasured=BATCH, genetic_num_iters=2
        ),
        rand_state=seed + 1,
        num_threads=cores,
    )
    database = ms.database.MemoryDatabase()
    context.pre_tuning(1 << 30, BATCH, None, database, _cost_model())
    return _Search(context, database)


def _learn(search: _Search, times: list[float | None]) -> None:
    context = search.context
    results = [
        ms.runner.RunnerResult(None, "failed") if t is None else ms.runner.RunnerResult([t], None)
        for t in times
    ]
    workload = search.database.commit_workload(context.mod)
    for candidate, seconds in zip(search.proposed, times, strict=True):
        if seconds is not None:
            search.database.commit_tuning_record(
                ms.database.TuningRecord(
                    candidate.sch.trace, workload, [seconds], context.target, candidate.args_info
                )
            )
    _cost_model().update(context, search.proposed, results)
    context.notify_runner_results(search.proposed, results)


@cache
def _cost_model() -> ms.CostModel:
    """One for all kernels, so that each learns from the others."""
    # Or joblib tries a semaphore, which a confined job may not have, and warns.
    os.environ["JOBLIB_MULTIPROCESSING"] = "0"
    # scikit-learn takes a second to import, which only the search's own process should pay.
    from tensorkiln_compiler.tuning.cost_model import TreeModel

    return TreeModel(warm_up=BATCH)
