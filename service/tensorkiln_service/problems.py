"""Turns every error into an RFC 9457 problem."""

from __future__ import annotations

import errno
import json
import logging
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from redis import RedisError
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorkiln.contract.problem import KilnError, invalid

MEDIA_TYPE = "application/problem+json"
log = logging.getLogger(__name__)


def unreachable(store: str) -> KilnError:
    fix = "Try again shortly; /readyz shows what is down."
    return KilnError("unavailable", f"{store} cannot be reached.", fix, status=503)


def _explain(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, RequestValidationError):
        return invalid(error.errors())
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, KilnError):  # FastAPI wraps what reading a body raises.
            return error.__cause__
        code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "_")
        fix = "/docs lists the routes and what they take."
        return KilnError(code, f"{error.detail}.", fix, status=error.status_code)
    if isinstance(error, ClientDisconnect):
        return KilnError("bad_request", "The upload broke off.", "Send it again.", status=400)
    if _is_disk_full(error):
        fix = "Free some space, or set TENSORKILN_MAX_STORAGE_BYTES, and try again."
        return KilnError("storage_full", "The service's disk is full.", fix, status=507)
    if isinstance(error, OperationalError | InterfaceError | PoolTimeoutError | RedisError):
        return unreachable("Redis" if isinstance(error, RedisError) else "The database")
    log.error("A request failed", exc_info=error)
    fix = "Report it with the service's log."
    return KilnError("internal_error", "The service met a bug.", fix, status=500)


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return isinstance(error, OperationalError) and "disk is full" in str(error.orig)


def respond(error: Exception) -> Response:
    problem = _explain(error).problem
    headers = dict(getattr(error, "headers", None) or {})
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if problem.status in (429, 503, 507):
        headers["Retry-After"] = "2"
    # json escapes the lone surrogates that a quoted request may hold; pydantic would raise.
    body = json.dumps(problem.model_dump(exclude_none=True))
    return Response(body, problem.status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    """For the errors that FastAPI would answer itself. The guard answers the rest."""

    async def handle(_: Request, error: Exception) -> Response:
        return respond(error)

    for kind in (KilnError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle)
