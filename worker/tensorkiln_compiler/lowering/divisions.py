"""Hides nested divisions by symbolic sizes from TVM's LLVM code generator.

TVM cannot prove their signs, so it writes each out with several copies of its operands and then
simplifies every copy. A few reshapes of an image of symbolic size take it minutes. As calls they
cost nothing: LLVM inlines them.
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
    if body.same_as(func.body):
        return func
    return func.with_body(
        tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_DEFINITIONS), body)
    )
