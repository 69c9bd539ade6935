from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln.contract.problem import KilnError
from tests.servers import until
from tests.service.driver import H100, problem, record

pytestmark = pytest.mark.usefixtures("database")
TUNE = {"seconds": 100}


def test_of_many_claims_through_two_api_processes_one_wins(start):
    apis = [start(), start()]
    apis[0].join()
    job = apis[0].submit()
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda n: apis[n % 2].try_claim(job).status_code, range(8))
    assert sorted(statuses) == [201] + [409] * 7


def test_a_wait_ends_when_another_api_process_ends_the_job(start):
    first, second = start(), start()
    job = first.submit()
    assert first.job(job, wait=0.05)["status"] == "queued"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.job, job, wait=300)
        until(lambda: first.http.app.state.watcher._versions)
        second.ok("POST", f"/v1/jobs/{job['id']}/cancel")
        assert waiting.result(60)["status"] == "cancelled"


def test_a_silent_worker_is_fenced_off_and_attempts_are_capped(start):
    api = start(lease_seconds=1, max_attempts=2)

    def claim():
        api.join()
        return api.claim(job)

    job = api.submit()
    stale = claim()
    until(lambda: api.job(job)["status"] == "queued")
    fresh = claim()
    assert api.beat(fresh, steps=[{"stage": "legalize", "progress": 0.2}])
    assert not api.beat(stale)
    assert problem(api.conclude(stale, "failed"), 409) == "lease_refused"
    error = api.job(job, wait=60)["error"]
    assert (error["code"], error["stage"]) == ("worker_lost", "legalize")
    assert "2 attempts" in error["detail"]


def test_the_service_ends_a_job_whose_worker_ignores_the_deadline(start):
    api = start(lease_seconds=1, max_job_seconds=0.1)
    job = api.submit()
    api.join()
    lease = api.claim(job)
    until(lambda: not api.beat(lease))
    assert api.job(job)["error"]["code"] == "deadline_exceeded"


def test_a_released_job_keeps_its_records_its_attempts_and_the_rest_of_its_budget(start):
    api = start(max_attempts=1)
    api.join("gpu", H100)
    job = api.submit(tuning=TUNE | {"trials": 50})
    lease = api.claim(job, "gpu", "tune")
    api.beat(lease, records=[record(), record("cuda/sm_80")], tuning_seconds=70, tuning_trials=8)
    api.conclude(lease, "released")
    again = api.claim(job, "gpu", "tune")
    budget = again.spec.tuning
    assert (api.look_up(again), budget.seconds, budget.trials) == ([record()], 30, 42)
    assert len(api.ok("GET", "/v1/tuning")) == 1


def test_a_cancelled_job_stays_so_and_keeps_its_last_records(api):
    api.join("gpu", H100)
    job = api.submit(tuning=TUNE)
    lease = api.claim(job, "gpu", "tune")
    api.ok("POST", f"/v1/jobs/{job['id']}/cancel")
    assert not api.beat(lease, records=[record()])
    api.succeed(lease)
    assert api.job(job)["status"] == "cancelled"
    assert problem(api.call("GET", f"/v1/jobs/{job['id']}/artifact"), 409) == "no_artifact"
    assert len(api.ok("GET", "/v1/tuning")) == 1


def test_jobs_go_to_the_hardware_and_the_lane_that_they_need(api):
    api.join()
    api.join("gpu", H100)

    def takers(**spec):
        slots = [(worker, lane) for worker in ("cpu", "gpu") for lane in ("build", "tune")]
        found, job = [], api.submit(**spec)
        for slot in slots:
            if (answer := api.try_claim(job, *slot)).is_success:
                found.append(" ".join(slot))
                api.ok(
                    "POST",
                    f"/v1/leases/{job['id']}/{answer.json()['attempt']}/outcome",
                    json={"status": "released"},
                )
        return found

    assert takers() == ["gpu build"]
    assert takers(tuning=TUNE) == ["gpu tune"]
    assert takers(verify="off") == ["cpu build", "gpu build"]
    assert takers(target="rtx 4090", tuning=TUNE) == ["cpu build", "gpu build"]
    assert takers(target="rtx 4090", verify="require") == []


def test_a_program_moves_on_to_a_worker_with_pytorch_if_there_is_one(api):
    error = KilnError("torch_not_installed", "No PyTorch.", "Install it.").problem.model_dump()
    api.join("bare")
    api.conclude(api.claim(alone := api.submit(), "bare"), "failed", error=error)
    assert api.job(alone)["error"]["code"] == "torch_not_installed"

    api.join("full", toolchain={"compiler": "1", "torch": "2.13.0"})
    api.conclude(api.claim(job := api.submit(), "bare"), "failed", error=error)
    assert api.try_claim(job, "bare").status_code == 409
    api.succeed(api.claim(job, "full"))
    assert api.job(job)["status"] == "succeeded"


def test_a_job_that_nobody_can_take_says_so_and_does_not_wait_for_ever(start):
    api = start(lease_seconds=1, max_queue_seconds=0.5)
    api.join()
    job = api.submit(verify="require")
    assert job["waiting"]["code"] == "no_worker" and "h100" in job["waiting"]["detail"].lower()
    assert api.job(job, wait=60)["error"]["code"] == "no_worker"


def test_native_means_the_cpu_of_the_worker_that_comes_later(api):
    assert "architecture" in api.post_job(target="cuda").text
    job = api.submit(target="native")
    assert job["waiting"]["code"] == "no_worker"
    cpu = {"name": "Graviton", "arch": "aarch64", "mcpu": "neoverse-n1", "cores": 4}
    api.join(hardware={"cpu": cpu})
    lease = api.claim(job)
    assert lease.target.resolved["mcpu"] == "neoverse-n1"
    api.succeed(lease)
    assert api.submit(target="native")["cached"]


def test_tuning_is_split_among_workers_and_the_build_uses_it_all(api):
    for name in ("a", "b"):
        api.join(name, H100)
    job = api.submit(tuning={"trials": 5, "workers": 8})
    assert [listed["id"] for listed in api.ok("GET", "/v1/jobs")] == [job["id"]]
    parts = until(lambda: len(found := api.woken()) == 2 and found)
    leases = [api.claim({"id": part}, name, "tune") for part, name in zip(parts, "ab", strict=True)]
    shares = sorted((lease.part, lease.spec.tuning.trials) for lease in leases)
    assert shares == [((0, 2), 3), ((1, 2), 2)]
    for lease in leases:
        assert api.try_claim(job, "a").status_code == 409
        api.beat(lease, records=[record(kernel=f"k{lease.part[0]}")])
        api.succeed(lease, trials=lease.spec.tuning.trials)
    until(lambda: job["id"] in api.woken())
    final = api.claim(job, "a")
    assert (final.spec.tuning.mode, len(api.look_up(final, "k0", "k1"))) == ("reuse", 2)
    api.succeed(final)
    assert api.ok("GET", f"/v1/jobs/{job['id']}/report")["tuning"]["trials"] == 5


def test_a_lost_message_is_sent_again(start):
    api = start(lease_seconds=2)
    api.join()
    job = api.submit()
    until(api.woken)
    for message in (api.service.settings.data_dir / "queue").glob("*.msg"):
        message.unlink()
    assert until(lambda: api.join() and api.woken()) == [job["id"]]
