"""The rows of rules that every back end uses. A row is run to its end before the next."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.ir.dtypes import HALF_OF
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.passes.fold_scales import fold_scales
from tensorkiln_compiler.passes.fold_weights import fold_weights
from tensorkiln_compiler.passes.lower_precision import lower_precision
from tensorkiln_compiler.passes.simplify_views import (
    drop_neutral_operands,
    reshape_unit_permutes,
    simplify_views,
    skip_broadcasts,
)
from tensorkiln_compiler.passes.sink_layouts import sink_permute, sink_reshape
from tensorkiln_compiler.passes.use_channels_last import use_channels_last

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


def precision_rows(precision: Precision) -> Sequence[Sequence[Rule]]:
    return [(lower_precision(HALF_OF[precision]), simplify_views)] if precision in HALF_OF else []
