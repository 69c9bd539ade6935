import threading

import pytest

from tensorkiln_compiler import cpu_lock
from tensorkiln_compiler.pipeline import compile_model
from tensorkiln_compiler.request import Listener
from tensorkiln_compiler.tuning import tuner
from tests.compiler import building
from tests.tiny_models import linear


@pytest.fixture
def lock(tmp_path):
    (path := tmp_path / "compiling.lock").touch()
    return path


def request_for(lock, **spec):
    (model := lock.with_name("model.onnx")).write_bytes(linear(rows=13).model)
    return building.request_for(model, verify="off", **spec).model_copy(update={"cpu_lock": lock})


def test_jobs_compile_together_and_a_measurement_waits_for_the_last(lock):
    with cpu_lock.compiling(lock) as first:
        with cpu_lock.compiling(lock) as second:
            assert first and second
        with cpu_lock.alone(lock, 0.02) as is_alone:
            assert not is_alone
    with cpu_lock.alone(lock, 0) as is_alone:
        assert is_alone


def test_a_build_waits_for_a_measurement(lock):
    began, stages = threading.Event(), []

    class Watcher(Listener):
        def progress(self, stage, fraction, message=""):
            began.set()

        def snapshot(self, report):
            stages[:] = [stage.name for stage in report.stages]

    build = threading.Thread(target=compile_model, args=(request_for(lock), Watcher()))
    with cpu_lock.alone(lock, 0):
        build.start()
        assert began.wait(30)
        build.join(0.5)
        assert stages == []
    build.join()
    assert "build" in stages


def test_tuning_measures_nothing_while_another_job_compiles(lock, monkeypatch):
    monkeypatch.setattr(tuner, "_WAITING_SECONDS", 0.2)
    with cpu_lock.compiling(lock):
        report = compile_model(request_for(lock, tuning={"trials": 2}))
    assert report.error is None
    assert (report.tuning.trials, report.tuning.kernels) == (0, [])
    assert "tuning_measured_nothing" in [each.code for each in report.diagnostics]
