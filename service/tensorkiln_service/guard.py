"""What every request passes before its body is read: who is asking, how much, and how often."""

from __future__ import annotations

import os
import re
import time
from urllib.parse import urlsplit

from anyio import to_thread
from starlette.datastructures import Headers
from starlette.requests import cookie_parser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln.contract.problem import KilnError
from tensorkiln_service import problems
from tensorkiln_service.metrics import Metrics
from tensorkiln_service.settings import is_loopback
from tensorkiln_service.state import Service
from tensorkiln_service.tokens import OWNER, Caller, Tokens

MAX_JSON_BYTES = 256 << 10
# Heartbeats and imports carry tuning records.
_MAX_RECORDS_BYTES = 32 << 20
_WORKER_ROUTES = re.compile(r"/v1/(leases|workers)/")
_PRIVATE_ROUTES = re.compile(r"/v1/|/metrics")
SESSION_COOKIE = "tensorkiln"
_FORM_ROUTES = ("/v1/jobs", "/v1/compile", "/v1/inspect")
_SIGN_OUT = ("DELETE", "/v1/session")
_PROXY_HEADERS = re.compile(r"forwarded$|via$|x-real-ip$|x-forwarded-")
_PREFIX = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)
_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}


class Guard:
    def __init__(self, app: ASGIApp, service: Service, metrics: Metrics) -> None:
        self._app, self._service, self._metrics = app, service, metrics
        self._allowances: dict[str, tuple[float, float]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, answered, path = time.perf_counter(), False, scope["path"]

        async def send_and_count(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
                if _PRIVATE_ROUTES.match(path):  # Or it would outlast a sign-out.
                    message["headers"].append((b"cache-control", b"no-store"))
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = getattr(scope.get("route"), "path", "none")
                timer = self._metrics.requests.labels(method, route, message["status"])
                timer.observe(time.perf_counter() - began)
            await send(message)

        try:
            headers = Headers(scope=scope)
            await self._admit(scope, headers)
            capped = self._capped(scope, headers, receive)
            _restore_prefix(scope, headers)
            await self._app(scope, capped, send_and_count)
        except Exception as error:
            if answered:
                raise
            await problems.respond(error)(scope, receive, send_and_count)

    async def _admit(self, scope: Scope, headers: Headers) -> None:
        tokens, private = self._service.tokens, _PRIVATE_ROUTES.match(scope["path"])
        if private and tokens.stale:
            await to_thread.run_sync(tokens.refresh)
        if not tokens.required:
            _refuse_foreign(headers)
        if not private or (scope["method"], scope["path"]) == _SIGN_OUT:
            return
        caller = _token_holder(tokens, scope, headers)
        if caller is None:
            await _require_own_user(scope, headers)
        scope["caller"] = caller = caller or OWNER
        for_workers = bool(_WORKER_ROUTES.match(scope["path"]))
        if caller.role != "admin" and for_workers != (caller.role == "worker"):
            raise forbidden(caller, "worker" if for_workers else "client")
        if not for_workers and scope["method"] not in ("GET", "HEAD"):
            self._limit_rate(caller)

    def _limit_rate(self, caller: Caller) -> None:
        rate, now = self._service.settings.max_requests_per_minute, time.monotonic()
        left, then = self._allowances.get(caller.token, (rate, now))
        left = min(rate, left + (now - then) * rate / 60)
        if left < 1:
            detail = f"More than {rate} requests that change something were sent in a minute."
            fix = "Slow down, or raise TENSORKILN_MAX_REQUESTS_PER_MINUTE."
            raise KilnError("rate_limited", detail, fix, status=429)
        self._allowances[caller.token] = (left - 1, now)

    def _capped(self, scope: Scope, headers: Headers, receive: Receive) -> Receive:
        if scope["method"] in ("GET", "HEAD"):
            return receive
        most, fix = self._body_limit(scope, headers)

        def check(size: int) -> None:
            if size > most:
                detail = f"The request's body is over the limit of {most:,} bytes."
                raise KilnError("too_large", detail, fix, status=413)

        check(declared_size(headers))
        received = 0

        async def receive_and_count() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        return receive_and_count

    def _body_limit(self, scope: Scope, headers: Headers) -> tuple[int, str]:
        path, most = scope["path"], self._service.settings.max_upload_bytes
        is_blob = scope["method"] == "PUT" and "/blobs/" in path
        if is_blob and _WORKER_ROUTES.match(path):
            # A library holds the weights, which an archive may have held compressed.
            limits = self._service.settings.limits
            return 2 * max(most, limits.max_unpacked_bytes), 'Set "weights" to "separate".'
        if is_blob or path == "/v1/blobs" or (path in _FORM_ROUTES and is_multipart(headers)):
            return most, "Send a smaller file, or raise TENSORKILN_MAX_UPLOAD_BYTES."
        if path == "/v1/tuning" or _WORKER_ROUTES.match(path):
            return _MAX_RECORDS_BYTES, "Send fewer records at a time."
        return MAX_JSON_BYTES, "Send files as multipart/form-data or as blobs, not in JSON."


def _restore_prefix(scope: Scope, headers: Headers) -> None:
    """A proxy that shows the service under a path takes that off, and names it in a header."""
    prefix = headers.get("x-forwarded-prefix", "").rstrip("/")
    if not _PREFIX.fullmatch(prefix):
        detail = f"The X-Forwarded-Prefix header, {prefix[:100]!r}, is not a plain path."
        raise KilnError("bad_request", detail, "Have the proxy send one like /kiln.", status=400)
    scope["root_path"], scope["path"] = prefix, prefix + scope["path"]


async def readmit(service: Service, scope: Scope) -> None:
    """For a request that waits or streams: raises if its token has been revoked meanwhile."""
    if service.tokens.stale:
        await to_thread.run_sync(service.tokens.refresh)
    _token_holder(service.tokens, scope, Headers(scope=scope))


def _token_holder(tokens: Tokens, scope: Scope, headers: Headers) -> Caller | None:
    """None if the service needs no token, and none that it knows was sent."""
    scheme, _, secret = _credentials(scope, headers).partition(" ")
    caller = tokens.caller(secret.strip()) if scheme.lower() == "bearer" else None
    if caller is None and tokens.required:
        detail = "The token is unknown or revoked." if secret else "This service needs a token."
        fix = "Send `Authorization: Bearer TOKEN`; `tensorkiln token create` makes one."
        raise KilnError("unauthorized", detail, fix, status=401)
    # All tabs share the cookie, so each page says whose name it shows.
    if caller and headers.get("tensorkiln-session", caller.token) != caller.token:
        detail = "The browser has signed in with another token since this page was opened."
        raise KilnError("unauthorized", detail, "Load the page again.", status=401)
    return caller


async def _require_own_user(scope: Scope, headers: Headers) -> None:
    peer = scope.get("state", {}).get("peer")
    if any(map(_PROXY_HEADERS.match, headers)):
        cause = "this request came through a proxy"
    elif peer is None or (user := await to_thread.run_sync(lambda: peer.user)) is None:
        cause = "the system does not tell whose this request is"
    elif user != os.geteuid():
        cause = f"this request is from user {user}"
    else:
        return
    detail = f"With no token configured, the service admits only the user who runs it, and {cause}."
    fix = "Ask that user for a token from `tensorkiln token create`, or run your own service."
    raise KilnError("other_user", detail, fix, status=403)


def _credentials(scope: Scope, headers: Headers) -> str:
    """The cookie changes nothing without a header that no other origin's page may send."""
    is_ours = scope["method"] in ("GET", "HEAD") or "x-requested-with" in headers
    token = cookie_parser(headers.get("cookie", "")).get(SESSION_COOKIE) if is_ours else None
    return headers.get("authorization", f"Bearer {token}" if token else "")


def declared_size(headers: Headers) -> int:
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() else 0


def is_multipart(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


def forbidden(caller: Caller, needed: str) -> KilnError:
    detail = f"This needs the {needed} role, and the token has the {caller.role} role."
    fix = f"Use a token from `tensorkiln token create --role {needed}`."
    return KilnError("forbidden", detail, fix, status=403)


def _refuse_foreign(headers: Headers) -> None:
    """Without tokens, any web page could otherwise use the service through the user's browser."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}"):
        name, value = ("Origin", origin) if local else ("Host", host)
        detail = f"With no token configured, the {name} header {value!r} is refused."
        fix = "Use http://127.0.0.1, or make a token with `tensorkiln token create`."
        raise KilnError("foreign_origin", detail, fix, status=403)
