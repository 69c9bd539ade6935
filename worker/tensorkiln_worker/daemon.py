"""The worker's main process. It stays registered, and keeps its fork server and lanes running."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import time
from contextlib import closing, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from tensorkiln.contract.job import Lane, Worker
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import Welcome
from tensorkiln.hosting.broker import LOCAL_SCHEME
from tensorkiln.hosting.logs import configure_logging
from tensorkiln.hosting.process import when_input_ends
from tensorkiln.hosting.redis_tls import require_trusted
from tensorkiln.hosting.settings import default_data_dir
from tensorkiln.targets.probe import probe
from tensorkiln_compiler import versions
from tensorkiln_worker.attempt import Slot
from tensorkiln_worker.child import Child, ForkServer
from tensorkiln_worker.lane import run_lane
from tensorkiln_worker.sandbox import LEVELS, Level, linux, opens_kernel_settings
from tensorkiln_worker.scratch import JobFolder, Scratch, remove_tree
from tensorkiln_worker.settings import Settings
from tensorkiln_worker.uplink import Uplink, is_passing

log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CHECK_SECONDS = 300


class _Stopped(Exception):
    """A signal came while the worker was starting."""


class Daemon:
    def __init__(
        self, settings: Settings, scratch: Scratch, forks: ForkServer, *, embedded: bool
    ) -> None:
        self._settings, self._scratch, self._forks = settings, scratch, forks
        self._uplink = Uplink(settings)
        self._worker = Worker(
            id=settings.worker_id,
            name=settings.worker_name,
            state="starting",
            hardware=probe(),
            lanes=settings.lanes,
            toolchain=versions.toolchain(),
            tuning_toolchain=versions.tuning_toolchain(),
            own_files_only=embedded,  # Until its confinement is seen to work.
        )
        self._lanes: dict[Lane, BaseProcess] = {}
        self._signals: list[int] = []
        self._welcome: Welcome | None = None
        self._register_at = 0.0
        self._in_touch = True

    def run(self) -> None:
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, self._stop)
        try:
            while self._welcome is None:
                self._tend_start()
                time.sleep(0.05 * (self._welcome is None))
            broker = self._broker(self._welcome)
            self._work(self._choose_level(), broker, self._welcome)
        except _Stopped:
            pass
        finally:
            with suppress(KilnError):
                self._uplink.leave()

    def _stop(self, stop_signal: int, _: object) -> None:
        self._worker.state, self._register_at = "draining", 0
        self._signals.append(stop_signal)

    def _broker(self, welcome: Welcome) -> str:
        folder = (welcome.local_broker or "").removeprefix(LOCAL_SCHEME)
        if welcome.local_broker and Path(folder).is_dir():
            return welcome.local_broker
        if self._settings.broker_url and not welcome.local_broker:
            require_trusted(self._settings.broker_url)
            return self._settings.broker_url
        fix = "Set TENSORKILN_BROKER_URL to the same redis:// URL for the service and the worker."
        raise KilnError("broker_needed", "The worker cannot reach the service's queue.", fix)

    def _work(self, level: Level, broker: str, welcome: Welcome) -> None:
        self._tend_start()
        self._worker.state, self._worker.sandbox, self._register_at = "ready", level, 0
        if self._settings.sandbox != "auto" or _is_safe(level):
            self._worker.own_files_only = False
        log.info("Ready, with confinement %r", level, extra={"worker": self._worker.id})
        start_at = 0.0
        while True:
            self._lanes = {name: lane for name, lane in self._lanes.items() if lane.is_alive()}
            missing = set(self._settings.lanes) - self._lanes.keys()
            if self._worker.state == "draining" and not self._lanes:
                return
            if self._worker.state == "ready" and missing and time.monotonic() > start_at:
                start_at = time.monotonic() + 1
                for name in missing:
                    self._start_lane(name, level, broker, welcome.queues[name])
            while self._signals:
                stop_signal = self._signals.pop(0)
                for pid in filter(None, (lane.pid for lane in self._lanes.values())):
                    os.kill(pid, stop_signal)
            self._register()
            if self._forks.process.poll() is not None:
                log.warning("The fork server ended, and is started again")
                self._forks.start()
            time.sleep(0.1)

    def _start_lane(self, name: Lane, level: Level, broker: str, queue: str) -> None:
        remove_tree(self._scratch.folder / name)
        orders, private = self._forks.orders, self._private()
        slot = Slot(self._settings, self._worker, name, level, self._scratch, orders, private)
        arguments = (slot, broker, queue, os.getpid())
        self._lanes[name] = multiprocessing.get_context("fork").Process(
            target=run_lane, args=arguments, daemon=True
        )
        # Until the lane has handlers of its own, a signal would run this process's.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        self._lanes[name].start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _private(self) -> list[Path]:
        """What the service stores, the user's own data folder, and other jobs' files."""
        settings, stored = self._settings, self._welcome.stored_paths if self._welcome else []
        own = [settings.data_dir, default_data_dir(), settings.scratch_dir, settings.cache_dir]
        return [*map(Path, stored), *own]

    def _register(self) -> None:
        if time.monotonic() < self._register_at:
            return
        self._register_at = time.monotonic() + (self._welcome.interval if self._welcome else 1)
        try:
            self._welcome, self._in_touch = self._uplink.register(self._worker), True
            if self._worker.state == "ready":
                self._scratch.mark_healthy()
        except KilnError as error:
            if self._welcome is None and not is_passing(error):
                raise
            if self._in_touch:
                log.warning("Cannot register, and will keep trying: %s", error.problem.detail)
            self._in_touch, self._register_at = False, time.monotonic() + 0.5

    def _tend_start(self) -> None:
        if self._worker.state == "draining":
            raise _Stopped
        self._register()
        status = self._forks.process.poll()
        if status == -signal.SIGKILL:
            self._forks.start()
        elif status is not None:
            fix = "The error is above. Install TensorKiln again, in a fresh environment."
            raise KilnError("worker_fault", "The compiler cannot be imported.", fix)

    def _choose_level(self) -> Level:
        """The strongest confinement in which a child works, on the GPU if there is one."""
        faults: dict[Level, str] = {}
        for level in self._acceptable_levels():
            if (fault := self._check(level)) is None:
                if faults:
                    log.warning("Jobs get confinement %r. Stronger ones failed: %s", level, faults)
                return level
            faults[level] = fault
        if self._worker.hardware.gpus and self._forks.preload != "nothing":
            log.warning("The GPU failed in a forked child, so each job will import the compiler")
            self._forks.stop()
            self._forks.preload = "nothing"
            self._forks.start()
            return self._choose_level()
        detail = f"The worker does not start, as a test job failed at each level tried: {faults}."
        fix = "docs/security.md has each level's needs. If you trust everyone who can submit a"
        fix += " model, TENSORKILN_SANDBOX=none runs their jobs unconfined."
        raise KilnError("sandbox_unavailable", detail, fix)

    def _acceptable_levels(self) -> list[Level]:
        if self._settings.sandbox != "auto":
            return [self._settings.sandbox]
        return [level for level in LEVELS if _is_safe(level) or self._worker.own_files_only]

    def _check(self, level: Level) -> str | None:
        """What went wrong in a child at this level, if anything."""
        said = bytearray()
        with closing(JobFolder(self._scratch.folder / "check")) as folder:
            outside = folder.path / "outside"
            outside.write_text("")
            order = folder.order(
                "check_with_gpu" if self._worker.hardware.gpus else "check",
                outside,
                level,
                home=folder.temporary,
                readable=self._settings.sandbox_readable,
                private=self._private(),
            )
            deadline = time.monotonic() + _CHECK_SECONDS
            with Child(self._forks.orders, order, said.extend, said.extend) as child:
                while not child.ended and time.monotonic() < deadline:
                    child.read(0.05)
                    self._tend_start()
        if child.exit_status == 0:
            return None
        return said.decode(errors="replace").strip().rpartition("\n")[2] or "it died or hung"


def _is_safe(level: Level) -> bool:
    """Whether other people's models may run at this level without the operator's word."""
    return level != "none" and not opens_kernel_settings(level)


def run_worker(settings: Settings, *, until_eof: bool = False, embedded: bool = False) -> None:
    configure_logging(settings.log_format, settings.log_level)
    linux.name_process("kiln-worker")
    if until_eof:
        when_input_ends(signal.SIGINT)
    scratch, forks = Scratch(settings), ForkServer()
    try:
        Daemon(settings, scratch, forks, embedded=embedded).run()
    finally:
        forks.stop()
        remove_tree(scratch.folder)
