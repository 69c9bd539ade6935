"""The Celery app of the service and its workers. A message is a job's id, and only wakes a worker.

The URL is Redis's, or `filesystem://FOLDER` for the processes of one machine.
"""

from __future__ import annotations

import os
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from celery import Celery
from kombu.transport import filesystem
from kombu.utils.json import dumps, loads

from tensorkiln.hosting.redis_tls import with_checks

TASK = "tensorkiln.run_job"
LOCAL_SCHEME = "filesystem://"


class _AtomicChannel(filesystem.Channel):
    """kombu's own lets a reader take a half-written file, and moves messages through /tmp."""

    # Fanout keeps its bindings in a file, which a full disk leaves empty and unreadable for good.
    supports_fanout = False

    def _put(self, queue: str, message: Any, **_: Any) -> None:  # type: ignore[override, unused-ignore]
        draft = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4().hex}")
        try:
            draft.write_text(dumps(message))
            draft.rename(f"{draft}.{queue}.msg")
        finally:
            draft.unlink(missing_ok=True)

    def _get(self, queue: str, timeout: Any = None) -> Any:
        names = os.listdir(self.data_folder_in)
        for name in sorted(name for name in names if name.endswith(f".{queue}.msg")):
            path = Path(self.data_folder_in, name)
            try:
                text = path.read_text()
                path.unlink()  # Of several readers, only one succeeds here.
                return loads(text)
            except (FileNotFoundError, ValueError):
                continue
        raise Empty


class LocalTransport(filesystem.Transport):
    Channel = _AtomicChannel


def celery_app(url: str) -> Celery:
    # These are another application's. Celery reads them at each use, ahead of any configuration.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("tensorkiln", set_as_current=False, fixups=[])
    app.conf.update(
        accept_content=["json"],
        task_ignore_result=True,
        # The service sends again whatever was lost, so nothing here need wait or retry.
        task_publish_retry=False,
        broker_connection_timeout=2,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    if url.startswith(LOCAL_SCHEME):
        folder = url.removeprefix(LOCAL_SCHEME)
        folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), folder)
        app.conf.update(
            broker_url=f"{LOCAL_SCHEME}localhost",
            broker_transport=f"{__name__}:LocalTransport",
            broker_transport_options=folders | {"polling_interval": 0.04},
        )
    else:
        app.conf.update(
            broker_url=with_checks(url),
            broker_transport_options={
                "global_keyprefix": "tensorkiln:broker:",
                "socket_timeout": 5,
                "socket_connect_timeout": 2,
                "socket_keepalive": True,
            },
            worker_disable_prefetch=True,
        )
    return app
