"""Inputs to verify and time a model with: the user's, or seeded ones that suit the model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.loading.steps import TOKENS, longest_step, step_inputs
from tensorkiln_compiler.frontends.model import ImportedModel, Traits
from tensorkiln_compiler.frontends.samples import Sample, given_samples
from tensorkiln_compiler.ir.dtypes import FLOATS
from tensorkiln_compiler.request import Request

_LENGTHS = re.compile(r"(^|[_.])(seq)?len(s|gths?)?($|[_.])")


def typical_inputs(
    model: ImportedModel, request: Request
) -> tuple[list[np.ndarray], dict[str, int]]:
    """The first given inputs, or seeded ones at the typical sizes; and the sizes of the symbols."""
    if cache := model.signature.kv_cache:
        tokens = next(each for each in model.signature.inputs if each.name == TOKENS)
        count = min(model.signature.typical_shape(tokens)[1], longest_step(model.signature))
        start = (cache.max_length - count) // 2
        sample = step_sample(model, seeded_tokens(model, count, 0), start, model.traits.examples)
        return sample.arrays, sample.dims | {"position": start}
    sample = next(given_samples(model.signature, request), None) or seeded_sample(
        model, typical_sizes(model.signature)
    )
    return sample.arrays, sample.dims


def seeded_tokens(model: ImportedModel, count: int, seed: int) -> np.ndarray:
    """Others for each text."""
    assert model.signature.kv_cache
    vocabulary = model.traits.index_limits.get(TOKENS, 8)
    return np.random.default_rng(seed).integers(
        vocabulary, size=(model.signature.kv_cache.batch, count)
    )


def step_sample(
    model: ImportedModel,
    tokens: np.ndarray,
    start: int | Sequence[int],
    state: Mapping[str, np.ndarray],
) -> Sample:
    """The inputs of a language model, for tokens at the positions from `start` on."""
    tensors, arrays = (
        model.signature.inputs,
        {**state, **step_inputs(model.signature, tokens, start)},
    )
    sizes = {
        symbol: size
        for each in tensors
        for symbol, size in zip(each.shape or [], arrays[each.name].shape, strict=True)
        if isinstance(symbol, str)
    }
    return Sample([arrays[each.name] for each in tensors], sizes, "seeded")


def typical_sizes(signature: Signature) -> dict[str, int]:
    return {name: sizes.typical or 1 for name, sizes in signature.dims.items()}


def example_sample(model: ImportedModel, dims: Mapping[str, int] | None = None) -> Sample | None:
    """The example in the model's file. It is cut or repeated to the sizes, if any are given."""
    tensors, examples = model.signature.inputs, model.traits.examples
    if not tensors or any(tensor.name not in examples for tensor in tensors):
        return None
    sizes, arrays = dict(dims or {}), []
    for tensor in tensors:
        array, shape = examples[tensor.name], tensor.shape or []
        if array.ndim != len(shape):
            return None
        for axis, size in enumerate(shape):
            own = array.shape[axis]
            wanted = sizes.setdefault(size, own) if isinstance(size, str) else size
            if wanted != own:
                if not own:
                    return None
                array = array.take(np.arange(wanted) % own, axis)
        arrays.append(np.asarray(array, tensor.dtype, order="C"))
    return Sample(arrays, sizes, "example")


def seeded_sample(
    model: ImportedModel, dims: Mapping[str, int], *, gentle: bool = False, seed: int = 0
) -> Sample:
    """`gentle` keeps numbers small and positive, for a model that rejects the usual ones."""
    rng = np.random.default_rng([2 * seed + gentle, *dims.values()])
    shapes = [
        tuple(dims[size] if isinstance(size, str) else size for size in tensor.shape or [])
        for tensor in model.signature.inputs
    ]
    length = next((shape[-1] if len(shape) == 2 else min(shape[:2]) for shape in shapes
                   if len(shape) > 1), 1)  # fmt: skip
    arrays = []
    for tensor, shape in zip(model.signature.inputs, shapes, strict=True):
        values = _seeded(tensor, shape, length, model.traits, rng, gentle)
        arrays.append(np.asarray(values).astype(tensor.dtype, order="C"))
    return Sample(arrays, dict(dims), "seeded")


def _seeded(
    tensor: TensorInfo,
    shape: tuple[int, ...],
    length: int,
    traits: Traits,
    rng: np.random.Generator,
    gentle: bool,
) -> np.ndarray:
    name, is_float = tensor.name.lower(), tensor.dtype in FLOATS
    limit, example = traits.index_limits.get(tensor.name), traits.examples.get(tensor.name)
    if example is not None and example.shape == shape and not is_float and limit is None:
        return example
    if "mask" in name and shape and not (is_float and len(shape) > 2):
        padding = _padding(shape)
        return padding if "padding" in name and tensor.dtype == "bool" else ~padding
    if is_float:
        return rng.uniform(0.1, 1, shape) if gentle else rng.standard_normal(shape, np.float32)
    if tensor.dtype == "bool":
        return rng.random(shape) < 0.5
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or 2**62), shape)
    if _LENGTHS.search(name) and len(shape) <= 1:
        fewer = np.arange(int(np.prod(shape))).reshape(shape)
        return np.maximum(length - fewer, 1)
    if numbers := sorted(traits.compared.get(tensor.name, ())):
        return np.full(shape, numbers[0] if gentle else rng.choice([*numbers, 1]))
    if gentle:
        return np.full(shape, 0 if limit == 1 else 1)
    bounds = np.iinfo(tensor.dtype)
    if limit is not None:
        return rng.integers(0, max(min(limit, bounds.max + 1), 1), shape)
    if bounds.bits == 8:
        # Without zero, which as a divisor would kill the process.
        return rng.integers(1, bounds.max + 1, shape)
    return rng.integers(1, 8, shape)


def _padding(shape: tuple[int, ...]) -> np.ndarray:
    """True at the end of each row, for a stretch that differs by row and spares the first half."""
    rows = np.arange(int(np.prod(shape[:-1]))).reshape(*shape[:-1], 1)
    padded = (rows % 3 + 1) * shape[-1] // 8
    return np.arange(shape[-1]) >= shape[-1] - padded
