"""What the commands that talk to a service share: their flags, their client and their exit."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorkiln.cli.printing import print_json
from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.process import EXIT_REFUSED
from tensorkiln.hosting.terminal import spell_problem, tell
from tensorkiln.sdk.errors import UnavailableError, WaitTimeoutError

if TYPE_CHECKING:
    from tensorkiln.sdk.client import Client

EXIT_JOB_FAILED, EXIT_GATE_FAILED, EXIT_TRY_AGAIN = 1, 3, 4


def talks_to_service(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], int | None],
    if_asked: str = "",
) -> None:
    """`if_asked` says what `--server` does for a command that otherwise needs no service."""

    def run_and_explain(options: argparse.Namespace) -> int | None:
        try:
            return run(options)
        except KilnError as error:
            problem = error.problem
            tell(spell_problem(problem))
            if options.json:
                print_json({"error": problem.model_dump(mode="json")})
            passing = isinstance(error, UnavailableError | WaitTimeoutError)
            return EXIT_TRY_AGAIN if passing else EXIT_REFUSED

    server = os.environ.get("TENSORKILN_SERVER")
    add = parser.add_argument
    if if_asked:
        purpose = f"{if_asked}. The URL defaults to TENSORKILN_SERVER"
        add("--server", nargs="?", const=server or "", type=_url, metavar="URL", help=purpose)
    else:
        purpose = "without one, a service runs for this call"
        add("--server", default=server, metavar="URL", help=purpose)
    add("--project", help="for admins: act as this project")
    add("--patience", type=float, default=120, metavar="SECONDS", help="for a service that is away")
    add("--json", action="store_true", help="print one JSON document")
    parser.set_defaults(run=run_and_explain)


def _url(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("give a URL, or set TENSORKILN_SERVER")
    return text


@contextmanager
def connect(options: argparse.Namespace, *, workers: int = 0) -> Iterator[Client]:
    from tensorkiln.sdk.client import Client
    from tensorkiln.sdk.embedded import embedded_service

    url, patience = options.server, options.patience
    with Client(url, patience=patience) if url else embedded_service(workers=workers) as client:
        if options.project:
            client.http.params = {"project": options.project}
        yield client
