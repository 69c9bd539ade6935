"""The web pages: shells that need no token, whose scripts ask the API for the rest."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from tensorkiln.targets.names import BRANDS
from tensorkiln_service.jobs import results
from tensorkiln_service.routes.context import FoundJob, Stores, base_of
from tensorkiln_service.web.curl_examples import curl_examples
from tensorkiln_service.web.reference import render_reference
from tensorkiln_service.web.templating import render

router = APIRouter(default_response_class=HTMLResponse)
# Pages hold names from models, so nothing inline may run. The report needs no script at all.
_INERT = "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self'; base-uri 'none'"
_PAGE = f"{_INERT}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
_SHELLS = {
    "/": "build",
    "/jobs": "jobs",
    "/jobs/{id}": "job",
    "/compare": "compare",
    "/workers": "workers",
    "/tuning": "tuning",
}


class Assets(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        answer = super().file_response(*arguments, **options)
        # After an upgrade, a browser must not run an old script on a new page.
        answer.headers["Cache-Control"] = "no-cache"
        return answer


def _answer(html: str, policy: str) -> HTMLResponse:
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def show_page(request: Request) -> HTMLResponse:
    page = _SHELLS[request.scope["route"].path]
    return _answer(
        render(f"{page}.html", page=page, base=base_of(request), brands=sorted(BRANDS)), _PAGE
    )


for _path in _SHELLS:
    router.add_api_route(_path, show_page, include_in_schema=False)


@router.get("/docs", include_in_schema=False)
def show_reference(request: Request, service: Stores) -> HTMLResponse:
    examples = curl_examples(str(request.base_url).rstrip("/"), needs_token=service.tokens.required)
    return _answer(render_reference(request.app.openapi(), base_of(request), examples), _INERT)


@router.get("/v1/jobs/{id}/report.html", tags=["results"])
def get_report_page(request: Request, service: Stores, job: FoundJob) -> Response:
    """The report as one self-contained page."""
    signed_in = service.tokens.required and "authorization" not in request.headers
    opened = "text/html" in request.headers.get("accept", "") and "save" not in request.query_params
    if signed_in and opened:
        # With no script it would stay in its tab after a sign-out. The job's page shows it too.
        return RedirectResponse(f"{base_of(request)}/jobs/{job.id}", 303)
    return _answer(results.report_page(service, job, results.report_of(service, job)), _INERT)
