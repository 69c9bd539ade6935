"""Compile ONNX and torch.export models into fast, verified libraries."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkiln.contract.job import Job as Job
    from tensorkiln.contract.problem import KilnError as KilnError
    from tensorkiln.contract.report import Report as Report
    from tensorkiln.contract.spec import Spec as Spec
    from tensorkiln.loading import load as load
    from tensorkiln.loading.session import InferenceSession as InferenceSession
    from tensorkiln.sdk.async_client import AsyncClient as AsyncClient
    from tensorkiln.sdk.client import Client as Client
    from tensorkiln.sdk.embedded import embedded_service as embedded_service
    from tensorkiln.sdk.errors import AccessError as AccessError
    from tensorkiln.sdk.errors import JobError as JobError
    from tensorkiln.sdk.errors import NotFoundError as NotFoundError
    from tensorkiln.sdk.errors import RefusedError as RefusedError
    from tensorkiln.sdk.errors import UnavailableError as UnavailableError
    from tensorkiln.sdk.errors import WaitTimeoutError as WaitTimeoutError
    from tensorkiln.sdk.operations import Build as Build

__version__ = "0.1.0"

_HOMES = {
    "AccessError": "sdk.errors",
    "AsyncClient": "sdk.async_client",
    "Build": "sdk.operations",
    "Client": "sdk.client",
    "InferenceSession": "loading.session",
    "Job": "contract.job",
    "JobError": "sdk.errors",
    "KilnError": "contract.problem",
    "NotFoundError": "sdk.errors",
    "RefusedError": "sdk.errors",
    "Report": "contract.report",
    "Spec": "contract.spec",
    "UnavailableError": "sdk.errors",
    "WaitTimeoutError": "sdk.errors",
    "embedded_service": "sdk.embedded",
    "load": "loading",
}


def __getattr__(name: str) -> object:
    """Each name is imported on first use, so that a process loads only what it needs."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
