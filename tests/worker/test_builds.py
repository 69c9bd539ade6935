import hashlib
import os

import numpy as np
import pytest

import tensorkiln
from tensorkiln_worker.sandbox import LEVELS
from tests.tiny_models import linear


def test_a_model_becomes_a_verified_library_and_is_built_once(service, tmp_path):
    layer = linear(seed=101)
    twins = [service.submit(layer.model, {"target": "native"}) for _ in "12"]
    events = list(service.events(twins[0]))
    job, twin = map(service.wait, twins)
    assert (job.status, job.verification, job.cached, twin.cached) == (
        *("succeeded", "passed"),
        *(False, True),
    )
    report, library = service.report(job), service.download(twin, tmp_path / "model.so")
    assert report.artifact.sha256 == hashlib.sha256(library.read_bytes()).hexdigest()
    x = np.random.default_rng(0).standard_normal((1, 8), dtype=np.float32)
    np.testing.assert_allclose(
        tensorkiln.load(library)(x), x @ layer.weight + layer.bias, rtol=1e-4, atol=1e-5
    )
    stages = [stage.name for stage in report.stages]
    assert list(dict.fromkeys(event.stage for event in events if event.stage)) == stages
    assert [event.progress for event in events] == sorted(event.progress for event in events)
    assert all(stage in service.log(job) for stage in stages)


def test_a_file_that_is_no_model_fails_with_its_stage_and_a_report(service):
    job = service.wait(service.submit(b"", {"target": "native"}))
    assert (job.status, job.error.stage, job.attempts) == ("failed", "import", 1)
    assert service.report(job).error == job.error
    with pytest.raises(tensorkiln.KilnError, match="no library"):
        service.download(job, "never.so")


@pytest.mark.gpu
@pytest.mark.parametrize("level", LEVELS[:-1])
def test_the_gpu_works_at_each_level_of_confinement(level, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_SANDBOX", level)
    with tensorkiln.embedded_service(data_dir=tmp_path) as service:
        job = service.wait(service.submit(linear(seed=103).model, {"target": "cuda"}))
        assert (job.verification, service.workers()[0].sandbox) == ("passed", level)


@pytest.mark.parametrize("level", ["namespaces", "landlock"])
@pytest.mark.long
def test_each_layer_of_confinement_alone_lets_a_job_tune(level, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_SANDBOX", level)
    model = linear(seed=104, rows=64, inputs=64, outputs=64).model
    with tensorkiln.embedded_service(data_dir=tmp_path) as service:
        build = service.compile(model, {"target": "native", "tuning": {"trials": 2}}, timeout=400)
        assert (build.job.verification, service.workers()[0].sandbox) == ("passed", level)
        assert build.report.tuning.trials > build.report.tuning.failed


@pytest.mark.parametrize("target", ["native", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_confined_child_runs_the_library_on_its_hardware(service, target):
    job = service.wait(service.submit(linear(seed=102).model, {"target": target}))
    (worker,) = service.workers()
    if worker.sandbox == "none" and target == "native" and not os.environ.get("CI"):
        pytest.skip("this kernel has neither Landlock nor user namespaces")
    assert worker.sandbox != "none" and job.verification == "passed"
