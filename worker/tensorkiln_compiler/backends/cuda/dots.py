"""Products of one or two rows or columns, where a tile would be nearly all padding."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.gemm_operands import GemmOperands
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.source import CudaSource, multiprocessors
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Matmul
from tensorkiln_compiler.schedules.candidate import Settings

_THIN, _THREADS = 2, 256
# In elements. A longer sum is better split over blocks.
_SHORTEST, _LONGEST = 128, 1 << 15


class CudaDots(TemplateRule):
    source = "cuda.dots"
    operators = (Matmul,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        product = GemmOperands.of(anchor)
        if product is None or not product.is_plain or not product.transposed or product.is_in_parts:
            return []
        is_thin = min(extents.upper_bound(product.rows), product.columns) <= _THIN
        is_float = str(product.left.dtype) in SINGLE_AND_HALVES
        if not (is_thin and is_float and _SHORTEST <= product.depth <= _LONGEST):
            return []
        is_few = kernel.size(product.rows) * product.columns < 32 * multiprocessors(target)
        order = (128, 32) if is_few and product.depth >= 1024 else (32, 128)
        return [{"lanes": lanes} for lanes in order]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        product, lanes = GemmOperands.of(anchor), settings["lanes"]
        assert product is not None
        source = CudaSource(kernel, product.anchors, 1)
        source.operands(left=product.left, right=product.right)
        product.describe(source)
        source.constants(THREADS=_THREADS, LANES=lanes)
        results = extents.product([product.rows, product.columns])
        blocks = extents.ceil_div(results, _THREADS // lanes)
        return source.launch("dots", target, blocks, _THREADS, _THREADS // 32 * 4 + 16)
