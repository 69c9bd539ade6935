"""The model that steers MetaSchedule's search."""

import sys
from types import ModuleType

import numpy as np
import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

from tensorkiln_compiler.tuning import evolution
from tensorkiln_compiler.tuning.cost_model import TreeModel


def test_it_learns_which_schedules_are_fast_and_ranks_new_ones_by_that(monkeypatch):
    # As in the search, which has no use for TVM's intrinsics and the minute that they take.
    monkeypatch.setitem(sys.modules, evolution._INTRINSICS, ModuleType(evolution._INTRINSICS))
    x = te.placeholder((1024, 64), name="x")
    module = tvm.IRModule({"main": te.create_prim_func([x, topi.exp(x)])})
    context = ms.TuneContext(module, target=tvm.target.Target({"kind": "llvm", "num-cores": 2}))

    def candidate(tile, vectorized):
        schedule = tvm.s_tir.Schedule(module)
        rows, columns = schedule.get_loops(schedule.get_sblock("compute"))
        schedule.split(rows, [None, tile])
        if vectorized:
            schedule.vectorize(columns)
        return ms.MeasureCandidate(schedule, [])

    timed = [(tile, vectorized) for tile in (2, 8, 32, 128) for vectorized in (False, True)]
    results = [
        ms.runner.RunnerResult([1.0 if vectorized else 5.0], None) for _, vectorized in timed
    ]
    results[0] = ms.runner.RunnerResult(None, "failed")
    model = TreeModel(warm_up=8)
    new = [candidate(tile, vectorized) for vectorized in (False, True) for tile in (4, 64)]
    assert model.predict(context, new).shape == (4,)
    model.update(context, [candidate(*each) for each in timed], results)
    scores = model.predict(context, new)
    assert np.all(scores[:2] < 0.4) and np.all(scores[2:] > 0.8)
