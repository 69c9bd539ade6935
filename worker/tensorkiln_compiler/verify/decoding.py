"""Verifies a language model over several steps: a prompt, single tokens, and a cache that is full.

The library keeps its own cache from step to step. Before each, the original is given a copy of it.
So rounding does not add up, and each step must give the original's logits, write the original's
rows, and leave all other rows as they were. After the prompt, a batch's texts are at different
positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.contract.report import Signature, Verification
from tensorkiln.loading.steps import longest_step
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.frontends.model import ImportedModel, Reference, Traits
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.frontends.samples import Origin, given_samples
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.comparison import Comparison, Mismatch
from tensorkiln_compiler.verify.inputs import seeded_tokens, step_sample
from tensorkiln_compiler.verify.remarks import remarks

# Odd lengths, which fill no tile. After a prompt come tokens, and a further part of a prompt.
_PROMPT, _LATER = 19, (1, 1, 1, 5)
# Each text of a batch goes back this much further into its prompt than the one before it.
_LAG = 7
_Arrays = Sequence[np.ndarray]


@dataclass
class _Step:
    """The positions of the step that is being compared."""

    signature: Signature
    starts: Sequence[int] = (0,)
    count: int = 0

    @property
    def rows(self) -> tuple[np.ndarray, slice, np.ndarray]:
        """An index of them in a cache."""
        texts = np.arange(len(self.starts))[:, None]
        return texts, slice(None), np.add.outer(self.starts, np.arange(self.count))

    @property
    def cached(self) -> list[str]:
        assert self.signature.kv_cache
        return self.signature.kv_cache.tensors

    def new_rows(self, outputs: _Arrays) -> list[np.ndarray]:
        """The outputs, with only this step's rows of the cache."""
        cached = {self.signature.state[name] for name in self.cached}
        return [
            array[self.rows].swapaxes(1, 2) if tensor.name in cached else array
            for tensor, array in zip(self.signature.outputs, outputs, strict=True)
        ]

    def check_other_rows(self, inputs: _Arrays, outputs: _Arrays) -> None:
        before = dict(zip((x.name for x in self.signature.inputs), inputs, strict=True))
        after = dict(zip((x.name for x in self.signature.outputs), outputs, strict=True))
        for name in self.cached:
            changed = before[name].view("uint8") != after[self.signature.state[name]].view("uint8")
            changed[self.rows] = False
            if changed.any():
                raise RuntimeError(f"it changed row {changed.nonzero()[2][0]} of {name!r}")


@dataclass
class _Original:
    reference: Reference
    step: _Step
    traits: Traits

    def __post_init__(self) -> None:
        self.name = self.reference.name

    def run(self, inputs: _Arrays) -> list[np.ndarray]:
        return self._taken(self.reference.run(self._given(inputs)))

    def run_rounded(self, inputs: _Arrays, rounding: Rounding) -> list[np.ndarray]:
        return self._taken(self.reference.run_rounded(self._given(inputs), rounding))

    def for_timing(self) -> Reference:
        return self.reference.for_timing()

    def _given(self, inputs: _Arrays) -> list[np.ndarray]:
        arrays = dict(zip((x.name for x in self.step.signature.inputs), inputs, strict=True))
        for name in self.step.cached if self.traits.cache_grows else ():
            arrays[name] = np.ascontiguousarray(arrays[name][:, :, : max(self.step.starts)])
        for name in self.traits.cache_rounded:
            arrays[name] = arrays[name].astype("float32")
        return list(arrays.values())

    def _taken(self, outputs: _Arrays) -> list[np.ndarray]:
        signature = self.step.signature
        rounded = {signature.state[name] for name in self.traits.cache_rounded}
        return [
            array.astype(tensor.dtype) if tensor.name in rounded else array
            for tensor, array in zip(signature.outputs, self.step.new_rows(outputs), strict=True)
        ]


def verify_steps(
    library: Executor,
    model: ImportedModel,
    request: Request,
    on_success: Callable[[Comparison], None],
) -> Verification:
    step, state = _Step(model.signature), library.state()

    def run(inputs: _Arrays) -> list[np.ndarray]:
        # What would take thousands of steps to fill is set instead.
        outputs = library.run(inputs) if is_made_up else library.run_on(inputs)
        step.check_other_rows(inputs, outputs)
        return step.new_rows(outputs)

    def original(reference: Reference) -> Reference:
        return _Original(reference, step, model.traits)

    stepped = replace(
        model,
        reference=original(model.reference),
        second_opinions=list(map(original, model.second_opinions)),
        unrounded=model.unrounded and original(model.unrounded),
    )
    precision = request.spec.precision
    if model.traits.cache_rounded and precision == "model":
        precision = "fp16"
    comparison = Comparison(stepped, run, tolerance_for(model.traits, precision))
    result, notes = Verification(status="passed"), []
    held = 0
    for step.starts, tokens, origin in _steps(model, request):
        step.count, start = tokens.shape[1], step.starts[0]
        if is_made_up := start > held:
            state |= {name: _filled(state[name], held) for name in step.cached}
        sample = replace(step_sample(model, tokens, step.starts, state), origin=origin)
        sample.dims["position"], where = start, f"positions {start} to {start + step.count - 1}"
        try:
            is_compared = comparison.on(sample)
            comparison.settle()
        except Mismatch as mismatch:
            result.status, result.runs = "failed", [mismatch.record]
            result.reason = f"On the tokens at {where}, {mismatch.finding}."
            break
        if not is_compared:
            notes.append(f"The original does not run at {where}: {comparison.rejections[-1]}")
            if not held:
                break
            continue
        held = start + step.count
        sample.arrays, state = [], library.state()  # A cache is too large to keep each copy.
    if result.status == "passed" and len(comparison.matched) < 2:
        return Verification(status="not_run", reason=" ".join(notes))
    if result.status == "passed":
        result.reason = " ".join([*remarks(comparison, precision), *notes]) or None
        on_success(comparison)
    result.runs[:0] = [record for _, record in comparison.matched]
    result.reference = " and ".join(reference.name for reference in comparison.references)
    return result


def _steps(
    model: ImportedModel, request: Request
) -> Iterator[tuple[list[int], np.ndarray, Origin]]:
    """Each one's first positions and its tokens. No text is ahead of the first."""
    cache = model.signature.kv_cache
    assert cache
    room, longest, start = cache.max_length, longest_step(model.signature), 0
    behind = np.zeros(cache.batch, int)
    for wanted in (min(_PROMPT, room // 2), *_LATER):
        if count := min(wanted, longest, room - start):
            yield (start - behind).tolist(), seeded_tokens(model, count, start), "seeded"
            behind = behind if start else np.arange(cache.batch) * _LAG % (count + 1)
            start += count
    if start < room:
        yield (room - 1 - behind).tolist(), seeded_tokens(model, 1, room), "seeded"
    for sample in given_samples(model.signature, request):
        prompts = np.repeat(sample.arrays[0], cache.batch, 0)
        for start in range(0, prompts.shape[1], longest):
            yield [start] * cache.batch, prompts[:, start : start + longest], "given"


def _filled(cache: np.ndarray, held: int) -> np.ndarray:
    """Each row is one of the first, which the model has written."""
    return cache.take(np.random.default_rng(0).integers(held, size=cache.shape[2]), 2)
