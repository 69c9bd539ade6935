"""Cuts the groups that fusion would make too large to compile in proportion to their size.

LLVM's time grows with the square of a kernel's buffers, each of which the kernel checks, and TVM's
with the square of its operators. TVM also writes each named value out at each of its uses, to
analyse it, so a chain of values that are used twice doubles at each step. Other groups stay as
they are.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from tensorkiln_compiler.ir.relax_code import bindings, op_name, operands
from tensorkiln_compiler.ir.tir_code import function_name

# A group beyond the first is cut into pieces within the second. A cut costs a pass over memory.
MOST_BUFFERS, PIECE_BUFFERS = 96, 32
_MOST_OPERATORS, _PIECE_OPERATORS = 160, 48
# Of the whole formula, written out. A CPU spells each of these functions with many uses of x.
_MOST_TERMS = 1 << 14
_USES = dict.fromkeys(
    ("tirx.exp", "tirx.erf", "tirx.tanh", "tirx.sigmoid", "tirx.log", "log1pf", "atanf"), 12
)
_USES |= dict.fromkeys(("tirx.sin", "tirx.cos", "powf", "fmodf"), 256)


def too_large(module: tvm.IRModule) -> list[str]:
    """The names of such groups, in a module that FuseOps has made."""
    uses, found = _uses(module), []
    for name, group in module.functions_items():
        if not isinstance(group, relax.Function) or "Primitive" not in group.attrs:
            continue
        terms: dict[Any, int] = {}
        for binding in bindings(group.body):
            read = sum(terms.get(operand, 1) for operand in operands(binding.value))
            terms[binding.var] = read * uses(binding.value)
        buffers = sum(len(getattr(each.ty, "fields", [each])) for each in group.params)
        if (
            buffers > MOST_BUFFERS
            or len(terms) > _MOST_OPERATORS
            or max(terms.values()) > _MOST_TERMS
        ):
            found.append(name.name_hint)
    return found


def _uses(module: tvm.IRModule) -> Callable[[Any], int]:
    """How often a call's formula has each operand."""

    @cache
    def of_kernel(name: str) -> int:
        calls: list[tvm.ir.Call] = []
        tvm_ffi.structural_walk(module[name].body, (tvm.ir.Call, calls.append))
        return max((_USES.get(function_name(call), 1) for call in calls), default=1)

    return lambda call: of_kernel(call.args[0].name_hint) if op_name(call) == "call_tir" else 1


class _Piece(NamedTuple):
    """What would be fused to compute a value."""

    operators: frozenset[Any]
    buffers: frozenset[Any]
    terms: int

    @property
    def is_too_large(self) -> bool:
        is_long = len(self.operators) > _PIECE_OPERATORS or self.terms > _MOST_TERMS
        return is_long or len(self.buffers) > PIECE_BUFFERS


def where_to_cut(module: tvm.IRModule, members: Collection[relax.Var]) -> set[relax.Var]:
    """`members` are the values of the groups that are too large."""
    pieces: dict[Any, _Piece] = {}
    cuts: set[relax.Var] = set()
    uses = _uses(module)

    def piece_of(binding: relax.Binding) -> _Piece:
        operators, buffers = {binding.var}, set[Any]()
        for place, operand in enumerate(operands(binding.value)):
            if operand in pieces:
                operators |= pieces[operand].operators
                buffers |= pieces[operand].buffers
            else:  # Each use of a constant is a buffer of its own.
                buffers.add(operand if isinstance(operand, relax.Var) else (binding.var, place))
        read = sum(pieces[x].terms if x in pieces else 1 for x in operands(binding.value))
        return _Piece(frozenset(operators), frozenset(buffers), read * uses(binding.value))

    functions = [each for each in module.functions.values() if isinstance(each, relax.Function)]
    for binding in (each for function in functions for each in bindings(function.body)):
        if binding.var not in members:
            continue
        fused = [each for each in dict.fromkeys(operands(binding.value)) if each in pieces]
        fused.sort(key=lambda each: len(pieces[each].operators))
        piece = piece_of(binding)
        while fused and piece.is_too_large:
            cuts.add(largest := fused.pop())
            del pieces[largest]
            piece = piece_of(binding)
        if op_name(binding.value) == "call_tir" and isinstance(binding.var.ty, relax.TensorType):
            pieces[binding.var] = piece
    return cuts
