"""Runs a contender in a process of its own, which waits for its turn on the GPU."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.gpu.workloads import Workload

SPAWN = get_context("spawn")


class Entrant:
    def __init__(self, row: Workload, name: str, run: Callable[..., Any], root: Path) -> None:
        self.row, self.name = row, name
        self._connection, theirs = SPAWN.Pipe()
        self._message: dict[str, Any] | None = None
        job = (theirs, run, row, root / row.name)
        # No daemon, as torch.compile starts processes. It ends when its pipe closes.
        self.process = SPAWN.Process(target=_contend, args=job)
        self.process.start()
        atexit.register(self._connection.close)
        theirs.close()

    def await_ready(self) -> None:
        if self._message is None:
            self._message = self._receive()

    def result(self) -> dict[str, Any]:
        assert self._message is not None
        if "failure" in self._message:
            return self._message
        self._connection.send("go")
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        try:
            return dict(self._connection.recv())
        except EOFError:
            return {"failure": "its process died"}


def _contend(connection: Any, run: Callable[..., Any], row: Workload, folder: Path) -> None:
    def await_turn() -> None:
        connection.send({})
        connection.recv()

    try:
        connection.send(run(row, folder, await_turn))
    except Exception as error:
        connection.send({"failure": str(error).strip()[-300:]})
