"""Spells values as C, for the tables of a library."""

from __future__ import annotations

import re
from collections.abc import Iterable


def table(declaration: str, rows: Iterable[str]) -> str:
    return f"static {declaration}[] = {{\n" + "".join(f"  {each},\n" for each in rows) + "};"


def row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def text(value: str | bytes) -> str:
    """Names come from the uploaded model, so all but plain characters are written as numbers."""
    data = value if isinstance(value, bytes) else value.encode(errors="replace")
    escaped = re.sub(rb"[^\w .,:=()\[\]-]", lambda found: b"\\%03o" % found[0][0], data)
    return f'"{escaped.decode()}"'
