"""x86-64 and AArch64, through LLVM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.backends.base import Backend, DeviceCompiler
from tensorkiln_compiler.backends.cpu.attention import FusedAttention
from tensorkiln_compiler.backends.cpu.cached_attention import CpuCachedAttention
from tensorkiln_compiler.backends.cpu.copy import Copy
from tensorkiln_compiler.backends.cpu.deep_product import DeepProduct
from tensorkiln_compiler.backends.cpu.eight_bits import eight_bits_on, missing_instructions
from tensorkiln_compiler.backends.cpu.few_rows import FewRows
from tensorkiln_compiler.backends.cpu.flat_functions import FlatFunctions
from tensorkiln_compiler.backends.cpu.generic import ParallelVector, Serial
from tensorkiln_compiler.backends.cpu.group_norm import CpuGroupNorm
from tensorkiln_compiler.backends.cpu.lane_selection import LaneSelection
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.pack_integers import PackIntegers
from tensorkiln_compiler.backends.cpu.pack_weights import PackWeights
from tensorkiln_compiler.backends.cpu.packed_product import PackedProduct
from tensorkiln_compiler.backends.cpu.planes import Planes
from tensorkiln_compiler.backends.cpu.product import Product
from tensorkiln_compiler.backends.cpu.recurrence import BlockedRecurrence
from tensorkiln_compiler.backends.cpu.reduction import VectorReduction
from tensorkiln_compiler.backends.cpu.repeat_columns import repeat_columns
from tensorkiln_compiler.backends.cpu.rows import RowWise
from tensorkiln_compiler.backends.cpu.scan import CpuScan
from tensorkiln_compiler.backends.cpu.selection import RadixSelection
from tensorkiln_compiler.backends.cpu.transpose import Transpose
from tensorkiln_compiler.backends.cpu.window import CpuWindow
from tensorkiln_compiler.backends.cpu.winograd import Winograd
from tensorkiln_compiler.backends.eight_bits import EightBits
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.lowering.dialect import Llvm
from tensorkiln_compiler.passes.fuse_attention import fuse_attention
from tensorkiln_compiler.passes.fuse_cached_attention import fuse_cached_attention
from tensorkiln_compiler.passes.fuse_group_norm import fuse_group_norm
from tensorkiln_compiler.passes.restate_pools import pool_planes, split_volume_pool
from tensorkiln_compiler.passes.restate_products import (
    add_depthwise_slices,
    expand_batches,
    repeat_channels,
    unfold_depth,
)
from tensorkiln_compiler.passes.rows import (
    FLATTEN_VIEWS,
    TIDY,
    precision_rows,
    product_rows,
    quantizer_rows,
)
from tensorkiln_compiler.passes.select_operators import SelectOperators
from tensorkiln_compiler.passes.simplify_views import simplify_views
from tensorkiln_compiler.passes.sink_layouts import sink_reshape
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.traces import TraceReplay
from tensorkiln_compiler.targets import to_tvm


class Cpu(Backend):
    search_rules = "llvm"
    trial_seconds = 0.04

    def passes(self, precision: Precision) -> Iterator[Sequence[Rule]]:
        machine = Machine.of(self.target)
        yield from product_rows(machine.byte_type, PackIntegers(machine))
        yield from precision_rows(precision)
        yield (fuse_cached_attention(lambda key_depth, value_depth: True),)
        yield fuse_attention(lambda dtype, depth, scores: depth > 0), *TIDY
        yield add_depthwise_slices, unfold_depth, use_channels_last, *TIDY
        yield partial(fuse_group_norm, lambda channels: channels > 0), *TIDY
        yield split_volume_pool, pool_planes, *TIDY
        yield FLATTEN_VIEWS
        yield repeat_columns, repeat_channels
        yield expand_batches, simplify_views
        yield SelectOperators(transposed=False, tf32=False), simplify_views, sink_reshape
        yield (PackWeights(machine),)
        yield from quantizer_rows(by_bits=True)

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [
            TraceReplay(),
            FewRows(),
            Planes(),
            CpuWindow(),
            DeepProduct(),
            Product(),
            PackedProduct(),
            Winograd(),
            VectorReduction(),
            RowWise(),
            CpuGroupNorm(),
            FusedAttention(),
            CpuCachedAttention(),
            Transpose(),
            Copy(),
            FlatFunctions(),
            ParallelVector(),
            Serial(),
        ]

    @property
    def replacements(self) -> Sequence[Candidate]:
        return [LaneSelection(), RadixSelection(), CpuScan(), BlockedRecurrence()]

    def eight_bits(self, precision: Precision) -> EightBits:
        return eight_bits_on(self.target, precision)

    def remarks_on(self, precision: Precision) -> list[Diagnostic]:
        return missing_instructions(self.target, precision)

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return DeviceCompiler(Llvm.of(to_tvm(self.target)))
