"""Questions about a model's outline, and its values as the original's runtime computes them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.backends.eight_bits import LayerSize
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.model import ImportedModel, Runner
from tensorkiln_compiler.frontends.outline import OutlineNode
from tensorkiln_compiler.frontends.plan import Plan
from tensorkiln_compiler.quantization.samples import Call, refusal

# Of the values that one run returns. A larger model is run several times, for some of them each.
_WATCHED_BYTES = 2 << 30
_USUAL_SIZE = 64
_EPILOGUE = ("elementwise", "sum", "join", "view")
_LONGEST_EPILOGUE = 8
Calls = Callable[[], Iterable[Call]]


class Network:
    def __init__(self, model: ImportedModel) -> None:
        assert model.outline is not None
        self.model, self.nodes = model, model.outline
        self.users: dict[str, list[OutlineNode]] = defaultdict(list)
        self.depths: dict[str, int] = defaultdict(int)
        self._shapes = {result: node.shape for result, node in self.nodes.items()}
        for node in self.nodes.values():
            for place, value in node.operands.items():
                self.users[value].append(node)
                self._shapes[value] = node.shapes[place]
                self.depths[node.result] = max(self.depths[node.result], self.depths[value] + 1)

    def matching(self, patterns: Sequence[str]) -> set[str]:
        """The names of the nodes that `keep_precision` means."""
        matches = self.model.traits.kept
        for pattern in (each for each in patterns if each not in matches):
            nodes = self.of_kind("conv", "dense", "product") or list(self.nodes.values())
            some = ", ".join(repr(node.name) for node in nodes[:5]) or "those in a report"
            detail = f"In `keep_precision`, {pattern!r} matches no node."
            raise KilnError("invalid_spec", detail, f"Use names such as {some}. * is any text.")
        return set().union(*matches.values())

    def of_kind(self, *kinds: str) -> list[OutlineNode]:
        return [node for node in self.nodes.values() if node.kind in kinds]

    def makers(self, value: str) -> list[OutlineNode]:
        """The nodes that would be one kernel with its maker, back to the one that starts it."""
        chain: list[OutlineNode] = []
        while value in self.nodes and len(chain) < _LONGEST_EPILOGUE:
            chain.append(node := self.nodes[value])
            if node.kind not in _EPILOGUE or not node.operands:
                break
            value = max(node.operands.values(), key=self.depths.__getitem__)
        return chain

    def with_makers(self, layers: Iterable[OutlineNode]) -> set[str]:
        """Their names, and those of the nodes that could round their operands on the way."""
        names = set()
        for layer in layers:
            before = (node for value in layer.operands.values() for node in self.makers(value))
            names |= {layer.name, *(n.name for n in before if n.kind in (*_EPILOGUE, "other"))}
        return names

    def size_of(self, layer: OutlineNode) -> LayerSize:
        assert layer.weights is not None
        columns, source = layer.weights.shape[layer.role.axis], layer.shapes[layer.role.source]
        starts = [node.kind for node in self.makers(layer.source)[-1:]]
        readers = {node.kind for node in self.users[layer.source]}
        return LayerSize(
            rows=self._count(layer.shape) // columns,
            depth=layer.weights.size // columns,
            columns=columns // layer.groups,
            groups=layer.groups,
            window=layer.weights.shape[2:],
            keeps_size=layer.shape[2:] == source[2:],
            is_epilogue=layer.kind == "conv" or (starts == ["dense"] and readers == {"dense"}),
            sharers=sum(node.kind == layer.kind for node in self.users[layer.source]),
        )

    def _count(self, shape: Sequence[Any]) -> int:
        """At the typical sizes."""
        typical = {name: each.typical or 1 for name, each in self.model.signature.dims.items()}
        sizes: dict[str, Any] = {x.name: _USUAL_SIZE for n in shape for x in dims.symbols_in(n)}
        known: list[Any] = [dims.substitute(size, sizes | typical) for size in shape]
        return int(math.prod(known))

    def watch(self, values: Collection[str], calls: Calls) -> Iterator[tuple[str, np.ndarray]]:
        """Each value with its name, for each call."""
        for part in self._parts(values):
            run = self.model.watching(part, {}, "whole")
            for call in calls():
                yield from zip(part, run_original(run, call), strict=True)

    def errors(self, values: Sequence[str], calls: Iterable[Call], plan: Plan) -> dict[str, float]:
        """The relative L2 error that a plan leaves in each value, where that is a number."""
        runners = [self.model.watching(values, each, "start") for each in ({}, plan)]
        sums = np.zeros((len(values), 2))
        with np.errstate(all="ignore"):
            for call in calls if values else ():
                results = (run_original(run, call) for run in runners)
                for own, exact, rounded in zip(sums, *results, strict=True):
                    if exact.shape == rounded.shape:
                        own += [np.square(x).sum(dtype=float) for x in (rounded - exact, exact)]
            errors = np.sqrt(sums[:, 0] / sums[:, 1]).tolist()
        return {name: x for name, x in zip(values, errors, strict=True) if math.isfinite(x)}

    def peaks(self, calls: Calls) -> dict[str, float]:
        """The largest magnitude of each value."""
        values = list(self._shapes)
        run, peaks = self.model.watching(values, {}, "peak"), np.zeros(len(values))
        for call in calls() if values else ():
            peaks = np.fmax(peaks, run_original(run, call))
        return dict(zip(values, peaks.tolist(), strict=True))

    def _parts(self, values: Collection[str]) -> list[list[str]]:
        parts: list[list[str]] = []
        held = math.inf
        for value in values:
            size = 4 * self._count(self._shapes[value])
            if held + size > _WATCHED_BYTES:
                parts.append([])
                held = 0
            parts[-1].append(value)
            held += size
        return parts


def run_original(run: Runner, call: Call) -> list[np.ndarray]:
    try:
        return run(call.arrays)
    except MemoryError:
        raise
    except Exception as error:  # Each runtime has error classes of its own.
        cause = " ".join(str(error).strip().splitlines()[-3:])[-400:].rstrip(".")
        detail = f"The original model does not run on the samples: {cause}."
        raise refusal(detail, "Give samples that it accepts in its own runtime.") from error
