"""Compiles every one of ONNX's operator tests, and writes docs/operators.md from the result."""

import argparse
import json
import multiprocessing
import os
import secrets
import sys
import tempfile
from collections import Counter, deque
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from tensorkiln import Client
from tensorkiln.embedded import embedded_service
from tensorkiln.probe import probe
from tests.conformance.cases import all_cases, judge
from tests.conformance.page import write_page
from tests.servers import until

_CASES_A_PROCESS = 40
_TOKEN = secrets.token_hex(24)


def _work(cases, url, target, pipe):
    with Client(url, _TOKEN) as client:
        for case in cases:
            with tempfile.TemporaryDirectory() as folder:
                pipe.send(judge(case, client, Path(folder), target))


@contextmanager
def _service(workers):
    with (
        tempfile.TemporaryDirectory() as folder,
        embedded_service(data_dir=folder, workers=workers, admin_token=_TOKEN) as client,
    ):
        until(lambda: len(client.workers()) == workers)  # `cuda` means a worker's GPU.
        yield client.url


def _outcomes(cases, url, target, jobs):
    """Runs batches in child processes, so that a library that crashes costs one case."""
    batches = deque(
        deque(cases[i : i + _CASES_A_PROCESS]) for i in range(0, len(cases), _CASES_A_PROCESS)
    )
    context, running = multiprocessing.get_context("fork"), {}
    while batches or running:
        while batches and len(running) < jobs:
            (reader, writer), batch = context.Pipe(False), batches.popleft()
            running[reader] = (
                context.Process(target=_work, args=(batch, url, target, writer)),
                batch,
            )
            running[reader][0].start()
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="native", help="one that this machine can run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", default="", help="only the tests with this in their names")
    parser.add_argument(
        "--results", type=Path, help="a JSON file to keep; what passed in it is not run again"
    )
    parser.add_argument("--page", type=Path, help="where to write the page of operators")
    args = parser.parse_args()

    cases = [case for case in all_cases() if args.only in case.name]
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    waiting = [case for case in cases if results.get(case.name, [""])[0] != "passed"]
    with _service(args.jobs) as url:
        for case, (outcome, reason) in _outcomes(waiting, url, args.target, args.jobs):
            results[case.name] = outcome, reason
            if outcome != "passed":
                print(f"{outcome:8}{case.name}: {reason[:300]}", flush=True)
            if args.results:
                args.results.write_text(json.dumps(results))
    tally = Counter(results[case.name][0] for case in cases)
    print(
        f"{len(cases)} tests:", ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
    )
    if args.page and not args.only:
        machine = probe()  # Only now: CUDA does not survive a fork.
        device = machine.cpu if args.target == "native" else machine.gpus[0]
        write_page(args.page, cases, results, device.name)
    return int(tally["wrong"] + tally["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
