"""Imports a language model with `kv_cache`: its keys and values become state of a fixed length.

Every input of real numbers and rank 4 is taken for a part of the cache. The model must write each
with an operator that `graph/cache.py` serves, and return the result. The exceptions are the inputs
`memory_*` of recurrent layers, which the outputs `next_memory_*` replace whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tvm

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import CacheInfo, Signature
from tensorkiln.contract.spec import KvCache
from tensorkiln.loading.steps import COMMON, MASK, POSITIONAL, TOKENS, USES_CACHE, logits_of
from tensorkiln_compiler.frontends.conversion import Body
from tensorkiln_compiler.frontends.graph.builder import CacheSlot, current
from tensorkiln_compiler.frontends.graph.cache import LENGTH_AXIS, first_rows
from tensorkiln_compiler.frontends.graph.movement import full
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.inputs import Inputs, bad_shape
from tensorkiln_compiler.frontends.model import Traits
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.relax_code import bindings, operands


def _unfit(detail: str) -> KilnError:
    fix = (
        "Give `compile` the transformers model itself, export it in a form that "
        "docs/generation.md lists, or leave out `kv_cache`."
    )
    return KilnError("unsupported_cache", detail, fix)


class Decoder:
    def __init__(self, inputs: Inputs, state: Mapping[str, str], wanted: KvCache) -> None:
        """Fixes the sizes of `inputs`. `state` is what the model itself changes in place."""
        self._inputs, self._length, self._batch = inputs, wanted.max_length, wanted.batch
        self._shapes = shapes = {each.name: each.shape or [] for each in inputs.tensors}
        self._memory = memory = [name for name in shapes if name.startswith("memory_")]
        cached = [
            each.name
            for each in inputs.tensors
            if len(shapes[each.name]) == 4
            and each.dtype in SINGLE_AND_HALVES
            and each.name not in memory
        ]
        if not (cached or memory):
            raise _unfit("The spec has `kv_cache`, but the model takes no keys and values.")
        if len(shapes.get(TOKENS, ())) != 2:
            raise _unfit(f"The model has no input {TOKENS!r} of the shape [batch, tokens].")
        for name in shapes.keys() - {TOKENS, *POSITIONAL, *cached, *memory, *state}:
            known = ", ".join([TOKENS, *POSITIONAL])
            raise _unfit(f"No step could give the input {name!r}. Those that it can are {known}.")
        stops = wanted.stop_tokens or []
        self._info = CacheInfo(
            max_length=self._length, batch=self._batch, tensors=cached, stop_tokens=stops
        )
        if memory and self._batch > 1:
            detail = f"{memory[0]!r} cannot go back to an earlier position, as a batch must."
            raise KilnError("unsupported_cache", detail, "Leave out `kv_cache.batch`.")
        is_open = any(isinstance(shapes[name][LENGTH_AXIS], str) for name in cached[:1])
        self._grows = is_open and isinstance(shapes.get(MASK, [0])[-1], str)
        self._outputs: dict[str, str] = {}
        self._fix_sizes(cached, state)
        self._rounded = []
        for each in inputs.tensors if wanted.precision == "fp16" else ():
            if each.name in cached and each.dtype == "float32":
                each.dtype = "float16"
                self._rounded.append(each.name)

    def _fix_sizes(self, cached: Sequence[str], state: Mapping[str, str]) -> None:
        shapes, fixed = self._shapes, dict[str, int]()
        for name, shape in shapes.items():
            if not shape or name == "cache_position" or (name in state and name not in cached):
                continue
            texts = 1 if name in COMMON else self._batch
            if isinstance(shape[0], str):
                fixed[shape[0]] = texts
            elif shape[0] != texts and (len(shape) > 1 or name != "position_ids"):
                raise bad_shape(
                    f"{name!r} has a batch of {shape[0]}, but `kv_cache.batch` is {self._batch}.",
                    "Make the two equal, or export the model with a symbolic batch.",
                )
        self._check_each_text_has_its_position()
        for name in cached:
            _, heads, length, depth = shapes[name]
            if isinstance(heads, str) or isinstance(depth, str):
                raise bad_shape(
                    f"The cache {name!r} is {shapes[name]}, with open heads or depth.",
                    "Give those sizes in the spec's `shapes`.",
                )
            if isinstance(length, str):
                fixed[length] = self._length
            elif length != self._length:
                raise bad_shape(
                    f"The cache {name!r} has room for {length} tokens, not {self._length}.",
                    f"Set `kv_cache.max_length` to {length}, or export the model again.",
                )
        tokens = shapes[TOKENS][1]
        if isinstance(tokens, int) and tokens != 1:
            raise _unfit(f"{TOKENS!r} always has {tokens} tokens, but a step may have one.")
        mask = shapes.get(MASK, [self._length])[-1]
        if mask == tokens or (isinstance(mask, int) and mask != self._length) or mask in fixed:
            raise bad_shape(
                f"The last size of {MASK!r} is {mask}, but it must count all tokens so far.",
                f'Give it a symbol of its own in `shapes`: "{MASK}": [1, "total"].',
            )
        self._inputs.fix(fixed)
        for symbol, typical in ((tokens, 1), (mask, self._length // 2)):
            if isinstance(symbol, str):
                self._inputs.bound(symbol, typical, self._length)

    def _check_each_text_has_its_position(self) -> None:
        for name, shape in self._shapes.items() if self._batch > 1 else ():
            least_rank = 2 if name in ("position_ids", MASK) else 1
            is_short = name in POSITIONAL and name not in COMMON and len(shape) < least_rank
            if is_short or name == "cache_position":
                detail = f"{name!r} is the same for all texts, so they cannot differ in length."
                raise KilnError("unsupported_cache", detail, "Leave out `kv_cache.batch`.")

    def converting(self, body: Body) -> Body:
        def convert(values: list[Value]) -> list[tuple[str, Value]]:
            given = dict(zip(self._shapes, values, strict=True))
            caches, slots = current().caches, {}
            for name in self._info.tensors:
                slots[name] = CacheSlot(given[name], self._grows)
                if self._grows:
                    held = given[MASK].shape[-1] - given[TOKENS].shape[-1]
                    given[name] = first_rows(given[name], held)
                if name in self._rounded:
                    given[name] = given[name].to("float32")
                caches[given[name]] = slots[name]
            if USES_CACHE in given:
                given[USES_CACHE] = full(given[USES_CACHE].shape, True, "bool")
            results = dict(body(list(given.values())))
            returned = {value.expr: name for name, value in results.items()}
            for name, slot in slots.items():
                if slot.written is None or slot.present is None:
                    raise _unfit(f"No operator that can work in place writes the cache {name!r}.")
                if slot.present.expr not in returned:
                    raise _unfit(f"The model does not return the cache {name!r} as it wrote it.")
                self._outputs[name] = returned[slot.present.expr]
                results[self._outputs[name]] = slot.written
            # A nested input's name has underscores, where an output's has dots.
            outputs = {name.replace(".", "_"): name for name in results}
            for name in self._memory:
                output = outputs.get(f"next_{name}")
                if output is None or results[output].shape != given[name].shape:
                    raise _unfit(f"The model has no output 'next_{name}' of the shape of {name!r}.")
                self._outputs[name] = output
            return list(results.items())

        return convert

    def describe(self, module: tvm.IRModule, signature: Signature, traits: Traits) -> None:
        """Completes the last two, once the model has been converted."""
        signature.kv_cache, traits.cache_grows = self._info, self._grows
        signature.state |= self._outputs
        traits.cache_rounded = self._rounded
        if logits_of(signature) is None:
            raise _unfit("The model has no output called 'logits'.")
        read = [
            each for binding in bindings(module["main"].body) for each in operands(binding.value)
        ]
        for tensor, param in zip(signature.inputs, module["main"].params, strict=False):
            if tensor.name in self._outputs:
                if tensor.name not in self._memory and sum(map(param.same_as, read)) > 1:
                    raise _unfit(f"The model reads {tensor.name!r} as it was before its new rows.")
                shape = signature.typical_shape(tensor)
                traits.examples[tensor.name] = np.zeros(shape, tensor.dtype)
