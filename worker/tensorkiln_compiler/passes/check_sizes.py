"""Makes a library refuse a size outside its symbol's range.

Memory is planned, and tables are read, on the word of those ranges. TVM checks only that shapes
agree with each other, so a longer input would run over the end of a buffer.
"""

from __future__ import annotations

from collections.abc import Mapping

import tvm
from tvm import relax, tirx

from tensorkiln.spec import DimRange


def check_sizes(module: tvm.IRModule, dims: Mapping[str, DimRange]) -> tvm.IRModule:
    """Run it after the last pass that drops unused bindings."""
    main = module["main"]
    shapes = [
        param.ty.shape.values for param in main.params if isinstance(param.ty, relax.TensorType)
    ]
    symbols = {size.name: size for shape in shapes for size in shape if isinstance(size, tirx.Var)}
    builder, checks = relax.BlockBuilder(), []
    for name, limits in dims.items():
        size = allowed = symbols[name]
        if limits.max is not None:
            allowed = tirx.Min(allowed, tirx.IntImm("int64", limits.max))
        if (limits.min or 0) > 1:
            allowed = tirx.Max(allowed, tirx.IntImm("int64", limits.min))
        if not allowed.same_as(size):
            # The run-time error quotes this type, which thus shows the symbol and its range.
            wanted = relax.ShapeType([allowed])
            given = builder.normalize(relax.ShapeExpr([size]))
            checks.append(relax.MatchCast(relax.Var("in_range", wanted), given, wanted))
    if not checks:
        return module
    body = relax.SeqExpr([relax.BindingBlock(checks), *main.body.blocks], main.body.body)
    module = module.clone()
    module["main"] = builder.normalize(
        relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    )
    return module
