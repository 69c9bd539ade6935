"""Gives products of steps to the tensor cores, and says in which layers of a float model that pays.

They multiply int8 from sm_80, and fp8 from sm_89. Their padding reads as 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tvm import relax

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.backends.cuda.source import oldest_architecture
from tensorkiln_compiler.backends.eight_bits import EightBits, LayerSize, unavailable
from tensorkiln_compiler.ir.dtypes import FLOAT8
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators.quantizers import flipped
from tensorkiln_compiler.passes.fold_scales import widened
from tensorkiln_compiler.passes.integer_layers import IntegerLayer
from tensorkiln_compiler.passes.select_operators import LOAD_BYTES
from tensorkiln_compiler.passes.widen_products import PRODUCTS

_FIRST_ARCHITECTURE = {"int8": 80, "fp8": 89}
_LEAST_COLUMNS = 8
# For a target that names no card: those of an H100. A kernel of its own costs a microsecond too.
_USUAL_FLOPS, _USUAL_BYTES_PER_SECOND, _KERNEL_SECONDS = 9e14, 3e12, 1e-6


@dataclass(frozen=True)
class TensorCores:
    target: Target

    def has(self, precision: Precision) -> bool:
        return oldest_architecture(self.target) >= _FIRST_ARCHITECTURE[precision]

    def byte_type(self, dtype: str, zero: int) -> str:
        """That in which the zero point is 0, if there is one."""
        other, shift = flipped(dtype)
        return other if self.has("int8") and zero + shift == 0 else dtype

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        """Leaves Relax's products of eight-bit operands, which `SelectOperators` lays out."""
        if node.op in PRODUCTS and node.inputs[0].dtype == FLOAT8:
            return self._float8(graph, node)
        layer = IntegerLayer.of(node) if self.has("int8") else None
        if layer is None or not _fills_loads(layer.groups, *layer.weights.shape[-2:]):
            return None
        in_bytes = layer.in_bytes(graph, self.byte_type)
        return in_bytes.sums(graph, partial(_multiply, graph)) if in_bytes else None

    def _float8(self, graph: Graph, node: Node) -> Node | None:
        weights = node.inputs[1]
        if node.op == "matmul" or not self.has("fp8"):
            return None
        if _fills_loads(node.attrs.groups, weights.shape[3], weights.shape[0]):
            return None
        return widened(graph, node, *(graph.cast(each, "float16") for each in node.inputs))

    def for_floats(self, precision: Precision) -> EightBits:
        if not self.has(precision):
            first, other = _FIRST_ARCHITECTURE[precision], "int8" if self.has("int8") else "fp16"
            lack = f"tensor cores that TensorKiln uses for it: those start with sm_{first}"
            raise unavailable(self.target, precision, lack, f'Set "precision" to "{other}".')
        return EightBits(self._pays, rest="fp16", symmetric=True)

    def _pays(self, layer: LayerSize) -> bool:
        """What half the arithmetic or half the bytes save, beside a kernel to round the input."""
        channels = layer.depth // layer.taps
        if (
            not _fills_loads(layer.groups, channels, layer.columns * layer.groups)
            or layer.columns < _LEAST_COLUMNS
        ):
            return False
        if layer.is_epilogue:
            return layer.depth >= LOAD_BYTES
        rate = self.target.limits.get("fp16_flops", _USUAL_FLOPS)
        bandwidth = self.target.limits.get("memory_bytes_per_second", _USUAL_BYTES_PER_SECOND)
        weights, values = layer.depth * layer.columns, layer.rows * layer.depth
        saved = max(layer.rows * weights / rate, (weights + values) / bandwidth)
        # Rounding reads two bytes and writes one, mostly in the cache that the layer then reads.
        return layer.sharers * saved > _KERNEL_SECONDS + 2 * values / bandwidth


def _fills_loads(groups: int, channels: int, columns: int) -> bool:
    """One group's channels are padded to whole loads. Narrower groups go to the fp16 kernels."""
    return groups == 1 or (channels % LOAD_BYTES == 0 and columns % (groups * _LEAST_COLUMNS) == 0)


def _multiply(graph: Graph, layer: IntegerLayer) -> Node:
    source, conv = layer.source, layer.conv
    if conv is None:
        return graph.call(relax.op.matmul, source, graph.constant(layer.weights), "int32")
    padding = list(conv.padding)
    if layer.fill and any(padding):
        top, left, bottom, right = padding
        widths, padding = [0, 0, top, bottom, left, right, 0, 0], [0] * 4
        source = graph.call(relax.op.nn.pad, source, widths, "constant", layer.fill)
    return graph.call(
        relax.op.nn.conv2d,
        source,
        graph.constant(layer.weights.transpose(3, 0, 1, 2)),
        strides=conv.strides,
        padding=padding,
        dilation=conv.dilation,
        groups=conv.groups,
        data_layout="NHWC",
        kernel_layout="OHWI",
        out_dtype="int32",
    )
