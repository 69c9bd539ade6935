"""Builds a tiny, randomly weighted model of each architecture in transformers and timm, and
compares it with eager PyTorch. A run goes on from where the last one stopped."""

import argparse
import gc
import hashlib
import json
import multiprocessing
import os
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tensorkiln_compiler import frontends, pipeline

SECONDS_FOR_A_STEP = 900
LEAST_SHARE = 0.95


def architectures():
    """Imports all that the steps need, so that no forked child has to."""
    from tests.zoo.vision import import_torchvision

    import_torchvision()
    import transformers.generation.utils
    import transformers.modeling_layers
    import transformers.modeling_utils

    from tests.zoo.tiny import from_timm, from_transformers

    transformers.logging.set_verbosity_error()
    libraries = {"transformers": from_transformers, "timm": from_timm}
    found = {
        f"{key}.{name}": (each, name) for key, each in libraries.items() for name in each.names()
    }
    # In a fixed, mixed order, so that any part of a run is a fair sample.
    return dict(sorted(found.items(), key=lambda item: hashlib.sha256(item[0].encode()).digest()))


def outcome_of(step, record, again):
    """Runs a step in a child, unless `record` has its result from an earlier run."""

    def run():
        with record.with_suffix(".log").open("w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        outcome, detail = step()
        detail = " ".join(detail.split())[:600]
        record.write_text(json.dumps([outcome, detail, round(time.process_time(), 1)]))

    if not record.exists() or json.loads(record.read_text())[0] in again:
        record.unlink(missing_ok=True)
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join(SECONDS_FOR_A_STEP)
        child.kill()
        child.join()
        if not record.exists():
            detail = f"exit status {child.exitcode}; see {record.with_suffix('.log')}"
            record.write_text(json.dumps(["crashed", detail, 0]))
    return json.loads(record.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as transformers.bert or timm.resnet")
    parser.add_argument("--target", default="native", help="one that this machine can run")
    parser.add_argument("--precision", choices=["model", "int8"], default="model")
    parser.add_argument("--folder", type=Path, default=Path("build/zoo-tiny"))
    parser.add_argument("--count", type=int, help="stop after this many exported models")
    parser.add_argument("--import-only", action="store_true", help="only look for refusals")
    parser.add_argument("--again", nargs="+", default=[], metavar="OUTCOME",
                        help="repeat the steps that ended so, such as refused")  # fmt: skip
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    pipeline.preload()
    frontends.preload_pytorch()
    from tests.zoo.tiny import steps

    known, left_out, tally = architectures(), Counter(), Counter()
    if unknown := set(args.names) - set(known):
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")
    gc.freeze()
    step, good = (steps.convert, "imported") if args.import_only else (steps.build, "passed")
    for name in args.names or known:
        if tally.total() == args.count:
            break
        folder = args.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        export = partial(steps.export, *known[name], folder)
        outcome, detail, seconds = outcome_of(export, folder / "export.json", args.again)
        if outcome == "exported":
            record = folder / f"{step.__name__}-{args.target}-{args.precision}.json"
            outcome, detail, seconds = outcome_of(
                partial(step, folder, args.target, args.precision), record, args.again
            )
            tally[outcome] += 1
        else:
            left_out[outcome] += 1
        print(f"{name:44}{outcome:15}{seconds:6.1f} s  {detail[:200]}", flush=True)
    print(f"{tally[good]} of {tally.total()} {good}: {dict(tally)}. Left out: {dict(left_out)}.")
    return int(tally[good] < LEAST_SHARE * tally.total() or tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
