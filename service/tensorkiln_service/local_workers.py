"""The workers that `tensorkiln serve` starts beside itself."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import signal
import socket
import sys
from contextlib import suppress

from tensorkiln.hosting.process import EXIT_REFUSED
from tensorkiln.targets.probe import probe
from tensorkiln_service.state import Service

log = logging.getLogger(__name__)


class LocalWorkers:
    def __init__(self, service: Service, url: str) -> None:
        self._service, self._url = service, url
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._stopping = False
        # Whether one would not start at all. Jobs would then wait for it in vain, so all stop.
        self.refused = False
        run = secrets.token_hex(4)
        self._ids = [f"local-{run}-{index}" for index in range(service.settings.workers)]
        service.local_workers, service.unheard = set(self._ids), set(self._ids)

    async def run(self) -> None:
        """Keeps them running, and returns when all have stopped."""
        gpus = len((await asyncio.to_thread(probe)).gpus) if len(self._ids) > 1 else 0
        await asyncio.gather(*(self._keep(index, gpus) for index in range(len(self._ids))))

    def stop(self, stop_signal: signal.Signals) -> None:
        self._stopping = True
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                process.send_signal(stop_signal)

    async def _keep(self, index: int, gpus: int) -> None:
        identifier, is_first = self._ids[index], True
        while not self._stopping:
            # Its own session keeps Ctrl-C from it, and the end of its input tells it that we died.
            process = self._processes[identifier] = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tensorkiln_worker", "--until-eof"),
                *(["--embedded"] if self._service.embedded else []),
                env=self._environment(index, gpus),
                stdin=asyncio.subprocess.PIPE,
                stdout=sys.stderr,
                start_new_session=True,
            )
            if self._stopping:
                process.terminate()
            status = await process.wait()
            if status == EXIT_REFUSED:
                if is_first:
                    self.refused = True
                    self.stop(signal.SIGINT)
                break
            is_first = False
            if not self._stopping:
                log.warning("A worker ended with status %d", status, extra={"worker": identifier})
                await asyncio.sleep(1)
        self._service.unheard.discard(identifier)

    def _environment(self, index: int, gpus: int) -> dict[str, str]:
        settings = self._service.settings
        given = {
            "SERVER": self._url,
            "TOKEN": self._service.tokens.local,
            "BROKER_URL": settings.broker,
            "WORKER_ID": self._ids[index],
            "WORKER_NAME": f"{socket.gethostname()}-{index}",
            "LOG_FORMAT": settings.log_format,
            "LOG_LEVEL": settings.log_level,
        }
        environment = os.environ | {f"TENSORKILN_{name}": value for name, value in given.items()}
        if gpus > 1:
            cards = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
            environment["CUDA_VISIBLE_DEVICES"] = cards.split(",")[index % gpus]
        if 0 < gpus <= index:
            environment["TENSORKILN_LANES"] = "build"  # One tuning job to a card.
        return environment
