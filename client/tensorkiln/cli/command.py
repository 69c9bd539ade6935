"""The table of subcommands. A subcommand is a function that fills in its parser."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NoReturn

from tensorkiln import __version__
from tensorkiln.cli import compile_flags, generate, jobs, library, machines, tuning, verify
from tensorkiln.contract.plain_text import one_line
from tensorkiln.hosting.process import run_command

COMMANDS: dict[str, Callable[[argparse.ArgumentParser], None]] = {
    "compile": compile_flags.configure,
    "jobs": jobs.jobs,
    "logs": jobs.logs,
    "cancel": jobs.cancel,
    "report": jobs.report,
    "run": library.run,
    "generate": generate.configure,
    "verify": verify.configure,
    "inspect": library.inspect,
    "weights": library.weights,
    "triton": library.triton,
    "targets": machines.targets,
    "doctor": machines.doctor,
    "tuning": tuning.configure,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message repeats arguments, such as the file names that a wildcard found."""
        super().error(one_line(message))


def build_parser() -> argparse.ArgumentParser:
    description = "Compile ONNX and torch.export models into fast, verified libraries."
    parser = _Parser("tensorkiln", description=description)
    parser.add_argument("--version", action="version", version=f"tensorkiln {__version__}")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    joined = {entry.name: entry.load() for entry in entry_points(group="tensorkiln.commands")}
    for name, configure in (COMMANDS | joined).items():
        summary = configure.__doc__
        configure(subcommands.add_parser(name, help=summary, description=summary))
    return parser


def main(arguments: list[str] | None = None) -> int:
    return run_command(build_parser(), arguments)
