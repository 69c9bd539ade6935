"""How TensorKiln's commands start and end as processes."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading

from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.terminal import spell_problem, tell

# The exit status of a command that refused to do as asked, and said why. Trying again is no use.
EXIT_REFUSED = 2


def when_input_ends(stop_signal: signal.Signals) -> None:
    """Signals this process once the one that holds its standard input has let go, or died."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os.kill(os.getpid(), stop_signal)

    threading.Thread(target=watch, name="input", daemon=True).start()


def run_command(parser: argparse.ArgumentParser, arguments: list[str] | None = None) -> int:
    """Calls the `run` that the parser sets by default, and prints a refusal without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have accents that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except KilnError as error:
        tell(spell_problem(error.problem))
        return EXIT_REFUSED
    except KeyboardInterrupt:
        return 130
