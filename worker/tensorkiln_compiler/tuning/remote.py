"""A long-lived process that runs functions for the tuner, and is replaced if it dies or hangs.

MetaSchedule's own pools start anew for each batch, and each new process spends longer importing
tensor intrinsics than its build is allowed to take, so that tuning silently measures nothing.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tensorkiln_compiler.targets import import_tvm_without_cuda

Result = TypeVar("Result")


class RemoteError(Exception):
    """`kind` is `failed` (the function raised), `crashed` or `timed out`."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind


class Remote:
    def __init__(self, eager: bool = True) -> None:
        """Unless `eager`, it starts at its first call: starting takes a core for seconds."""
        self._process: subprocess.Popen[bytes] | None = None
        if eager:
            self._start()

    def call(self, timeout: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function` is sent by name, so it must be at the top of a module."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._start()
        assert self._process is not None
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(max(timeout, 0)):
                self.close()
                raise RemoteError("timed out")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise RemoteError("crashed", f"exit status {self._process.returncode}") from None
        if not succeeded:
            raise RemoteError("failed", value)
        result: Result = value
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()

    def _start(self) -> None:
        # A new interpreter, not a fork: CUDA does not survive a fork of a process that used it.
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._connection = Connection(ours.detach())


def serve(descriptor: int) -> None:
    import_tvm_without_cuda()
    from tensorkiln_compiler.schedules.choice import summary

    connection = Connection(descriptor)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:  # Whatever a trial raises is its result.
            connection.send((False, summary(error)))
