"""Runs cases through a service of its own."""

import multiprocessing
import secrets
import tempfile
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

from tensorkiln import Client
from tensorkiln.sdk.embedded import embedded_service
from tests.conformance.cases import judge
from tests.servers import until

_CASES_A_PROCESS = 45


def _work(cases, address, target, pipe):
    with Client(*address) as client:
        for case in cases:
            with tempfile.TemporaryDirectory() as folder:
                pipe.send(judge(case, client, Path(folder), target))


def outcomes(cases, target, jobs):
    """Each case with its outcome and the reason."""
    token = secrets.token_hex(24)
    with (
        tempfile.TemporaryDirectory() as folder,
        embedded_service(data_dir=folder, workers=jobs, admin_token=token) as client,
    ):
        until(lambda: len(client.workers()) == jobs)  # `cuda` means a worker's GPU.
        yield from _in_batches(cases, (client.url, token), target, jobs)


def _in_batches(cases, address, target, jobs):
    """In child processes, so that a library that crashes costs one case."""
    count = max(jobs, len(cases) // _CASES_A_PROCESS // jobs * jobs)
    batches = deque(deque(cases[i::count]) for i in range(min(count, len(cases))))
    # Importing TVM may have started CUDA here, and a forked child could not use it.
    context, running = multiprocessing.get_context("spawn"), {}
    while batches or running:
        while batches and len(running) < jobs:
            (reader, writer), batch = context.Pipe(False), batches.popleft()
            child = context.Process(
                target=_work, args=(batch, address, target, writer), daemon=True
            )
            running[reader] = child, batch
            child.start()
            writer.close()
        for reader in wait(list(running)):
            child, batch = running[reader]
            try:
                outcome = reader.recv()
            except EOFError:
                running.pop(reader)[0].join()
                if not batch:
                    continue
                outcome = "crashed", f"exit code {child.exitcode}"
                batches += [deque(list(batch)[1:])]
            yield batch.popleft(), outcome
