"""`tensorkiln tuning`: list, export, import, prune and share a service's tuning records."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tensorkiln.cli.printing import say
from tensorkiln.cli.records_file import parse_records
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.records import TuningRecord
from tensorkiln.files.reading import decode_text
from tensorkiln.sdk.errors import NotFoundError

if TYPE_CHECKING:
    from tensorkiln.sdk.transport import Transport

_PAGE = 200
_FILTERS = (
    "project",
    "target",
    "toolchain",
    "device",
    "kernel",
    "search",
    "job",
    "older_than_days",
    "shared",
)


def configure(parser: argparse.ArgumentParser) -> None:
    """List, export, import, prune and share tuning records."""
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    table = {"list": _list, "export": _export, "import": _import, "prune": _prune, "share": _share}
    for name, run in table.items():
        action = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        action.set_defaults(run=run)
        action.add_argument("--server", metavar="URL")
        action.add_argument("--project", help="for admins: act as this project")
        if name == "import":
            action.add_argument("file", type=argparse.FileType("rb"), help="- is standard input")
            continue
        action.add_argument("--target", help="a record's target, such as cuda/sm_90")
        action.add_argument("--toolchain")
        action.add_argument("--device")
        action.add_argument("--kernel", help="a record's kernel, as a report or a warning names it")
        action.add_argument("--search", metavar="WORDS", help="of the kernel, model or shapes")
        action.add_argument("--job", help="those that it tuned, and those of its kernels")
        action.add_argument("--older-than-days", type=float, metavar="DAYS")
        action.add_argument("--shared", action="store_true", help="those that all projects use")
        if name == "prune":
            action.add_argument("--all", action="store_true", help="needed if there is no filter")


def _service(options: argparse.Namespace) -> Transport:
    from tensorkiln.sdk.transport import Transport

    return Transport.from_environment(options.server)


def _filters(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name, None) for name in _FILTERS}
    return {name: value for name, value in given.items() if value is not None}


def _records(options: argparse.Namespace) -> Iterator[TuningRecord]:
    service = _service(options)
    for offset in itertools.count(0, _PAGE):
        query = _filters(options) | {"limit": _PAGE, "offset": offset}
        page = service.request("GET", "/v1/tuning", params=query).json()
        yield from map(TuningRecord.model_validate, page)
        if len(page) < _PAGE:
            return


def _list(options: argparse.Namespace) -> None:
    """Show the records."""
    print(f"{'TARGET':20} {'KERNEL':40} {'MICROSECONDS':>12} {'GAIN':>6} {'TRIALS':>6} DEVICE")
    for record in _records(options):
        gain = record.default_seconds / record.seconds
        figures = f"{record.seconds * 1e6:12.1f} {gain:5.2f}x {record.trials:6}"
        say(f"{record.target:20} {record.name:40.40} {figures} {record.device}")


def _export(options: argparse.Namespace) -> None:
    """Print the records, one JSON object a line."""
    for record in _records(options):
        print(json.dumps(record.model_dump(mode="json"), separators=(",", ":")))


def _import(options: argparse.Namespace) -> None:
    """Store exported records, where they are faster than those stored."""
    records = parse_records(decode_text(options.file.read(), options.file.name))
    service, kept = _service(options), 0
    for start in range(0, len(records), _PAGE):
        page = [record.model_dump(mode="json") for record in records[start : start + _PAGE]]
        answer = service.request("POST", "/v1/tuning", json=page, params=_filters(options))
        kept += answer.json()["records"]
    print(f"Kept {kept} of {len(records)} records")


def _prune(options: argparse.Namespace) -> None:
    """Remove records."""
    if not (options.all or _filters(options).keys() - {"project", "shared"}):
        fix = "Give a filter, or --all."
        raise KilnError("invalid_request", "That would remove every record.", fix)
    print(f"Removed {_count(options, 'DELETE', '/v1/tuning')} records")


def _share(options: argparse.Namespace) -> None:
    """For admins: copy a project's records to where all projects use them."""
    print(f"Shared {_count(options, 'POST', '/v1/tuning/share')} records")


def _count(options: argparse.Namespace, method: str, path: str) -> int:
    service, filters = _service(options), _filters(options)
    if newer := filters.keys() & {"kernel", "search", "job"}:
        # A service that lacks this route ignores those filters, and would act on every record.
        try:
            service.request("GET", "/v1/tuning/origins", params={"limit": 1})
        except NotFoundError:
            detail = f"This service cannot choose records by --{min(newer)}."
            raise KilnError("invalid_request", detail, "Upgrade the service.") from None
    return int(service.request(method, path, params=filters).json()["records"])
