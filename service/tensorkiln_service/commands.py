"""`tensorkiln serve` and `tensorkiln token`. Every command imports this, so it imports little."""

from __future__ import annotations

import argparse
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.contract.plain_text import one_line

if TYPE_CHECKING:
    from tensorkiln_service.tokens import Tokens

_DATA_DIR = "where jobs, files and tuning records are kept (~/.local/share/tensorkiln)"


def serve(parser: argparse.ArgumentParser) -> None:
    """Run the service, with local workers."""
    parser.add_argument("--host", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 takes a free one (8000)")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help=_DATA_DIR)
    parser.add_argument("--workers", type=int, metavar="N", help="local workers to start (1)")
    parser.add_argument("--embedded", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=_serve)


def _serve(options: argparse.Namespace) -> None:
    from tensorkiln_service import server
    from tensorkiln_service.settings import Settings

    flags = {name: getattr(options, name) for name in ("host", "port", "data_dir", "workers")}
    server.serve(Settings.load(**flags), embedded=options.embedded)


def token(parser: argparse.ArgumentParser) -> None:
    """Create, list and revoke API tokens, in the service's database."""
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    create = actions.add_parser("create", help="print a new token, once")
    create.add_argument("--role", choices=["client", "worker", "admin"], default="client")
    create.add_argument("--project", default="default", help="whose jobs it sees (default)")
    create.add_argument("--name", default="", help="a note on whose it is")
    create.set_defaults(run=lambda o: print(_tokens(o).create(o.role, o.project, o.name)))
    listing = actions.add_parser("list", help="show the tokens, without their secrets")
    listing.set_defaults(run=_list_tokens)
    revoke = actions.add_parser("revoke", help="make a token useless within a second")
    revoke.add_argument("id")
    revoke.set_defaults(run=lambda options: _tokens(options).revoke(options.id))
    for action in (create, listing, revoke):
        action.add_argument("--data-dir", type=Path, metavar="DIR", help=_DATA_DIR)


def _tokens(options: argparse.Namespace) -> Tokens:
    from tensorkiln_service.settings import Settings
    from tensorkiln_service.state import open_service

    return open_service(Settings.load(data_dir=options.data_dir)).tokens


def _list_tokens(options: argparse.Namespace) -> None:
    print(f"{'ID':10}{'ROLE':8}{'PROJECT':20}{'CREATED':12}{'STATE':9}NAME")
    for row in _tokens(options).rows():
        created = f"{datetime.fromtimestamp(row.created, UTC):%Y-%m-%d}"
        state = "revoked" if row.revoked else "active"
        print(f"{row.id:10}{row.role:8}{row.project:19} {created:12}{state:9}{one_line(row.name)}")
