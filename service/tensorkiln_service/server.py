"""Runs the service and its local workers until a signal stops them."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.logs import configure_logging
from tensorkiln.hosting.process import when_input_ends
from tensorkiln.hosting.redis_tls import require_trusted
from tensorkiln_service.app import create_app
from tensorkiln_service.local_workers import LocalWorkers
from tensorkiln_service.peers import PeerProtocol
from tensorkiln_service.settings import Settings, is_loopback
from tensorkiln_service.state import open_service


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves them to us: local workers need the service until they have stopped."""
        yield


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        detail = f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}."
        raise KilnError("cannot_listen", detail, "Choose another --host or --port.") from None
    # Connections inherit this. Without it, the body of each answer waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(settings: Settings, *, embedded: bool = False) -> None:
    """An embedded service prints only its URL, and stops when its standard input ends."""
    service = open_service(settings, embedded=embedded)
    if not is_loopback(settings.host) and not service.tokens.configured:
        detail = f"With no token configured, the service will not listen on {settings.host}."
        fix = "Make one with `tensorkiln token create`, or set TENSORKILN_ADMIN_TOKEN."
        raise KilnError("token_needed", detail, fix)
    for server_url in (settings.broker_url, settings.tuning_url):
        require_trusted(server_url)
    listener = _listen(settings)
    url = _url(listener)
    configure_logging(settings.log_format, settings.log_level)
    if embedded:
        print(url, service.tokens.admit_owner(), flush=True)
    else:
        print(f"TensorKiln is at {url}, with its data in {settings.data_dir}", flush=True)
    app = create_app(service)
    config = uvicorn.Config(
        app,
        http=PeerProtocol,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=5,
        timeout_keep_alive=75,
    )
    server = _Server(config)
    gc.freeze()  # A full collection over the imports would stall every request for 100 ms.

    async def run() -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        workers = LocalWorkers(service, url)

        def stop(stop_signal: signal.Signals) -> None:
            workers.stop(stop_signal)
            stopping.set()

        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(stop_signal, stop, stop_signal)
        if embedded:
            when_input_ends(signal.SIGINT)
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: stop(signal.SIGINT))
        await workers.run()
        if not workers.refused:
            await stopping.wait()
        if server.started:
            app.state.watcher.close()
        server.should_exit = True
        await serving
        if workers.refused:
            fix = "Do as its own message above says, or start the service with --workers 0."
            raise KilnError("worker_refused", "A local worker refused to start.", fix)

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
