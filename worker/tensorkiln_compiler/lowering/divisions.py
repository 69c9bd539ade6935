"""Turns two kinds of division into calls of `divisions.ll`, which LLVM inlines.

TVM cannot prove the sign of a division by a symbolic size, so it writes each out with several
copies of its operands and then simplifies every copy. A few reshapes of an image of symbolic size
take it minutes.

LLVM 22 takes `i % 8` for a counter of three bits. Its loop vectorizer may then assume that this
never wraps, with no check, and read 16 neighbours for `table[i % 8]`. Rotary embeddings with small
heads come out wrong. So LLVM is not told that such a value is a remainder.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_DEFINITIONS = Path(__file__).with_suffix(".ll").read_text()
_FUNCTIONS = {tirx.FloorDiv: "tensorkiln_floordiv", tirx.FloorMod: "tensorkiln_floormod"}


def call_divisions(module: tvm.IRModule) -> tvm.IRModule:
    functions = {name: _with_calls(func) for name, func in module.functions_items()}
    return tvm.IRModule(functions, attrs=module.attrs)


def _with_calls(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def call(division: Any) -> Any:
        if isinstance(division.b, tirx.IntImm) or str(division.ty.dtype) != "int64":
            return division
        return tirx.call_pure_extern("int64", _FUNCTIONS[type(division)], division.a, division.b)

    body = tvm_ffi.structural_map(func.body, (tuple(_FUNCTIONS), call))
    body = tvm_ffi.structural_map(body, (tirx.For, _hide_remainders))
    if body.same_as(func.body):
        return func
    return func.with_body(
        tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_DEFINITIONS), body)
    )


def _hide_remainders(loop: tirx.For) -> tirx.Stmt:
    """In a loop that LLVM may vectorize, which is one with no vectors yet."""
    vectors: list[Any] = []
    tvm_ffi.structural_walk(loop.body, ((tirx.Ramp, tirx.Broadcast), vectors.append))
    return loop if vectors else tvm_ffi.structural_map(loop, ((tirx.FloorMod, tirx.Mod), _hide))


def _hide(remainder: Any) -> Any:
    divisor = remainder.b.value if isinstance(remainder.b, tirx.IntImm) else 0
    if divisor < 2 or divisor.bit_count() != 1:
        return remainder
    function = "tensorkiln_low_bits" if isinstance(remainder, tirx.FloorMod) else "tensorkiln_rest"
    operands = (each.astype("int64") for each in (remainder.a, remainder.b))
    return tirx.call_pure_extern("int64", function, *operands).astype(str(remainder.ty.dtype))
