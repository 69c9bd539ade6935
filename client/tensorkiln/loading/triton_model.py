"""What the Python backend of Triton Inference Server runs. `triton_repository.py` sets it up.

Tensors cross by DLPack. The backend's own conversions were built for NumPy 1, and under NumPy 2
they lose a tensor's data with no error.
"""

from __future__ import annotations

import ctypes
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from tensorkiln.contract.problem import KilnError
from tensorkiln.loading.session import InferenceSession
from tensorkiln.loading.triton_repository import LIBRARY

Arrays = dict[str, np.ndarray]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self._batches = config["max_batch_size"] > 0
        self._outputs = [each["name"] for each in config["output"]]
        self._session = self.open(Path(arguments["model_repository"], arguments["model_version"]))
        # Triton has no scalars, so the configuration gives these a last axis of size 1.
        rank = int(self._batches)
        self._scalars = {x.name for x in self._session.get_inputs() if len(x.shape) == rank}

    def open(self, folder: Path) -> Any:
        return InferenceSession(folder / LIBRARY)

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = list(map(self._feed_of, requests))
        if len(feeds) > 1 and self._batches:
            try:
                return list(map(_response, self._run_together(feeds)))
            except (KilnError, KeyError, ValueError):
                pass  # One request's fault must not fail the others.
        return list(map(self._answer, feeds))

    def _feed_of(self, request: Any) -> Arrays:
        feed = {each.name(): np.from_dlpack(each) for each in request.inputs()}
        return feed | {name: feed[name][..., 0] for name in self._scalars & feed.keys()}

    def _answer(self, feed: Arrays) -> Any:
        try:
            return _response(self._run(feed))
        except KilnError as error:
            is_callers = error.problem.code in ("invalid_input", "run_failed")
            code = triton.TritonError.INVALID_ARG if is_callers else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    def _run_together(self, feeds: list[Arrays]) -> list[Arrays]:
        names = {name for feed in feeds for name in feed}
        outputs = self._run({x: np.concatenate([feed[x] for feed in feeds]) for x in names})
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])[:-1]
        parts = (np.split(array, ends) for array in outputs.values())
        return [dict(zip(outputs, own, strict=True)) for own in zip(*parts, strict=True)]

    def _run(self, feed: Arrays) -> Arrays:
        outputs = zip(self._outputs, self._session.run(self._outputs, feed), strict=True)
        return {name: x[..., None] if x.ndim == self._batches else x for name, x in outputs}


def _response(outputs: Arrays) -> Any:
    return triton.InferenceResponse([_tensor(*each) for each in outputs.items()])


def _tensor(name: str, array: np.ndarray) -> Any:
    if not array.size:  # By DLPack it would be refused as not contiguous.
        return triton.Tensor(name, array)
    # Triton frees the tensor, but marks the capsule with a name at which NumPy prints a traceback.
    capsule = array.__dlpack__()
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return triton.Tensor.from_dlpack(name, capsule)
