"""Calls that TVM's passes carry along without knowing what they compute.

They keep an expression from a rewrite that would get it wrong, and are replaced before code
generation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any


class Opaque:
    """A pure function whose result has the type of its first argument."""

    def __init__(self, name: str, *, vectorized: bool = True) -> None:
        self._name = f"tensorkiln.{name}"
        tvm.ir.register_op_attr(self._name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
        tvm.ir.register_op_attr(self._name, "TScriptPrinterName", self._name)
        if vectorized:
            tvm.ir.register_op_attr(self._name, "TVectorizable", True)

    def __call__(self, *arguments: Expr) -> Expr:
        return tirx.call_intrin(str(arguments[0].ty.dtype), self._name, *arguments)

    def made(self, call: tvm.ir.Call) -> bool:
        return getattr(call.op, "name", "") == self._name


def map_bodies(module: tvm.IRModule, change: Callable[[tirx.PrimFunc], tirx.Stmt]) -> tvm.IRModule:
    functions = {name: func.with_body(change(func)) for name, func in module.functions_items()}
    return tvm.IRModule(functions, attrs=module.attrs)


def rewrite(module: tvm.IRModule, *callbacks: tuple[Any, Callable[[Any], Any]]) -> tvm.IRModule:
    """Passes each node of a callback's types through it, innermost first."""
    return map_bodies(module, lambda func: tvm_ffi.structural_map(func.body, list(callbacks)))
