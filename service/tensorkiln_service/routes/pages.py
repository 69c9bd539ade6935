"""The web pages."""

from __future__ import annotations

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorkiln.report import Report
from tensorkiln_service.jobs import results
from tensorkiln_service.routes.context import FoundJob, Stores

router = APIRouter(default_response_class=HTMLResponse)
_templates = Environment(
    loader=PackageLoader("tensorkiln_service"), autoescape=True, undefined=StrictUndefined
)
# A report holds names from the model, so nothing in it may run.
_REPORT_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


def render_report(report: Report) -> str:
    return _templates.get_template("report.html").render(report=report)


@router.get("/", include_in_schema=False)
def upload_page() -> str:
    return _templates.get_template("upload.html").render()


@router.get("/v1/jobs/{id}/report.html", tags=["results"])
def get_report_page(service: Stores, job: FoundJob) -> HTMLResponse:
    """The report as one self-contained page."""
    return HTMLResponse(render_report(results.report_of(service, job)), headers=_REPORT_POLICY)
