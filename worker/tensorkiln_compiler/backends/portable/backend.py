"""What OpenCL, Vulkan and ROCm share: channels-last images, and kernels of our own in TIR."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import tvm

from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable.product import TiledProduct, fits
from tensorkiln_compiler.backends.portable.window import ShortReduction
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.lowering.lower import LoweredUnit
from tensorkiln_compiler.passes.rows import TIDY
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.choice import Option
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

    def takes(self, kernel: FusedKernel, option: Option) -> bool:
        return option.source != TiledProduct.source or fits(option.settings["tile"], self.target)


class ShortNames(DeviceCompiler):
    """A fused kernel's name lists its operators. Neither Vulkan nor PoCL takes 256 characters."""

    def lower(self, unit: tvm.IRModule, target: tvm.target.Target) -> LoweredUnit:
        (variable, func), *others = unit.functions_items()
        name = variable.name_hint
        if others or len(name) <= 100:
            return super().lower(unit, target)
        short = f"{name[:80]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"
        renamed = tvm.IRModule({short: func.with_attr("global_symbol", short)})
        host, devices = super().lower(renamed, target)
        # The program still calls the host function by its full name.
        symbol = str(host[short].attrs["global_symbol"]).replace(short, name)
        return tvm.IRModule({name: host[short].with_attr("global_symbol", symbol)}), devices
