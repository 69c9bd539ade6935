"""What every stage of one build shares."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from tensorkiln.contract.report import ModelInfo, Report
from tensorkiln.targets import can_run, device_name
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.request import LIBRARY_NAME, Listener, Request
from tensorkiln_compiler.versions import toolchain


class Context:
    """The request, and the report that each stage adds to."""

    def __init__(self, request: Request, listener: Listener | None = None) -> None:
        self.request, self.listener = request, listener or Listener()
        self.backend = backend_for(request.target)
        self.runs_here = can_run(request.target, request.hardware)
        self.library = request.folder / LIBRARY_NAME
        self.advance: Callable[[float, str], None] = lambda fraction, message: None
        """Tells how far the current stage has come."""
        size = request.model.stat().st_size
        self.report = Report(
            model=ModelInfo(name=request.model_name, sha256=digest(request.model), size=size),
            target=request.target,
            diagnostics=list(request.target.repairs),
            toolchain=toolchain(),
        )

    @property
    def device_name(self) -> str:
        return device_name(self.request.target, self.request.hardware)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
