"""Chooses the way into a library."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.contract.manifest_file import ENTRY_VERSION, not_a_library, read_fields
from tensorkiln.loading.c_entry import Library
from tensorkiln.loading.c_model import CModel
from tensorkiln.loading.cuda_model import CudaModel
from tensorkiln.loading.model import Model, Opening, Weights

_MOST_THREADS = 512


def load(
    path: str | os.PathLike[str],
    *,
    weights: Weights | None = None,
    device: int = 0,
    threads: int | None = None,
    seed: int | None = None,
    wait: bool = True,
) -> Model:
    """Load a library that TensorKiln built, or say in a `KilnError` why it cannot run here.

    `weights` is for a library built with `weights: separate`: a checkpoint as a file or a mapping,
    by default the file that was saved beside the library. `device` is the number of the GPU.
    `threads` is the most that a call on the CPU uses, by default one for each physical core.
    Random operators draw new numbers in each call; with `seed`, the same sequence of them.
    Without `wait`, a call with PyTorch's tensors on a GPU returns once its work is queued.
    """
    if threads is not None and threads not in range(1, _MOST_THREADS + 1):
        fix = f"Give a whole number from 1 to {_MOST_THREADS}, or leave it out."
        raise kiln_error("invalid_option", f"`threads` is {threads!r}.", fix)
    return open_model(Path(path), Opening(weights, device, int(threads or 0), seed, wait))


def open_model(path: Path, opening: Opening) -> Model:
    fields = read_fields(path)
    if not fields.get("signature"):
        raise kiln_error("invalid_library", f"{path} has no signature.", "Load it with TVM alone.")
    if fields.get("entry") == ENTRY_VERSION and _is_for_this_system(path, fields):
        library = Library(path.absolute())
        kind = CudaModel if library.takes_gpu_tensors else CModel
        return kind(path.absolute(), library, opening)
    # This also explains a library that is for another system.
    from tensorkiln.loading.tvm_model import TvmModel

    return TvmModel(path.absolute(), opening)


def _is_for_this_system(path: Path, fields: Mapping[str, Any]) -> bool:
    try:
        resolved = fields["target"]["resolved"]
        architecture = resolved.get("host", resolved)["mtriple"].partition("-")[0]
    except (KeyError, TypeError, AttributeError) as error:
        raise not_a_library(path) from error
    return sys.platform == "linux" and bool(architecture == os.uname().machine)
