"""The launches that make plain matrices of a `FusedMatmul`'s operands, for a tiled product."""

from __future__ import annotations

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.source import CudaSource, plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.backends.cuda.streaming import CudaRows, describe_rows
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import FusedMatmul, Normalize

_THREADS = 256


def workspace_of(anchor: Anchor) -> list[tirx.Var]:
    return [anchor.roles[r].body.buffer for r in ("normed", "unpacked") if r in anchor.roles]


def normed(kernel: FusedKernel, anchor: Anchor, target: Target) -> list[Launch]:
    operator = anchor.operator
    if not isinstance(operator, FusedMatmul) or not operator.norm:
        return []
    standard, result = (anchor.roles[role].body.buffer for role in ("standard", "normed"))
    source = CudaSource(kernel, [standard], 8, result, [result])
    describe_rows(source, anchor, Normalize(operator.norm[0], bool(operator.norm[1])))
    lanes = 1 << (source.columns // 16).bit_length()
    return [CudaRows.launch_rows(source, target, lanes, max(lanes, 128))]


def unpacked(kernel: FusedKernel, anchor: Anchor, target: Target) -> list[Launch]:
    operator = anchor.operator
    if not isinstance(operator, FusedMatmul) or not operator.packing:
        return []
    result, (words, scales, zeros) = anchor.roles["unpacked"].body.buffer, packed_weights(anchor)
    columns, depth = map(extents.plain, result.shape)
    constants = {"N": columns, "K": depth, "THREADS": _THREADS, **packing_constants(anchor)}
    named = {"Element": result, "Scale": scales, "Zero": zeros}
    header = [f"using {name} = {STORAGE_TYPES[str(b.dtype)]};" for name, b in named.items()]
    blocks = extents.ceil_div(columns, 8) * extents.ceil_div(depth, _THREADS)
    arguments = [words, scales, zeros, result]
    return [plain_launch("unpack", target, constants, header, arguments, blocks)]


def packed_weights(anchor: Anchor) -> list[tirx.Var]:
    """The words, the scales, and the zeros or else the scales again."""
    words, *others = anchor.operands("unpacked")
    return [words, others[-1], others[0]]


def packing_constants(anchor: Anchor) -> dict[str, int]:
    assert isinstance(anchor.operator, FusedMatmul)
    (bits, block, count), (words, scales, _) = anchor.operator.packing, packed_weights(anchor)
    sizes = {"WORDS": extents.plain(words.shape[1]), "BLOCKS": extents.plain(scales.shape[1])}
    return {"BITS": bits, "BLOCK": block, "HAS_ZEROS": count == 3, **sizes}
