"""Health, readiness and metrics."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from tensorkiln import __version__
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.routes.context import Stores

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answers while the process lives."""
    return {"status": "ok", "version": __version__}


@router.get("/readyz")
async def readiness(request: Request) -> dict[str, str]:
    """Checks each dependency. If one is down, the problem's `checks` says which."""
    faults = await request.app.state.readiness.faults()
    checks = {name: "down" if fault else "ok" for name, fault in faults.items()}
    if down := [f"{name} ({fault})" for name, fault in faults.items() if fault]:
        detail = f"Not ready: {', '.join(down)}."
        refusal = KilnError("unavailable", detail, "See the service's log.", status=503)
        refusal.problem = refusal.problem.model_copy(update={"checks": checks})
        raise refusal
    return {"status": "ok", **checks}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request, service: Stores) -> Response:
    return Response(request.app.state.metrics.render(service), media_type=CONTENT_TYPE_LATEST)
