"""Reads tuning records as `tuning export` prints them, as the API answers, or as jq reshapes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import is_storable
from tensorkiln.contract.records import RECORD_FORMAT, TuningRecord

_NOT_SPACE = re.compile(r"\S")


def parse_records(text: str) -> list[TuningRecord]:
    """The text is a row of JSON values, each a record or an array of them."""
    records: list[TuningRecord] = []
    for line, value in _values(text):
        if isinstance(value, list):
            places = (f"Item {n} of the array at line {line}" for n in range(1, len(value) + 1))
            records += map(_record, value, places)
        else:
            records.append(_record(value, f"Line {line}"))
    return records


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the number of the line on which it starts."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise _refuse(f"Line {error.lineno}", f"it is not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise _refuse(f"Line {line}", "it nests too deeply, or has a huge number") from None
        yield line, value


def _record(value: Any, place: str) -> TuningRecord:
    if not isinstance(value, dict):
        raise _refuse(place, "it is not a JSON object")
    try:
        record = TuningRecord.model_validate(value)
    except ValidationError as error:
        faults = [f"`{fault['loc'][0]}`: {fault['msg'].lower()}" for fault in error.errors()]
        raise _refuse(place, "; ".join(faults[:3])) from None
    if record.format != RECORD_FORMAT:
        raise _refuse(place, f"its `format` is {record.format}, not {RECORD_FORMAT}")
    if not is_storable(record):
        raise _refuse(place, "it has NaN or infinity in `settings`, or an empty or overlong field")
    if fault := record.fault():
        raise _refuse(place, fault)
    return record


def _refuse(place: str, cause: str) -> KilnError:
    detail = f"{place} is not a tuning record: {cause}. Nothing was imported."
    fix = "Correct or remove it, or give a file from `tensorkiln tuning export`."
    return KilnError("invalid_request", detail, fix)
