"""`tensorkiln jobs`, `logs`, `cancel` and `report`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.cli.printing import print_json, say, spell, summary
from tensorkiln.cli.service import connect, talks_to_service
from tensorkiln.contract.plain_text import harmless
from tensorkiln.hosting.terminal import tell

if TYPE_CHECKING:
    from tensorkiln.contract.job import Job
    from tensorkiln.sdk.client import Client

_PAGE = 1000


def jobs(parser: argparse.ArgumentParser) -> None:
    """List jobs, newest first."""
    add = parser.add_argument
    add("--status", choices=["queued", "running", "succeeded", "failed", "cancelled"])
    add("--label", action="append", default=[], metavar="KEY[=VALUE]", help="may be repeated")
    add("--name", help="a part of the model's name")
    add("--target", help="a part of the target's name")
    add("--search", metavar="WORDS", help="of the name, target or labels, or a job's id")
    add("--limit", type=int, default=20, help="how many to list (20)")
    talks_to_service(parser, _jobs)


def logs(parser: argparse.ArgumentParser) -> None:
    """Print a job's log."""
    parser.add_argument("job")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    talks_to_service(parser, _logs)


def cancel(parser: argparse.ArgumentParser) -> None:
    """Cancel jobs. Their tuning records are kept."""
    parser.add_argument("job", nargs="+")
    talks_to_service(parser, _cancel)


def report(parser: argparse.ArgumentParser) -> None:
    """Summarise a job's report, or save it."""
    parser.add_argument("job")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=".html, or else JSON")
    talks_to_service(parser, _report)


def _jobs(options: argparse.Namespace) -> None:
    found: list[Job] = []
    with connect(options) as client:
        while page := client.jobs(
            status=options.status,
            label=options.label,
            name=options.name,
            target=options.target,
            search=options.search,
            limit=min(options.limit - len(found), _PAGE),
            before=found[-1].id if found else None,
        ):
            found += page
            if len(found) >= options.limit or len(page) < _PAGE:
                break
    _print_jobs(found, options)


def _print_jobs(found: list[Job], options: argparse.Namespace) -> None:
    if options.json:
        return print_json([job.model_dump(mode="json") for job in found])
    return print_table(found)


def print_table(found: list[Job]) -> None:
    rows = [["JOB", "STATUS", "SUBMITTED", "MODEL", "TARGET", "VERIFICATION", "LABELS"]]
    for job in found:
        labels = " ".join(f"{key}={value}" for key, value in job.labels.items())
        moment = f"{job.created.astimezone():%Y-%m-%d %H:%M}"
        rows.append(
            [job.id, job.status, moment, job.name, job.target, job.verification or "", labels]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def _logs(options: argparse.Namespace) -> None:
    with connect(options) as client:
        printed, going_on = 0, True
        while going_on:
            going_on = options.follow and not client.job(options.job, wait=0.5).done
            log = client.log(options.job)
            if not options.json:
                print(harmless(log[printed:]), end="", flush=True)
            printed = len(log)
    if options.json:
        print_json({"log": log})


def _cancel(options: argparse.Namespace) -> None:
    with connect(options) as client:
        _print_jobs([client.cancel(job) for job in options.job], options)


def _report(options: argparse.Namespace) -> None:
    from tensorkiln.cli.verdict import unverified

    with connect(options) as client:
        found, spec = client.report(options.job), client.job(options.job).spec
        if options.output:
            save_report(client, options.job, options.output)
    if options.json:
        print_json(found.model_dump(mode="json"))
    else:
        print(summary(found), flush=True)
    if warning := unverified(found, spec):
        tell(spell(warning))


def save_report(client: Client, job: Job | str, path: Path) -> None:
    from tensorkiln.files.replacing import replacing

    as_page = path.suffix.lower() in (".html", ".htm")
    text = client.report_html(job) if as_page else client.report(job).model_dump_json(indent=2)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())
