"""Signing in: a browser's links and event streams cannot send a token, so a cookie holds it."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from tensorkiln_service.guard import SESSION_COOKIE
from tensorkiln_service.routes.context import Stores, base_of, caller_of

router = APIRouter(prefix="/v1/session", include_in_schema=False)


@router.get("")
def get_session(request: Request, service: Stores) -> dict[str, str | bool]:
    caller = caller_of(request)
    who = {"id": caller.token, "role": caller.role, "project": caller.project}
    return {**who, "tokens": service.tokens.required}


@router.post("", status_code=204)
def sign_in(request: Request, response: Response) -> None:
    """The guard has checked the token."""
    if token := request.headers.get("authorization", "").partition(" ")[2].strip():
        secure = request.headers.get("origin", "").startswith("https:")
        path = f"{base_of(request)}/v1"
        response.set_cookie(
            SESSION_COOKIE, token, path=path, secure=secure, httponly=True, samesite="strict"
        )


@router.delete("", status_code=204)
def sign_out(request: Request, response: Response) -> None:
    """Needs no token, so that neither a revoked one nor the rate limit keeps the cookie alive."""
    response.headers["Clear-Site-Data"] = '"cache"'
    response.delete_cookie(SESSION_COOKIE, path=f"{base_of(request)}/v1")
