"""Builds one model ten times, five of them beside a busy loop, and checks the reports' times.

No two may be judged to differ. Their spreads can part where the machine's own speed drifts.
"""

import itertools
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.cpu_models import model_file
from tensorkiln import embedded_service
from tensorkiln.contract.speed import compare_speed


@contextmanager
def busy_loop():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    spec, reports = {"target": "native", "cache": "refresh"}, []
    with tempfile.TemporaryDirectory() as folder, embedded_service(data_dir=Path(folder)) as client:
        for is_busy in [False, True] * 5:
            with busy_loop() if is_busy else nullcontext():
                reports.append(client.compile(model_file("minilm"), spec).report)
            print("busy" if is_busy else "idle", reports[-1].latency.spell(), flush=True)
    outcomes = [compare_speed(*pair).outcome for pair in itertools.combinations(reports, 2)]
    wrong = outcomes.count("faster") + outcomes.count("slower")
    print(f"Of {len(outcomes)} pairs, {outcomes.count('alike')} agree and {wrong} disagree")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
