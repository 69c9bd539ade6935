"""The inputs of one step of a language model, under the names that exporters give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tensorkiln.contract.report import Signature, TensorInfo

TOKENS, MASK, USES_CACHE = "input_ids", "attention_mask", "use_cache_branch"
# From the first position of a step's tokens, and the one after the last.
POSITIONAL: dict[str, Callable[[int, int], Any]] = {
    "position": lambda start, end: start,
    "cache_position": np.arange,
    "position_ids": np.arange,
    MASK: lambda start, end: np.ones(end),
    USES_CACHE: lambda start, end: True,
    "write_indices": lambda start, end: start,
    "nonpad_kv_seqlen": lambda start, end: end,
    "seqlens_k": lambda start, end: end - 1,
    "total_sequence_length": lambda start, end: end,
}
# A longer prompt goes in parts, which bounds the memory of a call.
_LONGEST_STEP = 256


def step_inputs(signature: Signature, tokens: Sequence[int], start: int) -> dict[str, np.ndarray]:
    """All inputs but state, for these tokens at the positions from `start` on."""
    inputs = {}
    for each in signature.inputs:
        if each.name not in signature.state:
            make = POSITIONAL.get(each.name)
            values = np.asarray(make(start, start + len(tokens)) if make else tokens, each.dtype)
            shape = each.shape or []
            if each.name == MASK and isinstance(shape[-1], int):
                values = np.pad(values, (0, shape[-1] - len(values)))
            inputs[each.name] = values.reshape([*[1] * (len(shape) - 1), -1] if shape else [])
    return inputs


def longest_step(signature: Signature) -> int:
    """The most tokens to give one call."""
    length = next(each.shape or [] for each in signature.inputs if each.name == TOKENS)[-1]
    most = length if isinstance(length, int) else signature.dims[length].max
    return min(most or _LONGEST_STEP, _LONGEST_STEP)


def logits_of(signature: Signature) -> TensorInfo | None:
    """The output that scores each next token, along its last axis."""
    outputs = [each for each in signature.outputs if each.name not in signature.state.values()]
    named = [each for each in outputs if each.name == "logits"] or outputs
    return named[0] if len(named) == 1 else None
