"""Fused attention, by `kernels/attention.cu`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES, Printer
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, multiprocessors, shared_limit
from tensorkiln_compiler.backends.cuda.source import CudaSource, oldest_architecture, widest_vector
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention
from tensorkiln_compiler.schedules.candidate import Settings


def accepts(target: Target, dtype: str, depth: int) -> bool:
    fits = depth % 8 == 0 and 0 < depth <= 128
    return fits and dtype in HALVES and oldest_architecture(target) >= 80


class FlashAttention(TemplateRule):
    source = "cuda.attention"
    operators = (Attention,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        operator, buffers = _operands(anchor)
        aligned = all(
            extents.is_static(buffer.shape[2])
            and kernel.size(buffer.shape[2]) % 8 == first % 8 == 0
            for buffer, (_, first) in zip(buffers, operator.sources, strict=True)
        )
        if not aligned or not accepts(target, str(buffers[0].dtype), operator.depth):
            return []
        batches, queries = map(kernel.size, buffers[0].shape[:2])
        keys = buffers[1].shape[1]
        # Few blocks finish soonest when small; many share their loads best when large.
        tiles = batches * operator.heads * -(-queries // 64)
        warps = (2, 4, 1) if tiles < multiprocessors(target) // 4 else (4, 8, 2)
        return [
            {"warps": count, "keys": step}
            for step, count in itertools.product((64, 128, 32), warps)
            if _shared_bytes(operator.depth, keys, count, step) <= shared_limit(target)
        ]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, buffers = _operands(anchor)
        warps, step = settings["warps"], settings["keys"]
        (batches, queries, _), keys = buffers[0].shape, extents.plain(buffers[1].shape[1])
        source = CudaSource(kernel, anchor.result, widest_vector(kernel, operator.depth))
        roles = ("query", "key", "value")
        source.operands(**dict(zip(roles, buffers, strict=True)))
        for role, buffer, (_, first) in zip(roles, buffers, operator.sources, strict=True):
            stride = extents.plain(buffer.shape[2])
            source.constants(**{f"{role.upper()}_STRIDE": stride, f"{role.upper()}_OFFSET": first})
        source.constants(
            HEADS=operator.heads,
            DEPTH=operator.depth,
            SAFE=bool(operator.safe),
            HIDES_NAN=operator.safe is True,
            WARPS=warps,
            KEYS=step,
            WHOLE_TILES=extents.is_static(keys) and keys % step == 0,
        )
        source.sizes(batches=batches, queries=queries, keys=keys)
        _add_scores(source, anchor, keys)
        tiles = extents.ceil_div(extents.plain(queries), 16 * warps)
        blocks = extents.product([batches, operator.heads, tiles])
        shared = _shared_bytes(operator.depth, keys, warps, step)
        return source.launch("attention", target, blocks, 32 * warps, shared)


def _operands(anchor: Anchor) -> tuple[Attention, list[tirx.Var]]:
    assert isinstance(anchor.operator, Attention)
    return anchor.operator, [*anchor.operands("dots"), anchor.operands("mixed")[1]]


def _shared_bytes(depth: int, keys: extents.Extent, warps: int, step: int) -> int:
    padded = -(-depth // 16) * 16
    buffers = 1 if extents.is_static(keys) and extents.plain(keys) <= step else 2
    loading = (16 * warps + buffers * 2 * step) * (2 * padded + 16)
    return max(loading, 16 * warps * (padded + 8) * 4) + 16


def _add_scores(source: CudaSource, anchor: Anchor, keys: extents.Extent) -> None:
    """Gives the template `load_mask`, for two adjacent keys, and `score`, for one of them."""
    place = [tirx.Var(name, "int64") for name in ("batch", "head", "query", "key")]
    names = source.names | {var: var.name for var in place}
    dots, scores = (anchor.roles[role].body.buffer for role in ("dots", "scores"))
    even = extents.is_static(keys) and keys % 2 == 0
    fields: list[str] = []
    reads: list[str] = []

    # Masks are read at plain coordinates, so it is safe to read one whose value is not needed.
    def intercept(buffer: tirx.Var, indices: Sequence[Any], _: bool) -> str | None:
        if buffer.same_as(dots):
            return "dot"
        field, address = f"p{len(fields)}", f"{names[buffer]} + {printer.offset(buffer, indices)}"
        fields.append(f"Pack<{STORAGE_TYPES[str(buffer.dtype)]}, 2> {field};")
        if even and indices and extents.equal(indices[-1], place[3]):
            reads.append(
                f"{{ const int key = smaller(first, keys() - 2); "
                f"mask.{field} = load_pack<2>({address}); }}"
            )
        else:
            reads.append(
                f"UNROLL for (int i = 0; i < 2; ++i) {{ const int key = smaller(first + i, "
                f"keys() - 1); mask.{field}.at[i] = *({address}); }}"
            )
        return f"widen(mask.{field}.at[i])"

    printer = Printer(source.kernel, names, intercept)
    score = printer.element(scores, place)
    position = "Index batch, int head, int query, int first"
    source.members(
        f"struct Mask {{ {' '.join(fields)} }};",
        f"INLINE void load_mask(Mask& mask, {position}) const {{",
        *reads,
        "}",
        f"INLINE float score(const Mask& mask, {position}, int i, float dot) const {{",
        *printer.statements,
        f"return {score};",
        "}",
    )
