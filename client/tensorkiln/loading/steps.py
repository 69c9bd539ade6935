"""The inputs of one step of a language model, under the names that exporters give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tensorkiln.contract.report import Signature, TensorInfo

TOKENS, MASK, USES_CACHE = "input_ids", "attention_mask", "use_cache_branch"
# From each text's first position in a step, and the number of tokens that each has in it.
POSITIONAL: dict[str, Callable[[Sequence[int], int], Any]] = {
    "position": lambda starts, count: starts,
    "cache_position": lambda starts, count: range(starts[0], starts[0] + count),
    "position_ids": lambda starts, count: [range(start, start + count) for start in starts],
    MASK: lambda starts, count: np.greater.outer(starts, np.arange(-count, max(starts))),
    USES_CACHE: lambda starts, count: True,
    "write_indices": lambda starts, count: starts,
    "nonpad_kv_seqlen": lambda starts, count: [start + count for start in starts],
    "seqlens_k": lambda starts, count: [start + count - 1 for start in starts],
    "total_sequence_length": lambda starts, count: max(starts) + count,
}
# These have no entry for each text.
COMMON = ("cache_position", USES_CACHE, "total_sequence_length")
# A longer prompt goes in parts, which bounds the memory of a call.
_LONGEST_STEP, SHORTEST_PART = 256, 16


class StepInputs:
    """Makes all inputs but state, in order, from each text's tokens and its first position."""

    def __init__(self, signature: Signature) -> None:
        given = [each for each in signature.inputs if each.name not in signature.state]
        self.names = [each.name for each in given]
        self._makers = [_maker(each) for each in given]

    def __call__(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> list[np.ndarray]:
        return [make(tokens, starts) for make in self._makers]


def _maker(info: TensorInfo) -> Callable[[Sequence[Sequence[int]], Sequence[int]], np.ndarray]:
    positional, dtype, sizes = POSITIONAL.get(info.name), np.dtype(info.dtype), info.shape or []
    shape = [*(size if isinstance(size, int) else 1 for size in sizes[:-1]), -1] if sizes else []
    width = sizes[-1] if info.name == MASK and isinstance(sizes[-1], int) else 0

    def make(tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> np.ndarray:
        values = np.array(positional(starts, len(tokens[0])) if positional else tokens, dtype)
        if width:
            values = np.pad(values, [(0, 0), (0, width - values.shape[1])])
        return values.reshape(shape)

    return make


def step_inputs(signature: Signature, tokens: Any, start: Any) -> dict[str, np.ndarray]:
    """By name. One list of tokens, or one position, serves every text."""
    assert signature.kv_cache
    inputs, batch = StepInputs(signature), signature.kv_cache.batch
    rows = np.broadcast_to(tokens, (batch, np.shape(tokens)[-1])).tolist()
    return dict(
        zip(inputs.names, inputs(rows, np.broadcast_to(start, batch).tolist()), strict=True)
    )


def longest_step(signature: Signature) -> int:
    """The most tokens of each text to give one call."""
    batch, length = next(each.shape or [] for each in signature.inputs if each.name == TOKENS)
    most = length if isinstance(length, int) else signature.dims[length].max
    return min(most or _LONGEST_STEP, max(_LONGEST_STEP // int(batch), SHORTEST_PART))


def logits_of(signature: Signature) -> TensorInfo | None:
    """The output that scores each next token, along its last axis."""
    outputs = [each for each in signature.outputs if each.name not in signature.state.values()]
    named = [each for each in outputs if each.name == "logits"] or outputs
    return named[0] if len(named) == 1 else None
