"""The earlier build that `--baseline` names."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from pydantic import ValidationError

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Report
from tensorkiln.files.reading import decode_text, open_source
from tensorkiln.sdk.client import Client


def baseline_file(options: argparse.Namespace, targets: int) -> Path | None:
    """Also refuses the flags that do not go together."""
    if options.baseline is None:
        if options.max_slowdown is not None:
            fix = "Add --baseline with a job's id or a JSON report."
            raise KilnError("invalid_request", "--max-slowdown has nothing to compare with.", fix)
        return None
    if targets > 1:
        fix = "Give each target a command of its own."
        raise KilnError("invalid_request", "A baseline is for one target.", fix)
    return None if re.fullmatch("[0-9a-f]{24}", options.baseline) else Path(options.baseline)


def read_baseline(options: argparse.Namespace, path: Path | None, client: Client) -> Report | None:
    if path is None:
        return None if options.baseline is None else client.report(options.baseline)
    with open_source(path) as file:
        text = decode_text(file.read(), str(path))
    try:
        return Report.model_validate_json(text)
    except ValidationError:
        fix = "Give what `--report FILE.json` wrote, or a job's id."
        raise KilnError("file_unreadable", f"{path} is not a report in JSON.", fix) from None
