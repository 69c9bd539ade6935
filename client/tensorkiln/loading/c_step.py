"""Calls of `tk_step`, which runs a language model and picks its tokens where the logits are."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int

import numpy as np

from tensorkiln.loading.c_entry import CEntry
from tensorkiln.loading.c_tensors import Argument
from tensorkiln.loading.dlpack import DLTensor
from tensorkiln.loading.sampling import Sampling


class TkSampling(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("temperature", ctypes.c_double),
        ("top_k", ctypes.c_int64),
        ("top_p", ctypes.c_double),
    )


class CStep:
    """A `Step`. It prepares all that is the same for each token."""

    def __init__(self, entry: CEntry, sampling: Sampling, texts: int) -> None:
        inputs = (DLTensor * len(entry.input_infos))()
        self._entry, self._arguments = entry, list(map(Argument, inputs))
        self._uniforms, self._tokens = (ctypes.c_double * texts)(), (ctypes.c_int64 * texts)()
        options = byref(TkSampling(ctypes.sizeof(TkSampling), *sampling))
        call = entry.handle, inputs, c_int(len(inputs))
        self._picking = *call, options, self._uniforms, self._tokens, c_int(texts), None

    def __call__(self, inputs: Sequence[np.ndarray], uniforms: Sequence[float]) -> list[int]:
        for argument, array in zip(self._arguments, inputs, strict=True):
            argument.point_at(array)
        self._uniforms[:] = list(uniforms)
        if status := self._entry.library.functions.tk_step(*self._picking):
            self._entry.library.check(status)
        return self._tokens[:]
