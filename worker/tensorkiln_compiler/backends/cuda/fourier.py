"""Fourier transforms, by `kernels/fourier.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.fourier import Fourier, fast_steps
from tensorkiln_compiler.schedules.candidate import Settings

_THREADS, _POINTS_OF_A_BLOCK = 256, 2048


class CudaFourier(TemplateRule):
    source = "cuda.fourier"
    operators = (Fourier,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        return [{}]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        roots, *parts, result = kernel.buffers
        (rows, length), is_real = map(extents.plain, parts[0].shape), len(parts) == 1
        steps = fast_steps(length, is_real)
        assert steps is not None
        points = math.prod(steps)
        together = _POINTS_OF_A_BLOCK // points
        constants = {"LENGTH": length, "BINS": extents.plain(result.shape[2]), "ROWS": together}
        constants |= {"IS_REAL": is_real, "HALVED": points < length, "THREADS": _THREADS}
        return plain_launch(
            "fourier",
            target,
            constants,
            [f"#define RADICES {', '.join(map(str, steps))}"],
            [roots, parts[0], parts[-1], result, rows],
            extents.ceil_div(rows, together),
            16 * together * points + 16,
        )
