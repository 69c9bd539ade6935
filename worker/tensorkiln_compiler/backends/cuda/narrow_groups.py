"""Grouped convolutions whose groups are too narrow for the tiled product's loads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, describe_window
from tensorkiln_compiler.backends.cuda.source import CudaSource, multiprocessors, widest_vector
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Conv
from tensorkiln_compiler.schedules.candidate import Settings

_THREADS = 128


class NarrowGroups(TemplateRule):
    source = "cuda.narrow_groups"
    operators = (Conv,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        assert isinstance(anchor.operator, Conv)
        if anchor.operator.groups == 1 or anchor.operator.window[1] > 32:
            return []
        vectors = kernel.size(extents.product(anchor.result.shape)) // _vector(kernel, anchor)
        enough, width = 256 * multiprocessors(target), kernel.size(anchor.result.shape[2])
        # The most pixels for a thread that still leave enough threads, or else the fewest.
        counts = [count for count in (8, 4, 2, 1) if count <= max(width, 1)]
        return [{"pixels": n} for n in sorted(counts, key=lambda n: max(enough - vectors / n, 0))]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, (image, weights) = anchor.operator, anchor.operands()
        assert isinstance(operator, Conv)
        source = CudaSource(kernel, [anchor.result], _vector(kernel, anchor))
        source.operands(source=image, weights=weights)
        source.sizes(rows=source.rows)
        describe_window(source, operator, image, anchor.result)
        channels = extents.plain(weights.shape[3])
        source.constants(N=source.columns, GROUPS=operator.groups, CHANNELS=channels)
        source.constants(RUN=math.gcd(channels, 4), PIXELS=settings["pixels"], THREADS=_THREADS)
        batch, height, width, _ = map(extents.plain, anchor.result.shape)
        runs = extents.ceil_div(width, settings["pixels"])
        work = extents.product([batch, height, runs, source.columns // source.vector])
        return source.launch("narrow_groups", target, extents.ceil_div(work, _THREADS), _THREADS)


def _vector(kernel: FusedKernel, anchor: Anchor) -> int:
    assert isinstance(anchor.operator, Conv)
    return widest_vector(kernel, extents.plain(anchor.result.shape[3]) // anchor.operator.groups)
