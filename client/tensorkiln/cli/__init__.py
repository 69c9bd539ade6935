"""The `tensorkiln` command, with a module for each group of subcommands."""

from tensorkiln.cli.command import build_parser, main

__all__ = ["build_parser", "main"]
