"""A short lowering for CPU kernels that are written as plain loops, with no blocks to resolve.

TVM's own takes several times as long, and its StorageRewrite moves buffers that are meant for
registers to the heap, where a tile of 64 steps runs at a fifth of its speed.
"""

from __future__ import annotations

import tvm
from tvm import tirx

PLAIN_LOOPS = "tensorkiln.plain_loops"
"""The attribute of such a function."""


def has_plain_loops(unit: tvm.IRModule) -> bool:
    return all(PLAIN_LOOPS in func.attrs for func in unit.functions.values())


def plain_pipeline() -> tvm.transform.Pass:
    passes = tirx.transform
    return tvm.transform.Sequential(
        [
            passes.FlattenBuffer(),
            passes.BF16ComputeLegalize(),
            passes.VectorizeLoop(),
            passes.StmtSimplify(),
            passes.UnrollLoop(),
            passes.FP8ComputeLegalize(),
            passes.AnnotateEntryFunc(),
            passes.MakePackedAPI(),
            passes.FP8StorageLegalize(),
            passes.BF16StorageLegalize(),
        ]
    )
