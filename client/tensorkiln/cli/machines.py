"""`tensorkiln targets` and `tensorkiln doctor`. All commands import this, so it imports little."""

from __future__ import annotations

import argparse
import json
import os
from typing import TYPE_CHECKING

from tensorkiln.cli.printing import print_json, say

if TYPE_CHECKING:
    from tensorkiln.contract.hardware import Hardware
    from tensorkiln.targets import TargetEntry


def targets(parser: argparse.ArgumentParser) -> None:
    """List the targets, show what one stands for, or print this machine's."""
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("name", nargs="?", help="print this target, completed and repaired")
    choice.add_argument("--detect", action="store_true", help="print this machine's, for --target")
    parser.add_argument("--server", metavar="URL", help="ask about its workers, not this machine")
    parser.add_argument("--json", action="store_true", help="list the catalogue as JSON")
    parser.set_defaults(run=_targets)


def doctor(parser: argparse.ArgumentParser) -> None:
    """Check this machine's toolchain, and say what to install."""
    parser.add_argument("target", nargs="*", help="fail unless these can be built too")
    parser.set_defaults(run=_doctor)


def _targets(options: argparse.Namespace) -> None:
    from tensorkiln.targets import catalogue, resolve
    from tensorkiln.targets.probe import probe

    server = options.server or os.environ.get("TENSORKILN_SERVER")
    if options.detect:
        hardware = probe()
        target = resolve("cuda" if hardware.gpus else "native", [hardware.without_tools()])
        print(json.dumps(target.resolved))
    elif options.name is not None:
        fleet = _served_fleet(server) if server else [probe()]
        print_json(resolve(options.name, fleet).model_dump(mode="json"))
    else:
        entries = _served_catalogue(server) if server else catalogue([probe()])
        if options.json:
            print_json([entry.model_dump() for entry in entries])
        else:
            _print_catalogue(entries)


def _served_fleet(server: str) -> list[Hardware]:
    from tensorkiln.sdk.client import Client

    with Client(server) as client:
        return [worker.hardware for worker in client.workers()]


def _served_catalogue(server: str) -> list[TargetEntry]:
    from tensorkiln.sdk.transport import Transport
    from tensorkiln.targets import TargetEntry

    answer = Transport.from_environment(server).request("GET", "/v1/targets")
    return [TargetEntry.model_validate(entry) for entry in answer.json()]


def _print_catalogue(entries: list[TargetEntry]) -> None:
    print(f"{'NAME':19}{'BUILDS FOR':30}{'NOW':18}LIMITS")
    for entry in entries:
        now = "build, run, tune" if entry.can_tune else "build" if entry.can_build else "-"
        say(f"{entry.name:19}{entry.key or entry.kind:29} {now:18}{_limits(entry)}".rstrip())
    if any(entry.note for entry in entries):
        print("\n`tensorkiln targets NAME` says why one marked - cannot be built.")


def _limits(entry: TargetEntry) -> str:
    units = {
        "multiprocessors": (1, "SMs"),
        "threads_per_block": (1, "threads"),
        "shared_memory_per_block": (1024, "KB shared"),
        "memory_bytes_per_second": (1e9, "GB/s"),
        "fp16_flops": (1e12, "fp16 TFLOPS"),
        "vector_bits": (1, "bit vectors"),
    }
    known = ((entry.limits[name], *unit) for name, unit in units.items() if name in entry.limits)
    return ", ".join(f"{value / scale:g} {unit}" for value, scale, unit in known)


def _doctor(options: argparse.Namespace) -> None:
    from tensorkiln.cli.doctor import examine
    from tensorkiln.contract.problem import KilnError

    findings = examine(options.target)
    for finding in findings:
        mark = "ok" if not finding.fix else "FAILED" if finding.required else "absent"
        say(f"{mark:8}{finding.subject}: {finding.found}")
        if finding.fix:
            say(f"{'':8}{finding.fix}")
    if failed := [each.subject for each in findings if each.fix and each.required]:
        raise KilnError(
            "toolchain_missing", f"These checks failed: {', '.join(failed)}.", "See above for each."
        )
