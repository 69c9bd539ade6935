"""The FastAPI application, and its OpenAPI description."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from tensorkiln import __version__
from tensorkiln.contract.job import InspectionRequest, JobEvent, JobRequest
from tensorkiln.contract.problem import Problem
from tensorkiln_service import problems
from tensorkiln_service.guard import Guard
from tensorkiln_service.jobs.dispatch import Dispatcher
from tensorkiln_service.jobs.reconciler import Reconciler
from tensorkiln_service.jobs.status import StatusReader
from tensorkiln_service.jobs.watch import Watcher
from tensorkiln_service.metrics import Metrics
from tensorkiln_service.openapi_examples import add_examples
from tensorkiln_service.readiness import Readiness
from tensorkiln_service.routes import (
    blobs,
    fleet,
    host_checks,
    jobs,
    leases,
    operations,
    pages,
    results,
    session,
    shortcuts,
    tuning,
)
from tensorkiln_service.state import Service

_SCHEMAS = "#/components/schemas/"


def _routes() -> FastAPI:
    app = FastAPI(
        title="TensorKiln",
        version=__version__,
        summary="Compiles ONNX and torch.export models into verified libraries",
        docs_url=None,
        redoc_url=None,
        lifespan=_lifespan,
        generate_unique_id_function=lambda route: route.name,
    )
    for subject in (
        jobs,
        shortcuts,
        results,
        host_checks,
        blobs,
        fleet,
        tuning,
        operations,
        pages,
        session,
        leases,
    ):
        app.include_router(subject.router)
    return app


def create_app(service: Service) -> FastAPI:
    app = _routes()
    app.state.service, app.state.metrics = service, Metrics()
    problems.install(app)
    app.add_middleware(Guard, service=service, metrics=app.state.metrics)
    app.mount("/static", pages.Assets(packages=[("tensorkiln_service", "static")]))
    app.openapi = openapi_document  # type: ignore[method-assign]
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    app.state.watcher = watcher = Watcher(service.database)
    app.state.reader = StatusReader(service)
    app.state.dispatcher = dispatcher = Dispatcher(service)
    app.state.readiness = Readiness(service, dispatcher)
    service.database.listeners += [
        dispatcher.on_change,
        watcher.on_change,
        app.state.metrics.on_change,
    ]
    reconciler = Reconciler(service, dispatcher)
    reconciler.start()
    polling = asyncio.create_task(watcher.poll())
    try:
        yield
    finally:
        polling.cancel()
        reconciler.stop()
        dispatcher.close()
        service.database.engine.dispose()


@cache
def openapi_document() -> dict[str, Any]:
    """FastAPI's own, with the errors and tokens that the guard adds and the streamed bodies."""
    document = _routes().openapi()
    schemas = document["components"]["schemas"]
    unseen = [(model, "validation") for model in (JobRequest, InspectionRequest, JobEvent, Problem)]
    _, extra = models_json_schema(unseen, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    schemas.update({name: schema for name, schema in extra["$defs"].items() if name not in schemas})
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}, {}]
    problem = {problems.MEDIA_TYPE: {"schema": {"$ref": _SCHEMAS + "Problem"}}}
    for operations_of_path in document["paths"].values():
        for operation in operations_of_path.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "A problem", "content": problem}
    add_examples(document)
    return document
