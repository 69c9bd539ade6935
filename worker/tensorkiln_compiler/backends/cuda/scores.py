"""Writes what a model does to attention's scores as members of a template's `Arguments`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES, Printer
from tensorkiln_compiler.backends.cuda.source import CudaSource
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.operators import Attention, CachedAttention, SpanAttention


def add_scores(source: CudaSource, anchor: Anchor, count: int, aligned: bool = True) -> None:
    """Gives the template `load_mask`, for `count` adjacent keys, and `score`, for one of them.

    If `aligned`, the first of those keys is a multiple of `count` wherever their number is.
    """
    operator = anchor.operator
    assert isinstance(operator, Attention | CachedAttention | SpanAttention)
    place = [tirx.Var(name, "int64") for name in ("batch", "head", "query", "key")]
    names = source.names | {var: var.name for var in place}
    dots, scores = (anchor.roles[role].body.buffer for role in ("dots", "scores"))
    keys = extents.plain(scores.shape[3])
    even = aligned and extents.is_static(keys) and keys % count == 0
    fields: list[str] = []
    reads: list[str] = []

    # Masks are read at plain coordinates, so it is safe to read one whose value is not needed.
    def intercept(buffer: tirx.Var, indices: Sequence[Any], _: bool) -> str | None:
        if buffer.same_as(dots):
            return "dot"
        field, address = f"p{len(fields)}", f"{names[buffer]} + {printer.offset(buffer, indices)}"
        fields.append(f"Pack<{STORAGE_TYPES[str(buffer.dtype)]}, {count}> {field};")
        if even and indices and extents.equal(indices[-1], place[3]):
            reads.append(
                f"{{ const int key = larger(smaller(first, keys() - {count}), 0); "
                f"mask.{field} = load_pack<{count}>({address}); }}"
            )
        else:
            reads.append(
                f"UNROLL for (int i = 0; i < {count}; ++i) {{ const int key = larger(smaller("
                f"first + i, keys() - 1), 0); mask.{field}.at[i] = *({address}); }}"
            )
        return f"widen(mask.{field}.at[i])"

    printer = Printer(source.kernel, names, intercept)
    score = printer.element(scores, place)
    source.constants(SAFE=bool(operator.safe), HIDES_NAN=operator.safe is True, EVEN_KEYS=even)
    source.members(
        f"struct Mask {{ {' '.join(fields)} }};",
        "INLINE void load_mask(Mask& mask, Index batch, int head, int query, int first) const {",
        *reads,
        "}",
        "INLINE float score(const Mask& mask, int i, float dot) const {",
        *printer.statements,
        f"return {score};",
        "}",
    )
