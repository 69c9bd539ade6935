"""What the candidates that fill in a CUDA template have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.source import CudaSource, multiprocessors
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, Repeated, launcher
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import Operator, Windowed
from tensorkiln_compiler.schedules.candidate import Settings


class TemplateRule:
    source: ClassVar[str]
    operators: ClassVar[tuple[type[Operator], ...]]

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if anchor is None or not isinstance(anchor.operator, self.operators):
            return []
        return self.settings(kernel, anchor, target)

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        return launcher(kernel.func, self.launches(kernel, anchor, target, settings))

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        raise NotImplementedError

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        return [self.launch(kernel, anchor, target, settings)]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        raise NotImplementedError


class Replacement:
    """Takes the place of the kernel that a front end wrote for `operator`. It has no settings."""

    source: ClassVar[str]
    operator: ClassVar[type[Operator]]

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        is_its_own = isinstance(kernel.written_operator, self.operator)
        return [{}] if is_its_own and self.suits(kernel) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, target))

    def suits(self, kernel: FusedKernel) -> bool:
        return True

    def launches(self, kernel: FusedKernel, target: Target) -> Sequence[Launch | Repeated]:
        raise NotImplementedError


def shared_limit(target: Target) -> int:
    return int(target.limits.get("shared_memory_per_block", 48 << 10))


def parts_of_rows(target: Target, rows: Extent, length: Extent, tile: int, most: int) -> Extent:
    """How many blocks should share each row for the card to be busy, if each takes whole tiles."""
    wanted = 4 * multiprocessors(target) // tirx.max(extents.as_expression(rows), 1)
    tiles = extents.as_expression(extents.ceil_div(length, tile))
    return extents.simplify(tirx.max(tirx.min(tirx.min(tiles, wanted), most), 1))


def describe_window(
    source: CudaSource, operator: Windowed, image: tirx.Var, result: tirx.Var
) -> None:
    source.constants(
        WINDOW_Y=operator.window[0],
        WINDOW_X=operator.window[1],
        STRIDE_Y=operator.strides[0],
        STRIDE_X=operator.strides[1],
        DILATION_Y=operator.dilation[0],
        DILATION_X=operator.dilation[1],
        PAD_TOP=operator.padding[0],
        PAD_LEFT=operator.padding[1],
    )
    source.sizes(
        height=image.shape[1],
        width=image.shape[2],
        out_height=result.shape[1],
        out_width=result.shape[2],
    )
