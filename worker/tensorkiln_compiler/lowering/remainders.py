"""C's `fmodf` in vectors. One step of a division serves unless a lane's quotient is very large.

TVM has no branch on a whole vector, so the call stays opaque until its loop is vectorized.
"""

from __future__ import annotations

from pathlib import Path
from string import Template

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln_compiler.lowering.opaque import Expr, Opaque, map_bodies

remainder = Opaque("remainder")
_DEFINITION = Template(Path(__file__).with_suffix(".ll").read_text())


def call_remainders(module: tvm.IRModule) -> tvm.IRModule:
    return map_bodies(module, _with_calls)


def _with_calls(func: tirx.PrimFunc) -> tirx.Stmt:
    widths: set[int] = set()

    def replace(call: tvm.ir.Call) -> Expr:
        if not remainder.made(call):
            return call
        widths.add(lanes := tvm.DataType(str(call.ty.dtype)).lanes)
        return tirx.call_pure_extern(str(call.ty.dtype), f"tensorkiln_fmod{lanes}", *call.args)

    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, replace))
    for lanes in sorted(widths):
        text = _DEFINITION.substitute(n=lanes, given=f"<{lanes} x float>" if lanes > 1 else "float")
        body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), body)
    return body
