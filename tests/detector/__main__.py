"""Plants faults in builds of four kinds of model, in each precision, and has them verified."""

import argparse
import sys
import tempfile
from pathlib import Path

from tensorkiln_compiler import pipeline
from tests.detector.models import MODELS
from tests.detector.planting import PRECISIONS, Planted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="native", help="one that this machine can run")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS)
    args = parser.parse_args()
    usual = [name for name in PRECISIONS if name != "tf32" or args.target != "native"]
    print(f"{'MODEL':11}{'PRECISION':11}{'HONEST ERROR':14}{'SCALING CAUGHT':16}FAULTS CAUGHT")
    problems = 0
    for name in args.models:
        for precision in args.precisions or usual:
            with tempfile.TemporaryDirectory() as folder:
                problems += check(
                    Planted(Path(folder), name, precision, args.target), name, precision
                )
    return int(problems > 0)


def check(planted, name, precision):
    """Prints a row, and gives the number of wrong verdicts."""
    # Knobs change what is fused, so the model is also built as a user would build it.
    honest = [pipeline.compile_model(planted.request).verification, planted.verify({})]
    wrong = [f"an honest build: {each.reason}" for each in honest if each.status != "passed"]
    errors = [check.relative_l2 for run in honest[0].runs for check in run.outputs]
    missed = [n for n, fault in planted.faults.items() if planted.verify(fault).status != "failed"]
    caught = f"{len(planted.faults) - len(missed)} of {len(planted.faults)}"
    scaling = planted.smallest_scaling_caught()
    print(
        f"{name:11}{precision:11}{max(errors, default=0):<14.1e}{scaling:<16.2%}{caught}",
        flush=True,
    )
    for problem in (*wrong, *missed):
        print(f"    misjudged: {problem}", flush=True)
    return len(wrong) + len(missed)


if __name__ == "__main__":
    sys.exit(main())
