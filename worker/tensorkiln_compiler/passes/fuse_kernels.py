"""Legalizes to TIR and fuses, keeping track of the model's nodes behind each kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from tensorkiln_compiler.ir.relax_code import bindings, op_name, operands
from tensorkiln_compiler.passes.barriers import with_barriers, without_barriers
from tensorkiln_compiler.passes.correct_fusion_patterns import (
    correct_fusion_patterns,
    fuse_bags,
    isolate_respelled,
)
from tensorkiln_compiler.passes.join_reductions import Suits, join_reductions
from tensorkiln_compiler.passes.limit_buffers import fuse_within_limit, split_wide_concats
from tensorkiln_compiler.passes.limit_groups import too_large, where_to_cut
from tensorkiln_compiler.passes.merge_size_params import merge_size_params
from tensorkiln_compiler.passes.order_size_params import order_size_params, order_when_legalizing
from tensorkiln_compiler.passes.view_outputs import view_outputs

order_when_legalizing()

Origins = dict[str, list[str]]
"""The model's nodes, by kernel name."""


def fuse_kernels(
    module: tvm.IRModule,
    target: tvm.target.Target,
    origins: Mapping[str, tuple[str, ...]],
    most_buffers: int | None = None,
    joins: Suits | None = None,
) -> tuple[tvm.IRModule, Origins]:
    """`origins` holds the model's nodes by the name of a variable in `module`."""
    with target:
        legal = tvm.transform.Sequential(
            [
                relax.backend.DispatchSortScan(),
                relax.transform.LegalizeOps(),
                relax.transform.AnnotateTIROpPattern(),
                relax.transform.DeadCodeElimination(),
            ]
        )(split_wide_concats(module, most_buffers))
        for function in [f for f in legal.functions.values() if isinstance(f, relax.Function)]:
            correct_fusion_patterns(legal, bindings(function.body))
            fuse_bags(legal, list(bindings(function.body)))
        try:
            return _fuse(legal, most_buffers, origins, joins)
        except tvm.error.InternalError:
            for function in [f for f in legal.functions.values() if isinstance(f, relax.Function)]:
                isolate_respelled(legal, bindings(function.body))
            return _fuse(legal, most_buffers, origins, joins)


def _fuse(
    legal: tvm.IRModule,
    most_buffers: int | None,
    origins: Mapping[str, tuple[str, ...]],
    joins: Suits | None,
) -> tuple[tvm.IRModule, Origins]:
    joined = join_reductions(legal, joins) if joins else None
    legal = legal if joined is None else joined
    grouped = merge_size_params(fuse_within_limit(legal, most_buffers))
    members, large = _members(legal, grouped), too_large(grouped)
    if large:
        values = {value for name in large for value in members[name]}
        legal = with_barriers(legal, where_to_cut(legal, values))
        grouped = merge_size_params(fuse_within_limit(legal, most_buffers))
        members = _members(legal, grouped)
    fused = order_size_params(relax.transform.FuseTIR()(grouped))
    fused = view_outputs(without_barriers(fused) if large or joined is not None else fused)
    fused = relax.transform.RewriteDataflowReshape()(fused)
    return relax.transform.DeadCodeElimination()(fused), _nodes(members, origins)


def _members(before: tvm.IRModule, after: tvm.IRModule) -> dict[str, set[relax.Var]]:
    """For each kernel, the values that it computes. Walks both modules back, in step.

    FuseOps renames variables and shares one function among equal groups, so neither names nor
    spans say which of the model's nodes a call stands for.
    """
    old, new = _definitions(before), _definitions(after)
    found: dict[str, set[relax.Var]] = defaultdict(set)
    pairs = [
        (function.body.body, after[name.name_hint].body.body)
        for name, function in before.functions_items()
        if isinstance(function, relax.Function)
    ]
    seen = set()
    while pairs:
        source, result = pairs.pop()
        if source in seen:
            continue
        seen.add(source)
        was, now = old.get(source), new.get(result)
        if was is None or now is None:
            if isinstance(source, relax.Tuple):
                pairs += zip(operands(source), operands(result), strict=False)
            continue
        if isinstance(now, relax.If):
            pairs.append((was.cond, now.cond))
            pairs.append((was.true_branch.body, now.true_branch.body))
            pairs.append((was.false_branch.body, now.false_branch.body))
        elif _is_group(after, now):
            group = after[now.op]
            arguments = dict(zip(group.params, now.args, strict=True))
            inside, visited = [(source, group.body.body)], set()
            while inside:
                member, copy = inside.pop()
                if copy in arguments:
                    pairs.append((member, arguments[copy]))
                elif member in old and copy in new and member not in visited:
                    visited.add(member)
                    found[now.op.name_hint].add(member)
                    inside += zip(operands(old[member]), operands(new[copy]), strict=False)
        else:
            if op_name(now).startswith("call_tir"):
                found[now.args[0].name_hint].add(source)
            pairs += zip(operands(was), operands(now), strict=False)
    return found


def _nodes(
    members: Mapping[str, set[relax.Var]], origins: Mapping[str, tuple[str, ...]]
) -> Origins:
    order = {name: position for position, name in enumerate(origins)}
    return {
        kernel: list(
            dict.fromkeys(
                node
                for name in sorted(
                    {each.name for each in values} & order.keys(), key=order.__getitem__
                )
                for node in origins[name]
            )
        )
        for kernel, values in members.items()
    }


def _definitions(module: tvm.IRModule) -> dict[Any, Any]:
    functions = (f for f in module.functions.values() if isinstance(f, relax.Function))
    return {b.var: b.value for function in functions for b in bindings(function.body)}


def _is_group(module: tvm.IRModule, value: Any) -> bool:
    if not isinstance(value, relax.Call) or not isinstance(value.op, relax.GlobalVar):
        return False
    return "Primitive" in module[value.op].attrs
