"""The worker's side of the fork server and of each child that it forks."""

from __future__ import annotations

import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil

from tensorkiln_worker.orders import Order, Preload, fork_server_command

_PASSED_ON = re.compile(
    r"(PATH|LD_\w+|LANG|LC_\w+|TZ|HOME|CC|CXX|PYTHON\w+|VIRTUAL_ENV|CONDA_PREFIX"
    r"|(CUDA|NVIDIA|ROCM|ROCR|HIP|HSA|OCL|POCL|VK|__EGL|TVM|TORCH|OMP|MKL|OPENBLAS|TENSORKILN)_\w+)$"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL|_URL$|_SERVER$")
_KILL_PATIENCE_SECONDS = 1


def _clean_environment() -> dict[str, str]:
    names = [name for name in os.environ if _PASSED_ON.match(name) and not _SECRET.search(name)]
    environment = {name: os.environ[name] for name in names}
    if path := environment.get("PYTHONPATH"):  # The child works in another folder.
        entries = [os.path.abspath(entry) for entry in path.split(":") if entry]
        environment["PYTHONPATH"] = ":".join(entries)
    return environment


class ForkServer:
    """Orders wait in its socket while it starts, or starts again."""

    def __init__(self) -> None:
        self.orders, self._inlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.preload: Preload = "all"
        self.start()

    def start(self) -> None:
        inlet = self._inlet.fileno()
        self.process = subprocess.Popen(
            fork_server_command(inlet, os.getpid(), self.preload),
            env=_clean_environment(),
            stdin=subprocess.DEVNULL,
            pass_fds=[inlet],
            start_new_session=True,
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class Child:
    """Leaving its context ends it and all that it started."""

    def __init__(
        self,
        orders: socket.socket,
        order: Order,
        on_notes: Callable[[bytes], None],
        on_log: Callable[[bytes], None],
    ) -> None:
        self._control, theirs = socket.socketpair()
        (notes, notes_end), (log, log_end) = os.pipe(), os.pipe()
        self._status = bytearray()
        self._streams = {self._control.fileno(): self._status.extend, notes: on_notes, log: on_log}
        self._pipes = (notes, log)
        with theirs:
            message = order.model_dump_json().encode()
            socket.send_fds(orders, [message], [theirs.fileno(), notes_end, log_end])
        os.close(notes_end)
        os.close(log_end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._control.shutdown(socket.SHUT_WR)
        self._streams.pop(self._pipes[0], None)
        patience = time.monotonic() + _KILL_PATIENCE_SECONDS
        while not self.ended and time.monotonic() < patience:
            self.read(0.05)
        if not self.ended:  # Its keeper is stopped.
            for process in self._processes():
                with suppress(psutil.Error):
                    process.kill()
        self._control.close()
        for pipe in self._pipes:
            os.close(pipe)

    @property
    def ended(self) -> bool:
        return not self._streams

    @property
    def exit_status(self) -> int | None:
        """Negative for a signal. None if even its keepers were killed."""
        return self._reported("exit")

    def read(self, seconds: float) -> None:
        """Waits up to that long for output, and hands it on."""
        for stream in select.select(list(self._streams), [], [], seconds)[0]:
            if data := os.read(stream, 1 << 16):
                self._streams[stream](data)
            else:
                del self._streams[stream]

    def memory(self, *, exact: bool) -> int:
        """Resident bytes. The quick figure counts a page once for each process that shares it."""
        total = 0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                try:
                    total += process.memory_full_info().pss if exact else process.memory_info().rss
                except psutil.AccessDenied:
                    total += process.memory_info().rss
        return total

    def _processes(self) -> list[psutil.Process]:
        # While the control socket is open, its id has not gone to another process.
        if self._control.fileno() in self._streams and (pid := self._reported("pid")):
            with suppress(psutil.NoSuchProcess):
                outer = psutil.Process(pid)
                return [outer, *outer.children(recursive=True)]
        return []

    def _reported(self, name: str) -> int | None:
        found = re.search(rf"^{name} (-?\d+)$", self._status.decode(errors="replace"), re.MULTILINE)
        return int(found[1]) if found else None
