"""A real worker, on Redis, with real compiles that are crashed, stopped and cancelled."""

import gzip
import itertools
import json
import signal

import pytest

from tests.compiler.building import save_model
from tests.servers import Api, Redis, Worker, is_alive, until
from tests.tiny_models import linear

SECRET = "a-token-that-the-child-must-not-see"
CHAIN = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(2000))
seeds = itertools.count()


@pytest.fixture(scope="module")
def broker():
    with Redis() as server:
        yield server.url


@pytest.fixture(scope="module")
def api(tmp_path_factory, broker):
    settings = {"broker_url": broker, "tuning_url": broker, "max_attempts": 2}
    settings |= {"max_tensor_bytes": "1MB", "max_unpacked_bytes": "8MB", "max_nodes": 1000}
    with Api(tmp_path_factory.mktemp("api"), admin_token=SECRET, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def running(api, broker, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    settings = {"token": SECRET, "broker_url": broker, "max_job_memory": "3GB"}
    with Worker(api, scratch_dir=scratch, **settings) as server:
        server.scratch = scratch
        yield server


@pytest.fixture
def worker(api, running):
    if running.process.poll() is not None:
        running.start()
    api.await_workers(1)
    yield running
    for job in api.client.jobs():
        api.client.cancel(job)
    until(lambda: not running.family("kiln-outer"))
    until(lambda: not list(running.scratch.glob("worker-*/*/")))


def start_tuning(api, worker, seconds=600):
    """A job in its tune stage, and its compile child. Each call has a kernel of its own."""
    seed = next(seeds)
    model = linear(seed, rows=64, inputs=64, outputs=64 + 8 * seed).model
    job = api.client.submit(model, {"target": "native", "tuning": {"seconds": seconds}})
    return job, tuner_of(api, worker, job)


def tuner_of(api, worker, job, attempt=1):
    until(lambda: (now := api.client.job(job)).stage == "tune" and now.attempts == attempt)
    (keeper,) = worker.family("kiln-keeper")
    return next(child for child in keeper.children() if child.name() == "kiln-compile")


def build(api):
    job = api.client.submit(linear(next(seeds)).model, {"target": "native"})
    return api.client.wait(job, 120)


def test_a_crash_fails_that_job_alone_with_its_stage_and_leaves_no_process(api, worker):
    job, child = start_tuning(api, worker)
    assert SECRET not in str(child.environ()) and "redis://" not in str(child.environ())
    descendants = until(lambda: child.children(recursive=True))
    child.send_signal(signal.SIGSEGV)
    error = api.client.wait(job, 60).error
    assert (error.code, error.stage) == ("compiler_crashed", "tune")
    stages = [(stage.name, stage.status) for stage in api.client.report(job).stages]
    assert stages[0] == ("import", "ok") and stages[-1] == ("tune", "failed")
    assert "Segmentation fault" in api.client.log(job)
    assert not any(map(is_alive, descendants))
    assert build(api).status == "succeeded"


def test_a_model_that_asks_for_too_much_is_refused_within_the_caps(api, worker, tmp_path):
    """The worker's caps on memory and time would end these with another code."""
    endless = """(T[1] x) => (T[1] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]>
        F (a) => (b) { c = local.F(a)  b = local.F(c) }"""
    huge = "(T[1] x) => (T[1] y) { z = ConstantOfShape(s)  y = Add(x, z) }"
    uploads = {
        "MAX_TENSOR_BYTES": save_model(tmp_path, huge, s=[10**6, 10**6]).read_bytes(),
        "MAX_NESTING": save_model(tmp_path, endless).read_bytes(),
        "MAX_UNPACKED_BYTES": gzip.compress(bytes(1 << 24)) * 256,
        "MAX_NODES": save_model(tmp_path, f"(T[1] v0) => (T[1] v2000) {{ {CHAIN} }}").read_bytes(),
    }
    for setting, model in uploads.items():
        error = api.client.wait(api.client.submit(model, {"target": "native"}), 60).error
        assert (error.code, error.stage) == ("model_too_large", "import") and setting in error.fix


def test_a_job_that_is_killed_every_time_gives_up_with_the_reason(api, worker):
    job, child = start_tuning(api, worker)
    child.kill()
    tuner_of(api, worker, job, attempt=2).kill()
    job = api.client.wait(job, 60)
    assert (job.error.code, job.error.stage, job.attempts) == ("compiler_killed", "tune", 2)


def test_a_short_build_passes_a_tuning_job_and_cancel_keeps_its_records(api, worker):
    api.client.http.delete("/v1/tuning")
    job, child = start_tuning(api, worker)
    assert build(api).status == "succeeded"
    records = until(lambda: api.client.http.get("/v1/tuning").json())
    child.suspend()
    assert api.client.cancel(job).status == "cancelled"
    until(lambda: not is_alive(child))
    until(lambda: api.client.report(job).signature)
    stored = api.client.http.get("/v1/tuning").json()
    assert [record["kernel"] for record in stored] == [record["kernel"] for record in records]
    request = {"model": job.model, "spec": {"target": "native"}}
    later = api.client.wait(api.client.http.post("/v1/jobs", json=request).json()["id"], 120)
    tuning = api.client.report(later).tuning
    assert (tuning.reused, tuning.trials) == (1, 0)


@pytest.mark.long
def test_two_workers_share_one_jobs_kernels(api, broker, worker, tmp_path):
    graph = "(T[32, 48] x) => (T[32, 24] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
    model = save_model(tmp_path, graph, a=(48, 40), b=(40, 24))
    with Worker(api, token=SECRET, broker_url=broker):
        api.await_workers(2)
        spec = {"target": "native", "tuning": {"trials": 4, "workers": 2}}
        job = api.client.wait(api.client.submit(model, spec), 180)
    assert (job.status, job.verification) == ("succeeded", "passed")
    tuning = api.client.report(job).tuning
    assert ([kernel.trials for kernel in tuning.kernels], tuning.reused) == ([2, 2], 2)


def test_a_hang_ends_at_the_deadline_also_across_a_restart_of_the_service(api, worker):
    def restart(seconds):
        api.kill()
        api.environment["TENSORKILN_MAX_JOB_SECONDS"] = str(seconds)
        api.start()

    restart(2)
    job, child = start_tuning(api, worker, seconds=4)
    child.suspend()
    restart(3600)
    job = api.client.wait(job, 60)
    assert (job.error.code, job.error.stage, job.attempts) == ("deadline_exceeded", "tune", 1)
    assert not is_alive(child)


def test_sigterm_finishes_a_short_job_and_hands_back_a_long_one(api, worker):
    long_job, tuner = start_tuning(api, worker)
    tuner.suspend()
    (forks,) = worker.family("kiln-forks")
    forks.suspend()
    short = api.client.submit(linear(next(seeds)).model, {"target": "native"})
    until(lambda: api.client.job(short).status == "running")
    worker.process.terminate()
    until(lambda: [listed.state for listed in api.client.workers()] == ["draining"])
    forks.resume()
    assert worker.process.wait(90) == 0
    assert (api.client.job(short).status, api.client.job(short).attempts) == ("succeeded", 1)
    assert api.client.job(long_job).waiting.code == "no_worker"
    assert api.client.workers() == [] and not list(worker.scratch.glob("worker-*"))
    lines = [json.loads(line) for line in worker.output().splitlines()]
    assert short.id in {line.get("job") for line in lines}


def test_the_memory_limit_holds_also_without_a_sandbox(api, broker, running):
    running.stop()
    settings = {"token": SECRET, "broker_url": broker, "sandbox": "none"}
    with Worker(api, max_job_memory="20MB", **settings) as small:
        api.await_workers(1)
        spec = {"target": "native", "tuning": {"seconds": 600}}
        job = api.client.wait(api.client.submit(linear(next(seeds)).model, spec), 120)
        assert job.error.code == "out_of_memory" and not small.family("kiln-compile")


@pytest.mark.parametrize(
    ("settings", "code"),
    [({"token": "wrong"}, "unauthorized"), ({"token": SECRET}, "broker_needed")],
)
def test_a_worker_that_cannot_join_says_why(api, settings, code):
    with Worker(api, **settings) as refused:
        assert refused.process.wait(60) == 2 and code in refused.output()
