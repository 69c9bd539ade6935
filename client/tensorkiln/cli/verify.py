"""`tensorkiln verify`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from tensorkiln.cli.printing import print_json, say
from tensorkiln.cli.service import EXIT_JOB_FAILED, connect, talks_to_service
from tensorkiln.contract.problem import KilnError


def configure(parser: argparse.ArgumentParser) -> None:
    """Check and time a bundle's library on this machine."""
    parser.add_argument("bundle", type=Path, help="a job's bundle, as a zip archive or unpacked")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU (0)")
    talks_to_service(parser, _verify, if_asked="attach the outcome to the job")


def _verify(options: argparse.Namespace) -> int:
    from tensorkiln.loading.bundle import check_bundle, open_bundle

    with tempfile.TemporaryDirectory() as scratch:
        bundle = open_bundle(options.bundle, Path(scratch))
        check = check_bundle(bundle, options.device)
    if not options.json:
        say(f"{'Passed' if check.passed else 'FAILED'} on {check.device}", *check.findings)
        if check.spread_ms:
            low, high = check.spread_ms
            say(f"{check.median_ms:.4g} ms a call ({low:.4g} to {high:.4g}), on the check's inputs")
    if options.server:
        if bundle.job is None:
            fix = "Download the bundle again, or leave out --server."
            raise KilnError("invalid_bundle", "The bundle does not name its job.", fix)
        with connect(options) as client:
            client.attach_check(bundle.job, check)
    if options.json:
        print_json(check.model_dump(mode="json"))
    return 0 if check.passed else EXIT_JOB_FAILED
