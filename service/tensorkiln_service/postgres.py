"""Connections to PostgreSQL that give up on a server which has stopped answering.

A paused server's kernel still acknowledges what it is sent. So neither TCP's timeouts nor the
server's own `statement_timeout` would end the wait.
"""

from __future__ import annotations

import math
import time
from typing import Any

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, Engine, create_engine, event


class _Connection(psycopg.Connection[Any]):
    patience = math.inf

    def wait(self, gen: PQGen[Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._until_silent(gen), *arguments, **options)

    def _until_silent(self, operation: PQGen[Any]) -> PQGen[Any]:
        """psycopg sends in what the socket is ready for, or nothing, ten times a second."""
        heard = time.monotonic()
        try:
            wanted = next(operation)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() > heard + self.patience:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer in {self.patience:g} s")
                wanted = operation.send(ready)
        except StopIteration as end:
            return end.value


def postgres_engine(url: URL, patience: float | None) -> Engine:
    """With no `patience`, a statement may take any time."""
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": math.ceil(min(patience or 5, 5))},
        pool_size=10,
        max_overflow=10,
        pool_pre_ping=True,
        pool_timeout=patience or 30,
    )

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, arguments: Any, options: Any) -> _Connection:
        connection = _Connection.connect(*arguments, **options)
        connection.patience = patience or math.inf
        return connection

    return engine
