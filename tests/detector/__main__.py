"""Plants faults in builds of four kinds of model, in each precision, and has them verified."""

import argparse
import sys
import tempfile
from pathlib import Path

from tensorkiln_compiler import pipeline
from tests.detector.models import MODELS
from tests.detector.planting import PRECISIONS, Planted

# A fault is well past rounding once it moves the output this many times as far.
_PAST_ROUNDING = 8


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
    verdicts = {name: planted.verify(fault) for name, fault in planted.faults.items()}
    missed = {name: error_of(each) for name, each in verdicts.items() if each.status != "failed"}
    rounding, scaling = max(map(error_of, honest)), planted.smallest_scaling_caught()
    caught = f"{len(verdicts) - len(missed)} of {len(verdicts)}"
    print(f"{name:11}{precision:11}{rounding:<14.1e}{scaling:<16.2%}{caught}", flush=True)
    failures = [each.reason for each in honest if each.status != "passed"]
    for reason in failures:
        print(f"    an honest build fails: {reason}")
    for fault, error in missed.items():
        print(f"    missed: {fault}, with an error of {error:.1e}")
    return len(failures) + sum(error > _PAST_ROUNDING * rounding for error in missed.values())


def error_of(verification):
    checks = (check for run in verification.runs for check in run.outputs)
    return max((check.relative_l2 or 0 for check in checks), default=0)


if __name__ == "__main__":
    sys.exit(main())
