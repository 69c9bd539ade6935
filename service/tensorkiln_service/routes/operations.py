"""Health, readiness and metrics."""

from __future__ import annotations

import logging
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy import select

from tensorkiln import __version__
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.routes.context import Stores
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

router = APIRouter(tags=["operations"])
log = logging.getLogger(__name__)


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answers while the process lives."""
    return {"status": "ok", "version": __version__}


def _check_database(service: Service) -> None:
    with service.database.read() as session:
        session.execute(select(JobRow.id).limit(1))


def _check_local_workers(service: Service) -> None:
    ready = {m.worker.id for m in service.fleet.members() if m.worker.state == "ready"}
    if len(ready & service.local_workers) < service.settings.workers:
        raise RuntimeError("not all are ready")


@router.get("/readyz")
def readiness(request: Request, service: Stores) -> dict[str, str]:
    """Checks each dependency. If one is down, the problem's `checks` says which."""
    probes: dict[str, Callable[[], None]] = {
        "database": lambda: _check_database(service),
        "blobs": service.blobs.storage.check,
        "broker": request.app.state.dispatcher.check,
        "tuning": service.records.check,
        "local_workers": lambda: _check_local_workers(service),
    }
    checks = dict.fromkeys(probes, "ok")
    for name, probe in probes.items():
        try:
            probe()
        except Exception as error:
            # The cause may name hosts, and this route needs no token.
            level = logging.DEBUG if name == "local_workers" else logging.WARNING
            log.log(level, "Not ready: %s: %s", name, error)
            checks[name] = "down"
    if down := [name for name, state in checks.items() if state != "ok"]:
        detail = f"Not ready: {', '.join(down)}."
        refusal = KilnError("unavailable", detail, "See the service's log.", status=503)
        refusal.problem = refusal.problem.model_copy(update={"checks": checks})
        raise refusal
    return {"status": "ok", **checks}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request, service: Stores) -> Response:
    return Response(request.app.state.metrics.render(service), media_type=CONTENT_TYPE_LATEST)
