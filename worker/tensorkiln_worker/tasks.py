"""What a confined child does: compile a model, or check that a job would work."""

from __future__ import annotations

import ctypes
import itertools
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tensorkiln.contract.protocol import RECORDS, Step
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln_compiler.request import Listener, Request
from tensorkiln_worker.orders import Note, Order, answer_file


class _Relay(Listener):
    def __init__(self, notes: BinaryIO, given: Path) -> None:
        self._notes, self._turn = notes, threading.Lock()
        self._given, self._look_ups = given, itertools.count()

    def send(self, note: Note) -> None:
        with self._turn:
            self._notes.write(note.model_dump_json().encode() + b"\n")
            self._notes.flush()

    def progress(self, stage: str, fraction: float, message: str = "") -> None:
        progress = min(max(fraction, 0), 1)
        self.send(Note(step=Step(stage=stage, progress=progress, message=message[:500])))

    def stored_records(self, kernels: Sequence[str]) -> list[TuningRecord]:
        answer = answer_file(self._given, next(self._look_ups))
        self.send(Note(look_up=list(kernels)))
        while not answer.exists():  # If the worker gets none, it ends this process.
            time.sleep(0.002)
        return RECORDS.validate_json(answer.read_bytes())

    def record(self, record: TuningRecord) -> None:
        self.send(Note(record=record))

    def snapshot(self, report: Report) -> None:
        self.send(Note(snapshot=report))


def perform(order: Order, notes: BinaryIO) -> None:
    if order.task == "compile":
        from tensorkiln_compiler.pipeline import compile_model

        relay = _Relay(notes, order.subject.parent)
        request = Request.model_validate_json(order.subject.read_bytes())
        relay.send(Note(report=compile_model(request, relay)))
        return
    from tensorkiln_compiler.self_check import build_tiny_model

    build_tiny_model(order.temporary, order.output)
    subprocess.run([sys.executable, "-c", "import tensorkiln_compiler"], check=True)
    if order.confinement.level != "none":
        _check_shut_in(order.subject)
    if order.task == "check_with_gpu":
        _check_gpu()


def _check_shut_in(outside: Path) -> None:
    with suppress(OSError):
        outside.read_bytes()
        raise RuntimeError("a file outside the job can be read")
    with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as own:
        socket.create_connection(own.getsockname(), 1).close()
        raise RuntimeError("the network can be used")


def _check_gpu() -> None:
    driver, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    steps = {
        "cuInit": (0,),
        "cuDevicePrimaryCtxRetain": (ctypes.byref(context), 0),
        "cuCtxSetCurrent": (context,),
        "cuMemAlloc_v2": (ctypes.byref(memory), ctypes.c_size_t(1 << 20)),
    }
    for name, arguments in steps.items():
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} gave CUDA error {status}")
