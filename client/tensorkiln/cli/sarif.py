"""Diagnostics as SARIF 2.1.0, which code scanning services and editors show."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tensorkiln import __version__
from tensorkiln.contract.plain_text import harmless, one_line
from tensorkiln.contract.problem import Diagnostic

_LEVELS = {"info": "note", "warning": "warning", "error": "error"}


def sarif_log(model: str, by_target: Mapping[str, Sequence[Diagnostic]]) -> dict[str, Any]:
    """`model` is the file's path, best from the repository's root."""
    found = [(target, note) for target, notes in by_target.items() for note in notes]
    codes = sorted({note.code for _, note in found})
    rules = [{"id": code, "shortDescription": {"text": code.replace("_", " ")}} for code in codes]
    # A model has no lines, but GitHub shows only results that have one.
    uri = quote(os.fsencode(model), safe="/:")
    file = {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    results = [
        {
            "ruleId": note.code,
            "ruleIndex": codes.index(note.code),
            "level": _LEVELS[note.severity],
            "message": {"text": _plain(f"For {target}: {note.message} {note.fix}".strip())},
            "locations": [
                {
                    "physicalLocation": file,
                    "logicalLocations": [{"name": one_line(n)} for n in dict.fromkeys(note.nodes)],
                }
            ],
            "properties": {"target": target, "stage": note.stage},
        }
        for target, note in found
    ]
    tool = {"driver": {"name": "TensorKiln", "version": __version__, "rules": rules}}
    return {"version": "2.1.0", "runs": [{"tool": tool, "results": results}]}


def _plain(text: str) -> str:
    """SARIF would show [words](address) as a link, and take {0} for a placeholder."""
    return harmless(text).replace("](", "] (").replace("{", "{{").replace("}", "}}")
