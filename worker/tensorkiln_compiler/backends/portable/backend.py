"""What OpenCL, Vulkan and ROCm share: channels-last images, and kernels of our own in TIR."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable.product import TiledProduct
from tensorkiln_compiler.backends.portable.window import ShortReduction
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.passes.rows import TIDY
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.gpu import BlockReduction, GenericBinding, SingleThread


class Portable(Gpu):
    def layout_rows(self) -> Iterator[Sequence[Rule]]:
        yield use_channels_last, *TIDY

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [
            TiledProduct(),
            ShortReduction(),
            *self.general_rules(),
            BlockReduction(),
            GenericBinding(),
            SingleThread(),
        ]
