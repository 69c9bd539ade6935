"""Writes each kernel's source, and on request the IR after each stage, for the report."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import tvm

from tensorkiln.contract.sources import IR_PREFIX, SOURCES, Listing, Sources
from tensorkiln_compiler.request import FILES_FOLDER, Request
from tensorkiln_compiler.schedules.choice import Choice
from tensorkiln_compiler.stages.context import Context

_log = logging.getLogger(__name__)
# Printing takes time in proportion to the text, so this bounds what an ordinary build pays.
_USUAL_CHARACTERS = 150_000
_NOISE = re.compile(
    r'T\.int64\((-?\d+)\)|, annotations=\{"disable_lower_builtin": 1\}|\A(?:# .*\n)+\n'
)


def write_sources(context: Context, choices: Sequence[Choice]) -> None:
    """The costliest kernels first; all of them with `dump_ir`."""
    request, kernels = context.request, context.report.kernels
    cost = {each.name: (each.share or 0, (each.flops or 0) * each.calls) for each in kernels}
    sources, printed = Sources(), 0
    for choice in sorted(choices, key=lambda c: cost.get(c.kernel.name, (0, 0)), reverse=True):
        if written := context.backend.listing(choice.func):
            listing = written
        elif printed < _USUAL_CHARACTERS or request.spec.dump_ir:
            listing = Listing(language="TIR", text=_NOISE.sub(r"\1", _script(choice.func)))
            printed += len(listing.text)
        else:
            continue
        sources.kernels[choice.kernel.name] = listing
    _path(request, SOURCES).write_text(sources.model_dump_json())


def write_ir(request: Request, number: int, stage: str, module: tvm.IRModule | None) -> None:
    if module is not None:
        _path(request, f"{IR_PREFIX}{number}-{stage}.txt").write_text(_script(module))


def _script(node: tvm.IRModule | tvm.tirx.PrimFunc) -> str:
    try:
        return str(node.script())
    except Exception as error:  # A listing is not worth failing a build for.
        _log.info("TVM cannot print its IR: %r", error)
        return "# TVM cannot print this."


def _path(request: Request, name: str) -> Path:
    folder = request.folder / FILES_FOLDER
    folder.mkdir(exist_ok=True)
    return folder / name
