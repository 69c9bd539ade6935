"""How a process tells the person who started it what went wrong."""

from __future__ import annotations

import sys

from tensorkiln.contract.plain_text import harmless
from tensorkiln.contract.problem import Problem


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def spell_problem(problem: Problem) -> str:
    """Further lines are indented, as a name in the message may have begun them."""
    parts = (f"error [{problem.code}]: {problem.detail}", problem.fix)
    return harmless("\n".join(part.replace("\n", "\n  ") for part in parts))
