"""A fused kernel: what is scheduled, tuned and timed as one."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.operator import ANCHOR, Operator
from tensorkiln_compiler.ir.relax_code import bindings, op_name
from tensorkiln_compiler.ir.tir_code import loads

# Stands in for a size that depends on the data, when a rule must pick a schedule.
_UNKNOWN_SIZE = 64


@dataclass(eq=False)
class FusedKernel:
    name: str
    func: tirx.PrimFunc
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The typical size of each of the model's symbols."""
    calls: int = 1
    nodes: Sequence[str] = ()
    libraries: bool = False
    """Vendor libraries are among its candidates."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached parts of the function would be unpickled as copies, with variables of their own.
        return FusedKernel, (self.name, self.func, dict(self.sizes), self.calls, (), self.libraries)

    def size(self, extent: Extent) -> int:
        """An extent at the typical sizes."""
        guesses = {var.name: _UNKNOWN_SIZE for var in extents.symbols(extents.plain(extent))}
        size = extents.evaluate(extent, guesses | dict(self.sizes))
        return _UNKNOWN_SIZE if size is None else size

    def is_guessed(self, extent: Extent) -> bool:
        """Whether it depends on the data, so that its typical size says nothing."""
        return any(var.name not in self.sizes for var in extents.symbols(extents.plain(extent)))

    def spell_shapes(self) -> str:
        """Its first buffers and its last, at the typical sizes: `float32[8, 64], float32[8]`."""
        spelled = [f"{b.dtype}{[self.size(size) for size in b.shape]}" for b in self.buffers]
        return ", ".join([*spelled[:5], "...", spelled[-1]] if len(spelled) > 7 else spelled)

    @cached_property
    def buffers(self) -> list[tirx.Var]:
        return [param for param in self.func.params if tirx.is_buffer_var(param)]

    @cached_property
    def symbols(self) -> list[tirx.Var]:
        sizes = (extents.plain(size) for buffer in self.buffers for size in buffer.shape)
        return list(dict.fromkeys(var for size in sizes for var in extents.symbols(size)))

    @cached_property
    def blocks(self) -> list[s_tir.SBlock]:
        """The innermost blocks, in program order."""
        found: list[s_tir.SBlock] = []
        tvm_ffi.structural_walk(self.func.body, (s_tir.SBlock, found.append))
        return [block for block in found if block.name_hint != "root"]

    @cached_property
    def written(self) -> set[tirx.Var]:
        """The buffers that it stores to, its own intermediate ones too."""
        stores: list[tirx.BufferStore] = []
        tvm_ffi.structural_walk(self.func.body, (tirx.BufferStore, stores.append))
        return {store.buffer for store in stores}

    @property
    def key(self) -> str:
        """Names its tuning records. A library's win must not reach a self-contained build."""
        return self.keys(self.libraries)[0]

    def keys(self, libraries: bool) -> list[str]:
        """Those whose records may choose for it, the preferred one first."""
        return [f"{self.digest}-libraries"] * libraries + [self.digest]

    @cached_property
    def digest(self) -> str:
        """Equal for kernels that compute the same thing, in whichever model."""
        structure = tvm_ffi.structural_hash(self.func.without_attr("global_symbol"), True)
        # A MetaSchedule trace finds blocks by name, which the structural hash ignores.
        names = [block.name_hint for block in self.blocks]
        sizes = [self.size(var) for var in self.symbols]
        return hashlib.sha256(repr((structure, names, sizes)).encode()).hexdigest()[:32]

    @cached_property
    def flops(self) -> float:
        total = 0.0
        for block in self.blocks:
            steps = math.prod(self.size(axis.dom.extent) for axis in block.iter_vars)
            total += steps * (1 if block.init is None else 2)
        return total

    @cached_property
    def bytes(self) -> int:
        """The least memory traffic: each output once, and no more of an input than steps taken."""
        # A cache, of which plain loops write a few rows, does not count.
        used = {load.source for block in self.blocks for load in loads(block.body)}
        used |= {region.source for block in self.blocks for region in block.writes}
        return sum(
            int(min(math.prod(map(self.size, buffer.shape)), self.flops))
            * np.dtype(str(buffer.dtype)).itemsize
            for buffer in self.buffers
            if buffer in used
        )

    @property
    def is_scheduled(self) -> bool:
        """A front end wrote it by hand for this target."""
        return bool(self.func.attrs.get("tirx.is_scheduled", False))

    @cached_property
    def written_operator(self) -> Operator | None:
        """What such a kernel computes, if it is one of our operators."""
        text = self.func.attrs.get(ANCHOR)
        return None if text is None else Operator.from_annotation(str(text))


def find_kernels(
    module: tvm.IRModule, sizes: Mapping[str, int], nodes: Mapping[str, Sequence[str]]
) -> list[FusedKernel]:
    """Every TIR function of a fused module, in order of first call."""
    calls: Counter[str] = Counter()
    functions = {name.name_hint: function for name, function in module.functions_items()}
    for function in functions.values():
        if isinstance(function, relax.Function):
            values = (binding.value for binding in bindings(function.body))
            calls.update(v.args[0].name_hint for v in values if op_name(v).startswith("call_tir"))
    return [
        FusedKernel(name, functions[name], sizes, calls[name] or 1, nodes.get(name, ()))
        for name in dict.fromkeys([*calls, *functions])
        if isinstance(functions[name], tirx.PrimFunc)
    ]
