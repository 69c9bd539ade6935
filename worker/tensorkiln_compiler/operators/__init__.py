"""The operators that dominate a model's time, in the forms that our kernels want.

Each is a frozen dataclass whose `compute` defines it in TE, accumulating in fp32 or int32. Its
last block carries the dataclass as an annotation, which survives fusion, so a schedule can tell
what a fused kernel is without guessing from loops (see `ir/anchor.py`).
"""

from tensorkiln_compiler.ir.operator import Operator
from tensorkiln_compiler.operators.attention import Attention, ScoreStep
from tensorkiln_compiler.operators.cache import CachedAttention, MaskEdge
from tensorkiln_compiler.operators.contraction import CentredDepthwise, Conv, Depthwise, Matmul
from tensorkiln_compiler.operators.convolutions import UpsampledConv, VolumeConv
from tensorkiln_compiler.operators.fused_product import FusedMatmul
from tensorkiln_compiler.operators.layout import PadChannels, SpaceToDepth, UnfoldDepth
from tensorkiln_compiler.operators.packed import PackedMatmul
from tensorkiln_compiler.operators.panels import DotConv, DotMatmul, PanelConv, PanelMatmul
from tensorkiln_compiler.operators.quantizers import FlipSign, Requantize, RoundToFloat8, WholeSums
from tensorkiln_compiler.operators.reduction import (
    GroupNormalize,
    LogSoftmax,
    Normalize,
    Pool,
    SafeSoftmax,
    Softmax,
    SpatialMean,
)
from tensorkiln_compiler.operators.spans import SpanAttention
from tensorkiln_compiler.operators.winograd import WinogradConv

__all__ = [
    "Attention",
    "CachedAttention",
    "CentredDepthwise",
    "Conv",
    "Depthwise",
    "DotConv",
    "DotMatmul",
    "FlipSign",
    "FusedMatmul",
    "GroupNormalize",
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
    "Requantize",
    "RoundToFloat8",
    "SafeSoftmax",
    "ScoreStep",
    "Softmax",
    "SpaceToDepth",
    "SpanAttention",
    "SpatialMean",
    "UnfoldDepth",
    "UpsampledConv",
    "VolumeConv",
    "WholeSums",
    "WinogradConv",
]
