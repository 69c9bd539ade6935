"""A `KilnError` for the modules that `load` starts with, which import pydantic only to fail."""

from __future__ import annotations


def kiln_error(code: str, detail: str, fix: str) -> Exception:
    from tensorkiln.contract.problem import KilnError

    return KilnError(code, detail, fix)
