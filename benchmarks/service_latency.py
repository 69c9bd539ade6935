"""Time from upload to a verified library of a one-layer model, built and from the cache.

python -m benchmarks.service_latency
"""

from __future__ import annotations

import statistics
import tempfile
import time

from tensorkiln import Client, Job, embedded_service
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


def main() -> None:
    # Each has its own shape, so that no build is helped by an earlier one.
    models = [linear(seed, outputs=16 + seed).model for seed in range(ROUNDS)]
    with (
        tempfile.TemporaryDirectory() as folder,
        embedded_service(data_dir=f"{folder}/data", cache_dir=f"{folder}/cache") as client,
    ):
        while not client.http.get("/readyz").is_success:
            time.sleep(0.2)
        for name, cached in (("build", False), ("cache hit", True)):
            times = [1000 * fetch_library(client, model, cached=cached) for model in models]
            median = statistics.median(times)
            print(f"{name:10} median {median:.0f} ms, first {times[0]:.0f}, most {max(times):.0f}")


if __name__ == "__main__":
    main()
