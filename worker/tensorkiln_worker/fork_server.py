"""Imports the compiler once, then forks a confined process tree for each order.

    fork server > kiln-outer > kiln-keeper > kiln-compile > whatever that starts

The outer process makes the namespaces, and the keeper is their first process. Each order brings a
control socket, on which they send the outer one's id and the child's exit status. When the other
end closes, by choice or by death, they end the whole tree. It closes here only once all is gone.
"""

from __future__ import annotations

import faulthandler
import gc
import glob
import os
import resource
import select
import signal
import site
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from tensorkiln_worker import tasks
from tensorkiln_worker.orders import MAX_ORDER_BYTES, Order, fork_server_command
from tensorkiln_worker.sandbox import linux
from tensorkiln_worker.sandbox.needs import needed_paths

_MAX_FILE_BYTES = 64 << 30


def _fork(body: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        body(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _outer(order: Order, foreign: list[int], control: int, notes: int, log: int) -> None:
    for descriptor in foreign:
        os.close(descriptor)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.name_process("kiln-outer")
    linux.adopt_orphans()
    with suppress(OSError):  # Short of memory, the kernel should take the job and not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.write(control, f"pid {os.getpid()}\n".encode())
    order.confinement.enter()
    _, status = os.waitpid(_fork(_keeper, order, control, notes), 0)
    _end_descendants()
    if status:
        os.write(control, f"exit {os.waitstatus_to_exitcode(status)}\n".encode())


def _keeper(order: Order, control: int, notes: int) -> None:
    linux.name_process("kiln-keeper")
    linux.adopt_orphans()
    order.confinement.furnish()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child = _fork(_child, order, notes, (control, woken, waker), os.getpid())
    try:
        while control not in select.select([control, woken], [], [])[0]:
            os.read(woken, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    os.write(control, f"exit {os.waitstatus_to_exitcode(ended[1])}\n".encode())
                    return
    finally:
        if os.getpid() != 1:  # Otherwise the kernel ends them all.
            _end_descendants()


def _child(order: Order, notes: int, foreign: tuple[int, ...], keeper: int) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in foreign:
        os.close(descriptor)
    os.set_inheritable(notes, False)
    linux.name_process("kiln-compile")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # It is lower already.
        resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_BYTES, _MAX_FILE_BYTES))
    order.confinement.restrict()
    linux.die_with_parent(keeper)
    os.chdir(order.temporary)
    tempfile.tempdir = os.environ["TMPDIR"] = str(order.temporary)
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # It would move with HOME.
    os.environ.update(HOME=str(order.home), XDG_CACHE_HOME=str(order.home / ".cache"))
    os.environ["TENSORKILN_OPENCL_CACHE"] = ""  # Each library here is loaded once or twice.
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)  # Importing PyTorch set it, to outside.
    faulthandler.enable()
    with open(notes, "wb") as stream:
        tasks.perform(order, stream)


def _end_descendants() -> None:
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)


def _serve(orders: socket.socket, *, forward_archives: bool) -> None:
    # A collection in the child would otherwise touch, and so copy, every page of the imports.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    second: socket.socket | None = None
    while True:
        message, descriptors, _, _ = socket.recv_fds(orders, MAX_ORDER_BYTES, 3)
        if not message:
            return
        order = Order.model_validate_json(message)
        if forward_archives and order.is_archive:
            if second is None or select.select([second], [], [], 0)[0]:  # Readable: it has died.
                second, inlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                foreign = [orders.fileno(), second.fileno(), *descriptors]
                _fork(_serve_archives, inlet, foreign, os.getpid())
                inlet.close()
            with suppress(OSError):  # The lane sees its control socket close, and tries again.
                socket.send_fds(second, [message], descriptors)
        else:
            foreign = [server.fileno() for server in (orders, second) if server]
            _fork(_outer, order, foreign, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _serve_archives(orders: socket.socket, foreign: list[int], parent: int) -> None:
    """A second server, with PyTorch. In the first it would slow the start and every ONNX job."""
    from tensorkiln_compiler import frontends

    for descriptor in foreign:
        os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.name_process("kiln-pytorch")
    linux.die_with_parent(parent)
    with suppress(Exception):  # Each job will meet the same error, and report it.
        frontends.preload_pytorch()
    if any(os.path.realpath(fd).startswith("/dev/nvidia") for fd in glob.glob("/proc/self/fd/*")):
        # This PyTorch started CUDA, which no forked child could then use.
        os.set_inheritable(orders.fileno(), True)
        os.execv(sys.executable, fork_server_command(orders.fileno(), parent, "onnx"))
    _serve(orders, forward_archives=False)


def main(orders: int, parent: int, preload: str) -> None:
    linux.name_process("kiln-forks")
    linux.die_with_parent(parent)
    if preload != "nothing":
        from tensorkiln_compiler import pipeline

        pipeline.preload()
    needed_paths()  # Found once, for all children.
    _serve(socket.socket(fileno=orders), forward_archives=preload == "all")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
