"""Time from upload to a verified library of a one-layer model, and from a cancel to a free worker.

python -m benchmarks.service_latency [--redis]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack

from tensorkiln import Client, Job, embedded_service
from tests.servers import Redis, until
from tests.tiny_models import linear

ROUNDS = 15


def fetch_library(client: Client, model: bytes, *, cached: bool) -> float:
    began = time.perf_counter()
    answer = client.http.post("/v1/jobs", files={"model": model}, data={"target": "native"})
    job = client.wait(Job.model_validate_json(answer.raise_for_status().content))
    client.http.get(f"/v1/jobs/{job.id}/artifact").raise_for_status()
    seconds = time.perf_counter() - began
    assert (job.verification, job.cached) == ("passed", cached), job
    return seconds


def cancel_until_next_starts(client: Client, models: list[bytes]) -> list[float]:
    spec, times = {"target": "native", "tuning": {"seconds": 600}}, []
    running, *queued = (client.submit(model, spec) for model in models)
    for following in queued:
        next(event for event in client.events(running) if event.stage == "tune")
        began = time.perf_counter()
        client.cancel(running)
        next(event for event in client.events(following) if event.status == "running")
        times.append(time.perf_counter() - began)
        running = following
    return times


def show(name: str, seconds: list[float]) -> None:
    first, median, most = (1000 * x for x in (seconds[0], statistics.median(seconds), max(seconds)))
    print(f"{name:10} median {median:.0f} ms, first {first:.0f}, most {most:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--redis", action="store_true", help="in place of the local broker")
    # Each has its own shape, so that no build is helped by an earlier one.
    models = [linear(seed, outputs=16 + seed).model for seed in range(ROUNDS)]
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        settings = {"data_dir": f"{folder}/data", "cache_dir": f"{folder}/cache"}
        if parser.parse_args().redis:
            settings["broker_url"] = cleanup.enter_context(Redis()).url
        client = cleanup.enter_context(embedded_service(**settings))
        until(lambda: client.http.get("/readyz").is_success)
        show("build", [fetch_library(client, model, cached=False) for model in models])
        show("cache hit", [fetch_library(client, model, cached=True) for model in models])
        show("cancel", cancel_until_next_starts(client, models[:6]))


if __name__ == "__main__":
    main()
