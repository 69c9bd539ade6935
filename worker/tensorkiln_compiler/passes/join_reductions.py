"""Has FuseOps make one kernel of the reductions over the same axes, and the work between them.

By itself it ends a kernel at each reduction. A variance would be three kernels, and a norm that
is written out by hand five or more.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import BROADCAST, ELEMENTWISE, OPAQUE, TAKES_EPILOGUE
from tensorkiln_compiler.ir.reductions import reduction_of
from tensorkiln_compiler.ir.relax_code import bindings, op_name, operands
from tensorkiln_compiler.ir.tir_code import is_spatial, loads
from tensorkiln_compiler.passes.barriers import with_barriers

Suits = Callable[[int, int, int], bool]
"""From the least number of results, the terms of each, and the elements between two terms."""

_MOST_MEMBERS = 40
_TYPES = ("bool", "float16", "bfloat16", "float32", "int32", "int64", "uint32", "uint64")


class _Kind(NamedTuple):
    pattern: int = OPAQUE
    axes: tuple[int, ...] = ()
    """Those that it reduces."""
    is_pointwise: bool = False
    is_reshape: bool = False


def join_reductions(module: tvm.IRModule, suits: Suits) -> tvm.IRModule | None:
    """The module with barriers around each such group, or None if it has none."""
    cuts: set[relax.Var] = set()
    patterns: dict[relax.Call, int] = {}
    kind_of = cache(lambda name: _kind(FusedKernel(name, module[name])))
    for function in (f for f in module.functions.values() if isinstance(f, relax.Function)):
        code = _Code(list(bindings(function.body)), kind_of)
        for value in code.calls:
            if code.calls[value] in patterns or not (members := code.group_from(value, suits)):
                continue
            if patterns.keys().isdisjoint(code.calls[each] for each in members):
                patterns |= {code.calls[each]: ELEMENTWISE for each in members}
                given = {x for each in members for x in operands(code.calls[each])} - {*members}
                cuts |= {members[-1], *(given & code.calls.keys())}
    return with_barriers(module, cuts, patterns) if patterns else None


class _Code:
    def __init__(self, code: Sequence[relax.Binding], kind_of: Callable[[str], _Kind]) -> None:
        self.users: dict[Any, list[relax.Var]] = defaultdict(list)
        self.calls: dict[relax.Var, relax.Call] = {}
        self.kinds: dict[Any, _Kind] = defaultdict(_Kind)
        self.order = {binding.var: place for place, binding in enumerate(code)}
        self.epilogues: set[relax.Var] = set()
        for binding in code:
            value, call, given = binding.var, binding.value, operands(binding.value)
            for operand in given:
                self.users[operand].append(value)
            if op_name(call) != "call_tir" or not isinstance(call.ty, relax.TensorType):
                continue
            self.calls[value] = call
            kind = self.kinds[value] = kind_of(call.args[0].name_hint)
            follows = kind.pattern <= BROADCAST and any(
                each in self.epilogues and len(self.users[each]) < 2 for each in given
            )
            if follows or (kind.pattern == TAKES_EPILOGUE and not kind.axes):
                self.epilogues.add(value)

    def group_from(self, first: relax.Var, suits: Suits) -> list[relax.Var]:
        """The members in order, if this is a reduction that others can join."""
        if not (axes := self.kinds[first].axes):
            return []
        whole = _shape(operands(self.calls[first])[0])
        length = extents.product(whole[axis] for axis in axes)
        known = [size if extents.is_static(size) else 1 for size in whole]
        if not extents.is_static(length) or length < 2 or 0 in known:
            return []
        if not suits(math.prod(known) // length, length, math.prod(known[axes[-1] + 1 :])):
            return []
        reached = self._followers(first, whole, axes)
        for end in range(len(reached), 1, -1):
            members = self._feeding(reached[end - 1], {*reached[:end]})
            if first in members and all(map(members.__contains__, self._users_of(members))):
                return sorted(members, key=self.order.__getitem__)
        return []

    def _followers(self, first: relax.Var, whole: list[Extent], axes: Sequence[int]) -> list[Any]:
        kept = [1 if axis in axes else size for axis, size in enumerate(whole)]
        found, pending = [first], set(self.users[first])
        while pending and len(found) < _MOST_MEMBERS // 2:
            pending.remove(value := min(pending, key=self.order.__getitem__))
            if (kind := self.kinds[value]).pattern == OPAQUE:
                continue
            shape = _shape(value)
            given = [_shape(each) for each in operands(self.calls[value]) if each in found]
            if kind.axes:
                joins = kind.axes == axes and extents.same_shape(given[0], whole)
            elif kind.is_pointwise and extents.same_shape(shape, whole):
                joins = all(any(extents.same_shape(a, b) for b in (whole, kept)) for a in given)
            else:
                is_aligned = kind.is_pointwise and all(extents.same_shape(a, shape) for a in given)
                is_view = kind.is_reshape and extents.is_static(*shape)
                joins = (is_aligned or is_view) and all(
                    extents.same_shape(_long(each), _long(kept)) for each in (shape, *given)
                )
            if joins:
                found.append(value)
                pending.update(self.users[value])
        return found

    def _feeding(self, last: relax.Var, allowed: set[relax.Var]) -> dict[relax.Var, None]:
        """`last`, and then what it needs of `allowed` and of formulas that nothing else uses."""
        members, pending = {last: None}, set(operands(self.calls[last])) & self.calls.keys()
        while pending:
            pending.remove(value := max(pending, key=self.order.__getitem__))
            is_formula = self.kinds[value].pattern <= BROADCAST and value not in self.epilogues
            is_own = is_formula and all(user in members for user in self.users[value])
            is_own &= allowed.isdisjoint(operands(self.calls[value]))
            fits = is_own and len(members) < _MOST_MEMBERS
            if isinstance(value, relax.DataflowVar) and (value in allowed or fits):
                members[value] = None
                pending.update(set(operands(self.calls[value])) & self.calls.keys())
        return members

    def _users_of(self, members: dict[relax.Var, None]) -> list[relax.Var]:
        return [user for value in list(members)[1:] for user in self.users[value]]


def _kind(kernel: FusedKernel) -> _Kind:
    pattern = int(kernel.func.attrs.get("op_pattern", OPAQUE))
    if pattern == OPAQUE or not kernel.blocks:
        return _Kind()
    is_known = all(str(buffer.dtype) in _TYPES for buffer in kernel.buffers)
    if not is_known or find_anchor(kernel):
        return _Kind(max(pattern, BROADCAST + 1))
    first, *rest = kernel.blocks
    if is_spatial(first):
        axes = [axis.var for axis in first.iter_vars]
        is_pointwise = not rest and all(
            extents.equal(index, 0) or index.same_as(axis)
            for load in loads(first.body.value)
            for index, axis in zip(load.indices[::-1], axes[::-1], strict=False)
        )
        return _Kind(pattern, (), is_pointwise, relax.analysis.has_reshape_pattern(kernel.func))
    each = reduction_of(first)
    if each is None or not all(map(is_spatial, rest)) or len(kernel.buffers) != 2:
        return _Kind(pattern)
    places = {axis.var: axis for axis in [*each.kept, *each.reduced]}
    indices = each.term.indices if isinstance(each.term, tvm.ir.TensorLoad) else [None]
    if not all(index in places for index in indices) or len(rest) > 1:
        return _Kind(pattern)
    reduced = {axis.var for axis in each.reduced}
    return _Kind(pattern, tuple(axis for axis, index in enumerate(indices) if index in reduced))


def _shape(value: Any) -> list[Extent]:
    return [extents.plain(size) for size in value.ty.shape.values]


def _long(shape: Sequence[Extent]) -> list[Extent]:
    return [size for size in shape if not extents.is_one(size)]
