"""Tuning on the CPU: budgets, records, reuse, and trials that go wrong."""

import os
import time

import numpy as np
import pytest
from tvm import te

from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.request import Listener
from tensorkiln_compiler.schedules.choice import apply_option
from tensorkiln_compiler.tuning import evolution, trial, tuner
from tensorkiln_compiler.tuning.remote import Remote, RemoteError
from tensorkiln_compiler.tuning.steady import steady_times
from tensorkiln_compiler.tuning.tuner import Tuner
from tests.compiler.building import compile_ok, hardware, legalized, save_model

DENSE = "(T[48, 64] x) => (T[48, 96] y) { p = MatMul(x, w)  y = Relu(p) }"


class Collector(Listener):
    def __init__(self):
        self.heard, self.stages = [], []

    def record(self, record):
        self.heard.append(record)

    def progress(self, stage, fraction, message=""):
        self.stages.append((stage, fraction))

    @property
    def stored(self):
        """What a store would keep."""
        best = {}
        for record in self.heard:
            if record.kernel not in best or record.supersedes(best[record.kernel]):
                best[record.kernel] = record
        return list(best.values())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    model, collector = save_model(tmp_path_factory.mktemp("dense"), DENSE, w=(64, 96)), Collector()
    return model, compile_ok(model, listener=collector, tuning={"trials": 4}), collector


def test_a_budget_of_trials_is_kept_and_reported(tuned):
    _, report, collector = tuned
    assert (report.tuning.trials, report.tuning.failed) == (4, 0)
    (kernel,) = report.tuning.kernels
    assert kernel.trials == 4
    assert 0 < kernel.after_us <= kernel.before_us
    assert report.verification.status == "passed"
    fractions = [fraction for _, fraction in collector.stages]
    assert fractions == sorted(fractions)
    assert "tune" in dict(collector.stages)


def test_records_arrive_before_the_search_ends(tuned):
    heard = tuned[2].heard
    assert heard[0].budget == 0 and heard[0].trials < 4
    assert [(record.trials, record.budget) for record in tuned[2].stored] == [(4, 4)]


@pytest.mark.parametrize("tuning", [{}, {"trials": 4}], ids=["reuse", "same budget"])
def test_another_model_with_the_kernel_needs_no_trials(tuned, tuning, tmp_path):
    text = "(T[48, 64] other) => (T[48, 96] out) { a = MatMul(other, v)  out = Relu(a) }"
    model = save_model(tmp_path, text, v=np.ones((64, 96)))
    (record,) = tuned[2].stored
    report = compile_ok(model, records=[record], tuning=tuning)
    assert (report.tuning.trials, report.tuning.reused) == (0, 1)
    assert report.kernels[0].source == record.source


def test_mode_off_ignores_records(tuned):
    assert compile_ok(tuned[0], records=tuned[2].stored, tuning={"mode": "off"}).tuning.reused == 0


def test_an_interrupted_search_goes_on_from_its_record(tuned):
    model, _, first = tuned
    interrupted = first.stored[0].model_copy(update={"budget": 0})
    collector = Collector()
    collector.heard.append(interrupted)
    compile_ok(model, listener=collector, records=[interrupted], tuning={"trials": 1})
    (record,) = collector.stored
    assert record.trials == 5
    assert record.seconds <= interrupted.seconds


def test_a_record_that_no_longer_builds_is_a_warning(tuned):
    broken = (
        tuned[2]
        .stored[0]
        .model_copy(update={"source": "metaschedule", "settings": {"trace": [["nonsense"], []]}})
    )
    report = compile_ok(tuned[0], records=[broken])
    assert report.verification.status == "passed"
    assert report.tuning.reused == 0
    assert "tuning_record_unusable" in {item.code for item in report.diagnostics}


def test_tuning_that_measures_nothing_says_so(tmp_path):
    model = save_model(tmp_path, "(T[0, 4] x) => (T[0, 4] y) { y = Relu(x) }")
    report = compile_ok(model, tuning={"trials": 2})
    (warning,) = [item for item in report.diagnostics if item.code == "tuning_measured_nothing"]
    assert warning.severity == "warning"


def test_metaschedule_proposes_traces_that_replay_and_match(tmp_path):
    build = legalized(save_model(tmp_path, DENSE, w=(64, 96)), "native")
    (kernel,), target = build.kernels, build.request.target
    remote = Remote()
    try:
        first = remote.call(120, evolution.propose, kernel, target, 0, [])
        times = [1e-5 * (1 + index) if index else None for index in range(len(first))]
        second = remote.call(120, evolution.propose, kernel, target, 0, times)
    finally:
        remote.close()
    assert first and second and not any(option in first for option in second)
    default, traced = tmp_path / "default.so", tmp_path / "traced.so"
    build_kernel(kernel.func, target, default, None)
    build_kernel(apply_option(kernel, backend_for(target), second[0]), target, traced, None)
    assert trial.matches(kernel, target, traced, default)


def test_a_kernel_with_one_wrong_element_does_not_match(tmp_path):
    x, cpu = te.placeholder((4096,), "float32"), resolve("native", [hardware()])
    right = te.compute((4096,), lambda i: x[i] * 2)
    wrong = te.compute((4096,), lambda i: x[te.min(i, 4094)] * 2)
    for name, result in (("right", right), ("wrong", wrong)):
        build_kernel(te.create_prim_func([x, result]), cpu, tmp_path / f"{name}.so", None)
    kernel = FusedKernel("double", te.create_prim_func([x, right]))
    assert trial.matches(kernel, cpu, tmp_path / "right.so", tmp_path / "right.so")
    assert not trial.matches(kernel, cpu, tmp_path / "wrong.so", tmp_path / "right.so")


def test_a_kernel_that_misreads_its_indices_does_not_match(tmp_path):
    table, ids = te.placeholder((50, 8), "float32"), te.placeholder((32,), "int64")
    right = te.compute((32, 8), lambda i, j: table[ids[i], j])
    wrong = te.compute((32, 8), lambda i, j: table[ids[i // 2 * 2], j])
    cpu = resolve("native", [hardware()])
    for name, result in (("right", right), ("wrong", wrong)):
        build_kernel(te.create_prim_func([table, ids, result]), cpu, tmp_path / f"{name}.so", None)
    kernel = FusedKernel("take", te.create_prim_func([table, ids, right]))
    assert trial.matches(kernel, cpu, tmp_path / "right.so", tmp_path / "right.so")
    assert not trial.matches(kernel, cpu, tmp_path / "wrong.so", tmp_path / "right.so")


def test_a_remote_lasts_and_is_replaced_after_a_crash_or_a_hang():
    remote = Remote()
    try:
        first = remote.call(60, os.getpid)
        with pytest.raises(RemoteError, match=r"failed.*No such file"):
            remote.call(60, os.stat, "/no/such/file")
        assert remote.call(60, os.getpid) == first
        with pytest.raises(RemoteError, match="crashed"):
            remote.call(60, os._exit, 9)
        with pytest.raises(RemoteError, match="timed out"):
            remote.call(0.2, time.sleep, 60)
        assert remote.call(60, os.getpid) != first
    finally:
        remote.close()


def test_a_layer_of_resnet50_finds_its_h100_record_in_a_new_service(tmp_path):
    """This fails if a change gives kernels other keys, which would orphan every stored record."""
    text = """(T[1, 64, 56, 56] x) => (T[1, 64, 56, 56] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w, b)  y = Relu(c) }"""
    model = save_model(tmp_path, text, "float16", w=(64, 64, 3, 3), b=(64,))
    assert compile_ok(model, "h100", verify="off").tuning.reused == 1


def test_a_disturbed_turn_is_taken_again():
    champion, challenger = iter([12.0, 1.0, 9.0, 1.1]), iter([1.2, 1.3, 1.2, 1.4])
    assert steady_times([champion.__next__, challenger.__next__]) == [[1.0, 1.1], [1.2, 1.2]]


def disturb(monkeypatch, turns):
    """The first measurements never agree."""
    times, run = iter(2.0**-n for n in range(8, 8 + turns)), Tuner._run

    def disturbed(self, function, *arguments):
        return (function is trial.measure and next(times, 0)) or run(self, function, *arguments)

    monkeypatch.setattr(Tuner, "_run", disturbed)
    monkeypatch.setattr(tuner, "_PAUSE_SECONDS", 0)


def test_a_disturbance_at_the_start_does_not_end_tuning(tmp_path, monkeypatch):
    disturb(monkeypatch, 12)
    report = compile_ok(save_model(tmp_path, DENSE, w=(64, 96)), tuning={"trials": 1})
    assert report.tuning.trials == 1


def test_times_that_never_agree_leave_no_record(tmp_path, monkeypatch):
    disturb(monkeypatch, 500)
    model, listener = save_model(tmp_path, DENSE, w=(64, 96)), Collector()
    report = compile_ok(model, listener=listener, tuning={"trials": 2})
    assert not listener.heard
    assert "tuning_measured_nothing" in {each.code for each in report.diagnostics}
