"""Keeps TVM from miscompiling an index that falls as its loop runs and is then divided.

FlattenBuffer turns `(4 - i) % 5` into `-(i % -5)`, which reads other elements. Such indices arise
when a flip or a reversed slice is fused with a reshape. An equal form with a rising dividend is
simplified correctly.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler import extents
from tensorkiln_compiler.schedules.blocks import loads

_FAR = 1 << 12


def turn_falling_indices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    divisions: list[Any] = []
    loops: list[tirx.For] = []
    blocks: list[s_tir.SBlock] = []
    callbacks = [
        ((tirx.FloorDiv, tirx.FloorMod), divisions.append),
        (tirx.For, loops.append),
        (s_tir.SBlock, blocks.append),
    ]
    tvm_ffi.structural_walk(func.body, callbacks)
    lengths = {loop.loop_var: loop.extent for loop in loops}
    lengths |= {axis.var: axis.dom.extent for block in blocks for axis in block.iter_vars}
    falling = [node for node in divisions if _falls(node, lengths)]
    if not falling:
        return func
    # Outermost first: the replacement still holds the inner divisions, which are visited next.
    turned = {node: _turned(node) for node in falling}
    replace = ((tirx.FloorDiv, tirx.FloorMod), lambda node: turned.get(node, node))
    return func.with_body(tvm_ffi.structural_map(func.body, replace, order="pre"))


def _falls(division: Any, lengths: dict[tirx.Var, Any]) -> bool:
    dividend, divisor = division.a, extents.plain(division.b)
    if isinstance(dividend, tirx.Var) or "int" not in str(dividend.ty.dtype) or loads(division):
        return False
    if str(dividend.ty.dtype).startswith("u") or not extents.is_static(divisor) or divisor < 1:
        return False
    used = extents.symbols(dividend)
    running = {var for var in used if var in lengths and not extents.is_one(lengths[var])}
    start = {var: 0 if var in lengths else _FAR for var in used}
    ends = (start, start | dict.fromkeys(running, _FAR))
    first, last = (extents.simplify(extents.substitute(dividend, values)) for values in ends)
    return extents.is_static(first, last) and last < first


def _turned(division: Any) -> Any:
    last = division.b - 1
    if isinstance(division, tirx.FloorMod):
        return last - (last - division.a) % division.b
    return 0 - (last - division.a) // division.b
