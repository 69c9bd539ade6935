"""The `tensorkiln` command. A subcommand is a function that fills in its parser."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NoReturn

from tensorkiln import __version__, cli_compile, cli_jobs, cli_library, cli_targets, cli_tuning
from tensorkiln.process import run_command
from tensorkiln.terminal import one_line

COMMANDS: dict[str, Callable[[argparse.ArgumentParser], None]] = {
    "compile": cli_compile.configure,
    "jobs": cli_jobs.jobs,
    "logs": cli_jobs.logs,
    "cancel": cli_jobs.cancel,
    "report": cli_jobs.report,
    "run": cli_library.run,
    "inspect": cli_library.inspect,
    "weights": cli_library.weights,
    "targets": cli_targets.targets,
    "doctor": cli_targets.doctor,
    "tuning": cli_tuning.configure,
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
