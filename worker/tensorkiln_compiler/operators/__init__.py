"""The operators that dominate a model's time, in the forms that our kernels want.

Each is a frozen dataclass whose `compute` defines it in TE, accumulating in fp32. Its last block
carries the dataclass as an annotation, which survives fusion, so a schedule can tell what a fused
kernel is without guessing from loops (see `ir/anchor.py`).
"""

from tensorkiln_compiler.ir.operator import Operator
from tensorkiln_compiler.operators.attention import Attention, ScoreStep
from tensorkiln_compiler.operators.cache import CachedAttention, MaskEdge
from tensorkiln_compiler.operators.contraction import Conv, Depthwise, Matmul
from tensorkiln_compiler.operators.layout import PadChannels, SpaceToDepth, UnfoldDepth
from tensorkiln_compiler.operators.packed import PackedMatmul
from tensorkiln_compiler.operators.panels import IntegerConv, IntegerMatmul, PanelConv, PanelMatmul
from tensorkiln_compiler.operators.reduction import (
    LogSoftmax,
    Normalize,
    Pool,
    SafeSoftmax,
    Softmax,
    SpatialMean,
)
from tensorkiln_compiler.operators.winograd import WinogradConv

__all__ = [
    "Attention",
    "CachedAttention",
    "Conv",
    "Depthwise",
    "IntegerConv",
    "IntegerMatmul",
    "LogSoftmax",
    "MaskEdge",
    "Matmul",
    "Normalize",
    "Operator",
    "PackedMatmul",
    "PadChannels",
    "PanelConv",
    "PanelMatmul",
    "Pool",
    "SafeSoftmax",
    "ScoreStep",
    "Softmax",
    "SpaceToDepth",
    "SpatialMean",
    "UnfoldDepth",
    "WinogradConv",
]
