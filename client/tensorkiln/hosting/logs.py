"""The log of a service or worker process: text on a terminal, else one JSON object a line."""

from __future__ import annotations

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["auto", "text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]
_FIELDS = ("job", "attempt", "worker", "project")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Messages quote names from models, which must not forge lines or steer a terminal."""
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        fields = {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        level, message = record.levelname.lower(), super().format(record)
        if self.as_json:
            head = {"time": time.isoformat(), "level": level, "logger": record.name}
            return json.dumps(head | {"message": message} | fields)
        tail = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time.astimezone():%H:%M:%S} {level:7} {message}{tail}"


def configure_logging(style: LogFormat, level: LogLevel) -> None:
    handler = logging.StreamHandler()
    as_json = style == "json" or (style == "auto" and not sys.stderr.isatty())
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    if level != "debug":
        for talkative in ("httpx", "celery", "kombu", "alembic", "uvicorn"):
            logging.getLogger(talkative).setLevel(logging.WARNING)
