"""Calls `tk_pick`, and checks what it gives. This imports little, as a child process uses it."""

import ctypes

import numpy as np
import pytest

from tensorkiln.loading.c_entry import EntryError, Status
from tensorkiln.loading.c_step import TkSampling
from tensorkiln.loading.c_tensors import Argument
from tensorkiln.loading.dlpack import DLTensor, dtype_named
from tensorkiln.loading.sampling import Sampling

GREEDY = Sampling(0, 0, 1)
SAMPLINGS = [Sampling(0.8, 0, 1), Sampling(5, 40, 1), Sampling(1, 0, 0.9), Sampling(2, 300, 0.6)]


def pick(model, logits, sampling, uniforms):
    """On the model's GPU, if it has one."""
    count, memory = len(uniforms), getattr(model, "_own_memory", None)
    (argument := Argument(tensor := DLTensor())).point_at(
        memory.copy_of(logits) if memory else logits
    )
    options, tokens = TkSampling(ctypes.sizeof(TkSampling), *sampling), (ctypes.c_int64 * count)()
    given = ctypes.byref(tensor), ctypes.byref(options), (ctypes.c_double * count)(*uniforms)
    model._entry.call("tk_pick", *given, tokens, count, ctypes.c_void_p(memory and memory.stream))
    del argument
    return tokens[:]


def check_picks(model, vocabulary, texts, dtype, samplings):
    """Each text has two rows. In 16 bits many logits are equal."""
    rng = np.random.default_rng(vocabulary)
    logits = (3 * rng.standard_normal((texts, 2, vocabulary)) - 4).astype(dtype_named(dtype))
    logits[:, :, 1::7] = -np.inf
    for sampling in samplings:
        uniforms = rng.random(texts)
        got = pick(model, logits, sampling, uniforms)
        # The weights are in float32, which moves the ends of a token's share by a little.
        for token, row, uniform in zip(got, logits[:, -1], uniforms, strict=True):
            low, high = (sampling.pick(row, uniform * (1 + error)) for error in (-1e-6, 1e-6))
            assert token in (low, high), (sampling, token, low, high)


def check_extremes(model, vocabulary):
    logits = np.full((1, vocabulary), -np.inf, "float32")
    logits[0, [3, vocabulary - 2, vocabulary - 1]] = -0.0, 0.0, -1e38
    assert pick(model, logits, GREEDY, [0.9]) == [3]
    assert pick(model, logits, Sampling(1e-300, 0, 1), [0.0]) == [3]
    assert pick(model, logits, Sampling(1, 1, 1e-9), [1.0]) == [vocabulary - 2]
    for flaw, sampling in (("nan", GREEDY), ("inf", SAMPLINGS[-1]), ("-inf", SAMPLINGS[0])):
        flawed = np.full((2, vocabulary), -np.inf, "float32")
        flawed[0, 0], flawed[1, -1] = 1, -np.nan if flaw == "nan" else float(flaw)
        with pytest.raises(EntryError, match=f"logits hold {flaw}") as caught:
            pick(model, flawed, sampling, [0.5, 0.5])
        assert caught.value.status == Status.BAD_LOGITS
