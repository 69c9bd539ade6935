"""What the shading languages have in common."""

from __future__ import annotations

from dataclasses import dataclass

import tvm

from tensorkiln_compiler.backends.portable.math_functions import is_nan_by_bits, lower_math
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.lowering.opaque import Expr


@dataclass(frozen=True)
class Shader(Dialect):
    language: str
    # Whether its compiler may take `x != x` to be false.
    assumes_finite: bool = False
    selects_vectors = False

    def is_nan(self, value: Expr) -> Expr:
        if self.assumes_finite:
            return is_nan_by_bits(value.astype("float32"))
        return super().is_nan(value)

    def lower_math(self, module: tvm.IRModule) -> tvm.IRModule:
        return lower_math(module, self.language)
