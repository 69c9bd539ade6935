"""The rows of rules that every back end uses. A row is run to its end before the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.contract.spec import EIGHT_BIT_PRECISIONS, Precision
from tensorkiln_compiler.ir.dtypes import HALF_OF
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.passes.fold_quantizers import (
    fold_quantizers,
    join_scales,
    spell_dequantizers,
    widen_where_read,
)
from tensorkiln_compiler.passes.fold_scales import fold_scales
from tensorkiln_compiler.passes.fold_weights import fold_weights
from tensorkiln_compiler.passes.lower_precision import lower_precision
from tensorkiln_compiler.passes.move_quantizers import choose_signs, hoist_quantizers
from tensorkiln_compiler.passes.simplify_views import (
    drop_neutral_operands,
    reshape_unit_permutes,
    simplify_views,
    skip_broadcasts,
)
from tensorkiln_compiler.passes.sink_layouts import sink_permute, sink_reshape
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.passes.widen_products import emulate_float8, keep_sums_real, widen_integers

TIDY = (
    simplify_views,
    fold_weights,
    drop_neutral_operands,
    skip_broadcasts,
    sink_permute,
    sink_reshape,
)
FLATTEN_VIEWS = (reshape_unit_permutes, simplify_views, sink_reshape)
# Gives the many ways to export one computation a single form.
NORMALIZE: Sequence[Sequence[Rule]] = [(use_channels_last, *TIDY), (fold_scales,)]


def precision_rows(precision: Precision, rest: Precision = "model") -> Sequence[Sequence[Rule]]:
    """`rest` is for the layers of an eight-bit build that are not quantized."""
    is_eight = precision in EIGHT_BIT_PRECISIONS
    half = HALF_OF.get(rest if is_eight else precision)
    return [(lower_precision(half, is_eight), simplify_views)] if half else []


def product_rows(
    byte_type: Callable[[str, int], str] = lambda dtype, zero: dtype,
    *own: Rule,
    has_float8: bool = False,
) -> Sequence[Sequence[Rule]]:
    """For quantized models. A back end's `own` rules take the products that it has kernels for."""
    return [
        (choose_signs(byte_type),),
        (hoist_quantizers, *TIDY),
        (*own, widen_integers, keep_sums_real, *[emulate_float8] * (not has_float8)),
    ]


def quantizer_rows(by_bits: bool = False) -> Sequence[Sequence[Rule]]:
    """They come last, since no view moves across what they make."""
    return [(widen_where_read,), (fold_quantizers(by_bits),), (spell_dequantizers, join_scales)]
