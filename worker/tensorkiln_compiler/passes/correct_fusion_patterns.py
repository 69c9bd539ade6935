"""Corrects TVM's guess at what may fuse, where that makes slow kernels or none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import (
    BROADCAST,
    ELEMENTWISE,
    INJECTIVE,
    OPAQUE,
    REDUCES,
    STORED,
    TAKES_EPILOGUE,
)
from tensorkiln_compiler.ir.relax_code import op_name, operands
from tensorkiln_compiler.ir.tir_code import is_spatial


def correct_fusion_patterns(module: tvm.IRModule, bindings: Iterable[relax.Binding]) -> None:
    """A gather counts as opaque to TVM, and so takes a launch of its own. And a slice, or a
    product with a larger tensor, counts as elementwise, so that it joins the product before it and
    leaves a kernel that no schedule of ours fits."""
    epilogues: set[relax.Var] = set()
    for binding in bindings:
        call = binding.value
        if op_name(call) != "call_tir" or not isinstance(call.ty, relax.TensorType):
            continue
        func = module[call.args[0]]
        pattern = int(func.attrs.get("op_pattern", OPAQUE))
        fed = [value for value in operands(call) if value in epilogues]
        follows = pattern == ELEMENTWISE and fed and all(_same_shape(v, call) for v in fed)
        if follows or pattern == TAKES_EPILOGUE:
            epilogues.add(binding.var)
        elif (pattern == ELEMENTWISE and fed) or (pattern == OPAQUE and _is_gather(func)):
            module[call.args[0]] = func.with_attr("op_pattern", INJECTIVE)


def fuse_bags(module: tvm.IRModule, bindings: Sequence[relax.Binding]) -> None:
    """Lets rows of a table be summed as they are picked. TVM fuses no gather into a reduction,
    and would write them all out first."""
    users = defaultdict(list)
    suits: dict[relax.GlobalVar, bool] = {}
    for binding in bindings:
        for value in operands(binding.value):
            users[value].append(binding)

    def pattern_of(binding: relax.Binding) -> int:
        if op_name(binding.value) != "call_tir":
            return OPAQUE
        return int(module[binding.value.args[0]].attrs.get("op_pattern", OPAQUE))

    def is_reduced(value: relax.Var) -> bool:
        while len(found := set(users[value])) == 1 and isinstance(value, relax.DataflowVar):
            (user,) = found
            if pattern_of(user) > BROADCAST or not _same_shape(user.var, value):
                return pattern_of(user) == REDUCES
            value = user.var
        return False

    made = {binding.var: pattern_of(binding) for binding in bindings}
    for binding in (each for each in bindings if made[each.var] == INJECTIVE):
        if (name := binding.value.args[0]).name_hint.startswith("take"):
            is_table = operands(binding.value)[0] not in made
            suits[name] = suits.get(name, True) and is_table and is_reduced(binding.var)
    for name in (name for name in suits if suits[name]):
        module[name] = module[name].with_attr("op_pattern", BROADCAST)


def isolate_respelled(module: tvm.IRModule, bindings: Iterable[relax.Binding]) -> None:
    """FuseTIR fails where two kernels spell one tensor's size differently, as max(a, b) and
    max(b, a). The later one then stays alone."""
    spellings: dict[Any, str] = {}
    for binding in bindings:
        call = binding.value
        if op_name(call) != "call_tir":
            continue
        func = module[call.args[0]]
        for value, param in zip([*call.args[1].fields, binding.var], func.params, strict=False):
            if isinstance(value, relax.Var) and isinstance(value.ty, relax.TensorType):
                spelling = str(list(param.shape))
                if spellings.setdefault(value, spelling) != spelling:
                    module[call.args[0]] = func.with_attr("op_pattern", OPAQUE)


def _same_shape(left: Any, right: Any) -> bool:
    return extents.same_shape(left.ty.shape.values, right.ty.shape.values)


def _is_gather(func: tirx.PrimFunc) -> bool:
    if STORED in func.attrs:
        return False
    blocks: list[s_tir.SBlock] = []
    tvm_ffi.structural_walk(func.body, (s_tir.SBlock, blocks.append))
    if len(blocks) != 2 or func.attrs.get("tirx.is_scheduled") or not is_spatial(blocks[0]):
        return False
    stored, axes = blocks[0].body.indices, blocks[0].iter_vars
    return len(stored) == len(axes) and all(
        index.same_as(axis.var) for index, axis in zip(stored, axes, strict=True)
    )
