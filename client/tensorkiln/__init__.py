"""Compile ONNX and torch.export models into fast, verified libraries."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkiln.async_client import AsyncClient as AsyncClient
    from tensorkiln.client import Client as Client
    from tensorkiln.embedded import embedded_service as embedded_service
    from tensorkiln.errors import AccessError as AccessError
    from tensorkiln.errors import JobError as JobError
    from tensorkiln.errors import NotFoundError as NotFoundError
    from tensorkiln.errors import RefusedError as RefusedError
    from tensorkiln.errors import UnavailableError as UnavailableError
    from tensorkiln.errors import WaitTimeoutError as WaitTimeoutError
    from tensorkiln.job import Job as Job
    from tensorkiln.loading import load as load
    from tensorkiln.operations import Build as Build
    from tensorkiln.problem import KilnError as KilnError
    from tensorkiln.report import Report as Report
    from tensorkiln.spec import Spec as Spec

__version__ = "0.1.0"

_HOMES = {
    "AccessError": "errors",
    "AsyncClient": "async_client",
    "Build": "operations",
    "Client": "client",
    "Job": "job",
    "JobError": "errors",
    "KilnError": "problem",
    "NotFoundError": "errors",
    "RefusedError": "errors",
    "Report": "report",
    "Spec": "spec",
    "UnavailableError": "errors",
    "WaitTimeoutError": "errors",
    "embedded_service": "embedded",
    "load": "loading",
}


def __getattr__(name: str) -> object:
    """Each name is imported on first use, so that a process loads only what it needs."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
