"""Compiles every one of ONNX's operator tests, and writes docs/operators.md from the result."""

import argparse
import json
import os
import sys
from collections import Counter
from pathlib import Path

from tensorkiln.targets.probe import probe
from tests.conformance.cases import all_cases
from tests.conformance.page import keep_run, write_page
from tests.conformance.running import outcomes

# So many in a row are a fault of the machine or the set-up, and the rest would go the same way.
_MOST_CRASHES_IN_A_ROW = 30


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
    crashes = 0
    for case, (outcome, reason) in outcomes(waiting, args.target, args.jobs):
        results[case.name] = outcome, reason
        if outcome != "passed":
            print(f"{outcome:8}{case.name}: {reason[:300]}", flush=True)
        if args.results:
            args.results.write_text(json.dumps(results))
        crashes = crashes + 1 if outcome == "crashed" else 0
        if crashes == _MOST_CRASHES_IN_A_ROW:
            return f"Stopped after {crashes} crashes in a row."
    tally = Counter(results[case.name][0] for case in cases)
    print(
        f"{len(cases)} tests:", ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
    )
    if args.page and not args.only:
        machine = probe()
        kind, device = ("cpu", machine.cpu) if args.target == "native" else ("gpu", machine.gpus[0])
        keep_run(kind, device.name, cases, results)
        write_page(args.page, cases)
    return int(tally["wrong"] + tally["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
