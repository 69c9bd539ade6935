"""Estimates from a build's kernels what a run at other sizes takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import tirx

from tensorkiln.contract.report import Signature
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel

# A step that is no part of a sum moves memory, which takes about as long as this much arithmetic.
_OPERATIONS_FOR_A_VALUE = 32


class Cost(NamedTuple):
    # In the largest tensor whose size can change, also one that a fused kernel never stores.
    values: float
    operations: float

    def fits(self, limit: Cost) -> bool:
        return self.values <= limit.values and self.operations <= limit.operations


# A product's constant factor, and the places of its other factors among the distinct extents.
_Product = tuple[int, tuple[int, ...]]


class Estimator:
    def __init__(self, signature: Signature, kernels: Sequence[FusedKernel]) -> None:
        self._inputs = [tensor.shape or [] for tensor in signature.inputs]
        self._extents: list[Extent] = []
        self._places: dict[tuple[int, tuple[str, ...]], int] = {}
        self._tensors: set[_Product] = set()
        self._work: list[_Product] = []
        for kernel in kernels:
            self._tensors.update(self._product(buffer.shape) for buffer in kernel.buffers)
            for block in kernel.blocks:
                axes = block.iter_vars
                kept = (a.dom.extent for a in axes if a.iter_type != tirx.IterVar.CommReduce)
                self._tensors.add(self._product(kept))
                steps, places = self._product(axis.dom.extent for axis in axes)
                weight = _OPERATIONS_FOR_A_VALUE if block.init is None else 2
                self._work.append((steps * weight * kernel.calls, places))

    def __call__(self, sizes: Mapping[str, int]) -> Cost:
        # A size that depends on the data counts as one.
        known = [extents.evaluate(extent, sizes) or 1 for extent in self._extents]

        def total(product: _Product) -> int:
            return product[0] * math.prod(known[place] for place in product[1])

        tensors = [total(product) for product in self._tensors if product[1]]
        tensors += [
            math.prod(sizes[size] if isinstance(size, str) else size for size in shape)
            for shape in self._inputs
            if any(isinstance(size, str) for size in shape)
        ]
        return Cost(max(tensors, default=0), sum(map(total, self._work)))

    def _product(self, factors: Iterable[Extent]) -> _Product:
        constant, places = 1, []
        for extent in map(extents.plain, factors):
            if isinstance(extent, int):
                constant *= extent
                continue
            names = tuple(var.name for var in extents.symbols(extent))
            key = (tvm_ffi.structural_hash(extent, True), names)
            if key not in self._places:
                self._places[key] = len(self._extents)
                self._extents.append(extent)
            places.append(self._places[key])
        return constant, tuple(places)
