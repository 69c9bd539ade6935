"""NVIDIA GPUs: our own kernels first, compiled by NVRTC and replayed as one CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.sources import Listing
from tensorkiln.contract.spec import Precision
from tensorkiln.targets import can_run, nvidia, vendor
from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.cuda import attention, source_kernel
from tensorkiln_compiler.backends.cuda.cache_writes import CudaCacheWrite, join_cache_writes
from tensorkiln_compiler.backends.cuda.cached_attention import CudaCachedAttention, accepts_depths
from tensorkiln_compiler.backends.cuda.cached_products import (
    CudaCachedProduct,
    join_writes_to_products,
)
from tensorkiln_compiler.backends.cuda.compiler import CudaCompiler
from tensorkiln_compiler.backends.cuda.dots import CudaDots
from tensorkiln_compiler.backends.cuda.eight_bits import TensorCores
from tensorkiln_compiler.backends.cuda.few_rows import FewRows
from tensorkiln_compiler.backends.cuda.float_integers import float_integers
from tensorkiln_compiler.backends.cuda.fma_attention import FmaAttention, suits_fmas
from tensorkiln_compiler.backends.cuda.fourier import CudaFourier
from tensorkiln_compiler.backends.cuda.fusion.attention import (
    FuseSpanAttention,
    read_queries_in_place,
    store_by_head,
)
from tensorkiln_compiler.backends.cuda.fusion.concatenations import (
    join_channels_last,
    read_parts_in_place,
)
from tensorkiln_compiler.backends.cuda.fusion.convolutions import FuseConvolutions
from tensorkiln_compiler.backends.cuda.fusion.layers import FuseLayers, share_sources
from tensorkiln_compiler.backends.cuda.fusion.masks import drop_true_mask
from tensorkiln_compiler.backends.cuda.fusion.row_order import (
    finish_before_reordering,
    multiply_in_memory_order,
)
from tensorkiln_compiler.backends.cuda.fusion.slices import rejoin_slices
from tensorkiln_compiler.backends.cuda.gemm import Gemm, is_tiling
from tensorkiln_compiler.backends.cuda.group_norm import CudaGroupNorm, accepts_channels
from tensorkiln_compiler.backends.cuda.narrow_constants import narrow_biases, narrow_indices
from tensorkiln_compiler.backends.cuda.narrow_groups import NarrowGroups
from tensorkiln_compiler.backends.cuda.recurrence import CudaRecurrence
from tensorkiln_compiler.backends.cuda.reduction import CudaReduction, takes_one_launch
from tensorkiln_compiler.backends.cuda.scan import CudaScan
from tensorkiln_compiler.backends.cuda.scatter import CudaScatterAdd
from tensorkiln_compiler.backends.cuda.selection import CudaSelection
from tensorkiln_compiler.backends.cuda.span_attention import CudaMaskSpans, CudaSpanAttention
from tensorkiln_compiler.backends.cuda.split_reductions import split_reductions
from tensorkiln_compiler.backends.cuda.stage_inputs import is_one_long_run, stage_inputs
from tensorkiln_compiler.backends.cuda.streaming import (
    CudaElementwise,
    CudaLongRows,
    CudaMean,
    CudaRows,
    CudaWindow,
)
from tensorkiln_compiler.backends.cuda.true_positions import CudaTruePositions
from tensorkiln_compiler.backends.cuda.vendor.calls import CublasLt, Cudnn
from tensorkiln_compiler.backends.eight_bits import EightBits
from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.passes.fold_scales import fold_scales
from tensorkiln_compiler.passes.fuse_attention import fuse_attention
from tensorkiln_compiler.passes.fuse_cached_attention import fuse_cached_attention
from tensorkiln_compiler.passes.fuse_group_norm import fuse_group_norm
from tensorkiln_compiler.passes.fuse_kernels import Origins
from tensorkiln_compiler.passes.join_reductions import Suits
from tensorkiln_compiler.passes.restate_norms import norm_in_place
from tensorkiln_compiler.passes.restate_pools import add_few_taps, pool_planes
from tensorkiln_compiler.passes.restate_products import (
    multiply_outer,
    split_deep_product,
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
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.choice import Option, options_of
from tensorkiln_compiler.schedules.gpu import (
    BlockReduction,
    GenericBinding,
    SingleThread,
    ThreadReduction,
)

_OLDEST_DRIVERS = {"11.0": "450.80.02", "12.0": "525.60.13", "13.0": "580.65.06"}
# A record may come from another card of the architecture. These two list what any card would.
_MULTIPROCESSORS = (1, 2**40)


class Cuda(Gpu):
    driver = "cuda"

    def passes(self, precision: Precision) -> Iterator[Sequence[Rule]]:
        tf32, is_hopper = precision == "tf32", self.target.architectures == ["sm_90"]
        layers, convolutions = FuseLayers(self.target, tf32), FuseConvolutions(tf32)
        cores = TensorCores(self.target)
        yield from product_rows(cores.byte_type, cores, float_integers, has_float8=cores.has("fp8"))
        yield from precision_rows(precision, rest="fp16")
        yield convolutions.upsampled, share_sources, multiply_in_memory_order, *TIDY
        yield join_channels_last, *TIDY
        yield fold_scales, drop_true_mask
        yield (layers.gate,)
        yield (layers.siblings,)
        yield fuse_cached_attention(accepts_depths), layers.packed
        yield read_queries_in_place, join_cache_writes
        halves = fuse_attention(
            lambda dtype, depth, _: attention.accepts(self.target, dtype, depth)
        )
        # Separate products on tensor cores beat one kernel without them.
        singles = () if tf32 else (fuse_attention(suits_fmas),)
        yield FuseSpanAttention(self.target), halves, *singles, *TIDY
        yield (split_deep_product,)
        yield multiply_in_memory_order, finish_before_reordering, *TIDY
        yield multiply_outer, convolutions.volume, unfold_depth, use_channels_last, *TIDY
        group_norms = partial(fuse_group_norm, accepts_channels)
        yield group_norms, store_by_head, rejoin_slices, pool_planes, *TIDY
        yield norm_in_place, add_few_taps
        yield FLATTEN_VIEWS
        yield SelectOperators(True, tf32, halves_in_place=is_hopper), simplify_views
        yield (layers.norm,)
        yield narrow_biases, narrow_indices
        yield (read_parts_in_place,)
        yield (split_reductions,)
        yield from quantizer_rows()

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [
            FewRows(),
            CudaDots(),
            Gemm(),
            CublasLt(),
            Cudnn(),
            attention.FlashAttention(),
            FmaAttention(),
            CudaSpanAttention(),
            CudaMaskSpans(),
            CudaCachedAttention(),
            CudaGroupNorm(),
            CudaFourier(),
            CudaRows(),
            CudaLongRows(),
            NarrowGroups(),
            CudaWindow(),
            CudaMean(),
            CudaElementwise(),
            CudaReduction(),
            ThreadReduction(),
            *self.general_rules(),
            BlockReduction(),
            GenericBinding(),
            SingleThread(),
        ]

    @property
    def joins_reductions(self) -> Suits:
        return partial(takes_one_launch, self.target)

    @property
    def replacements(self) -> Sequence[Candidate]:
        return [
            CudaSelection(),
            CudaScan(),
            CudaTruePositions(),
            CudaScatterAdd(),
            CudaRecurrence(),
            CudaCacheWrite(),
            CudaCachedProduct(),
        ]

    def takes(self, kernel: FusedKernel, option: Option) -> bool:
        """Only our templates assume anything of their settings, such as a vector that divides."""

        def on_card(count: int) -> bool:
            limits = self.target.limits | {"multiprocessors": count}
            card = self.target.model_copy(update={"limits": limits})
            return option in options_of(kernel, Cuda(card), option.source) or (
                option.source == Gemm.source and is_tiling(kernel, card, option.settings)
            )

        return not option.source.startswith("cuda.") or any(map(on_card, _MULTIPROCESSORS))

    def eight_bits(self, precision: Precision) -> EightBits:
        return TensorCores(self.target).for_floats(precision)

    def without_libraries(self, hardware: Hardware) -> tuple[str, str] | None:
        if not self._uses_newest_cuda():
            return super().without_libraries(hardware)
        for file in vendor.LIBRARIES if can_run(self.target, hardware) else ():
            try:
                vendor.load(file)
            except KilnError:
                packages = " ".join(library.package for library in vendor.LIBRARIES.values())
                message = f"This worker lacks {file}, so the library is self-contained."
                return message, f"On it, run `pip install {packages}`."
        return None

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return CudaCompiler(self.target, cache, for_newer_cards=for_newer_devices)

    def listing(self, func: tirx.PrimFunc) -> Listing | None:
        sources = [each.source for each in source_kernel.attached(func)]
        return Listing(language="CUDA", text="\n".join(sources)) if sources else None

    def as_one_graph(self, module: tvm.IRModule, input_count: int) -> tvm.IRModule | None:
        return stage_inputs(module, input_count) if is_one_long_run(module) else None

    def join_kernels(
        self, module: tvm.IRModule, nodes: Origins, sizes: Mapping[str, int]
    ) -> tuple[tvm.IRModule, Origins]:
        return join_writes_to_products(module, nodes, self.target, sizes)

    def device_needs(self, cuda: Any) -> list[str]:
        gpu = f"An NVIDIA GPU of architecture {' or '.join(cuda.architectures)}"
        if cuda.ptx:
            gpu += f", or a newer one whose driver is for CUDA {cuda.compiler_cuda} or later"
        driver = f"An NVIDIA driver for CUDA {cuda.driver_cuda} or later"
        if cuda.architectures[0] not in nvidia.BOARD_CPUS:
            driver += f" (version {_OLDEST_DRIVERS[cuda.driver_cuda]})"
        return [gpu, driver]

    def _uses_newest_cuda(self) -> bool:
        """The one that NVIDIA's libraries on PyPI are built for."""
        return nvidia.cuda_major(self.target.architectures) == 13
