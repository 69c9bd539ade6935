"""Each of our products and convolutions as what the templates compute: a product of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Math
from tensorkiln_compiler.backends.cuda.rule import shared_limit
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    oldest_architecture,
    result_of,
)
from tensorkiln_compiler.backends.cuda.source_kernel import TensorMap
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import FLOAT8, HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import Windowed
from tensorkiln_compiler.operators import Conv, FusedMatmul, Matmul, UpsampledConv, VolumeConv
from tensorkiln_compiler.operators.fused_product import ROTARY

Product = Matmul | FusedMatmul | Conv | VolumeConv | UpsampledConv
PRODUCTS = (Matmul, FusedMatmul, Conv, VolumeConv, UpsampledConv)
# What a tensor map allows.
_LONGEST_STRIDE = 8


@dataclass(frozen=True)
class Window:
    """A convolution's geometry along the depth, the height and the width, of which 2-D has two."""

    images: Extent
    sizes: Sequence[Extent]
    # The result's. With upsampling, those of one of its four parts.
    steps: Sequence[Extent]
    taps: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    starts: Sequence[int]
    channels: int
    is_one_tensor: bool

    @classmethod
    def of(cls, anchor: Anchor, image: tirx.Var, right: tirx.Var) -> Window:
        operator, result = anchor.operator, anchor.result
        assert isinstance(operator, Windowed)

        def three(values: Any, otherwise: int = 1) -> list[Any]:
            return [otherwise, *map(extents.plain, values)][-3:]

        return cls(
            extents.plain(image.shape[0]),
            three(image.shape[1:-1]),
            three((image if isinstance(operator, UpsampledConv) else result).shape[1:-1]),
            three(operator.window),
            three(operator.strides),
            three(operator.dilation),
            three(operator.padding[: len(operator.window)], 0),
            extents.plain(right.shape[-1]),
            len(anchor.parts(image)) == 1,
        )

    @property
    def joined_taps(self) -> int:
        """How many taps along the width are always one run of memory."""
        needed = (self.steps[2] - 1) * self.strides[2] + self.taps[2] - self.sizes[2]
        is_inside = self.starts[2] == 0 and extents.is_static(needed) and needed <= 0
        return self.taps[2] if is_inside and self.dilation[2] == 1 and self.is_one_tensor else 1

    def describe(self, source: CudaSource) -> None:
        named = {"WINDOW": self.taps, "STRIDE": self.strides, "DILATION": self.dilation}
        for name, values in named.items():
            source.constants(**{f"{name}_{a}": n for a, n in zip("ZYX", values, strict=True)})
        front, top, left = self.starts
        source.constants(PAD_FRONT=front, PAD_TOP=top, PAD_LEFT=left, CHANNELS=self.channels)
        source.constants(VOLUME=self.taps[0] > 1 or front > 0 or not extents.is_one(self.steps[0]))
        for name, size, steps in zip(
            ("slices", "height", "width"), self.sizes, self.steps, strict=True
        ):
            source.sizes(**{name: size, f"out_{name}": steps})
        source.sizes(images=self.images)


@dataclass(frozen=True)
class GemmOperands:
    """The anchor as `batches` x `groups` products of `[rows, depth]` by `[columns, depth]`."""

    operator: Product
    left: tirx.Var
    # The tensors that `left` is the concatenation of. Mostly it is the only one.
    parts: Sequence[tirx.Var]
    right: tirx.Var
    # Those whose values the template computes.
    anchors: Sequence[tirx.Var]
    rows: Extent
    columns: int
    depth: int
    batches: Extent = 1
    groups: int = 1
    window: Window | None = None

    @classmethod
    def of(cls, anchor: Anchor) -> GemmOperands | None:
        operator, shape = anchor.operator, anchor.result.shape
        assert isinstance(operator, Product)
        left, right = anchor.operands("product" if isinstance(operator, FusedMatmul) else None)
        transposed = getattr(operator, "transposed", True)
        row_lengths = [right.shape[-1]] if transposed else right.shape[-2:]
        if not extents.is_static(shape[-1], *row_lengths):
            return None
        if any(extents.plain(n) * np.dtype(str(right.dtype)).itemsize % 16 for n in row_lengths):
            return None
        columns, anchors = extents.plain(shape[-1]), [anchor.result]
        tensors = left, anchor.parts(left), right
        if isinstance(operator, Windowed):
            window = Window.of(anchor, left, right)
            rows, depth = [window.images, *window.steps], extents.product(right.shape[1:])
            groups = 4 if isinstance(operator, UpsampledConv) else getattr(operator, "groups", 1)
            sizes = extents.product(rows), extents.plain(right.shape[0]) // groups, depth, 1, groups
            return cls(operator, *tensors, anchors, *sizes, window) if transposed else None
        if isinstance(operator, FusedMatmul) and operator.pairing:
            columns = operator.columns
            anchors = [anchor.roles[role].body.buffer for role in ("own", "partner")]
        leading, depth = len(right.shape) - 2, extents.plain(left.shape[-1])
        count, batches = extents.product(shape[leading:-1]), extents.product(shape[:leading])
        return cls(operator, *tensors, anchors, count, columns, depth, batches)

    @property
    def transposed(self) -> bool:
        return bool(getattr(self.operator, "transposed", True))

    @property
    def is_plain(self) -> bool:
        """One product of two matrices."""
        return self.window is None and extents.is_one(self.batches)

    @property
    def is_in_parts(self) -> bool:
        """Then only `cuda.gemm` reads it."""
        return len(self.parts) > 1

    @property
    def pairing(self) -> str:
        return str(getattr(self.operator, "pairing", ""))

    @property
    def element_bytes(self) -> int:
        return np.dtype(str(self.left.dtype)).itemsize

    def describe(self, source: CudaSource) -> None:
        """What every template of a product is told."""
        source.sizes(rows=self.rows, batches=self.batches)
        source.constants(
            N=self.columns,
            K=self.depth,
            GROUPS=self.groups,
            BATCHED=not extents.is_one(self.batches),
            CONSTANT_RIGHT=self.operator.constant_right,
            TRANSPOSED=self.transposed,
            UPSAMPLED=isinstance(self.operator, UpsampledConv),
            GATED=self.pairing not in ("", ROTARY),
            TURNED=self.pairing == ROTARY,
            DISTANCE=getattr(self.operator, "distance", 0) or 1,
        )
        if self.window:
            self.window.describe(source)
        width = "UnsignedIndex(width())" if self.window else "1"
        source.members(
            "INLINE Index upsampled_row(Index pixel, int part) const {",
            f"  const Index y = pixel / {width} * 2 + part / 2;",
            f"  return (y * {width} + pixel % {width}) * 2 + part % 2;",
            "}",
        )

    def with_other_maps(
        self, source: CudaSource, lefts: Sequence[TensorMap], others: Sequence[TensorMap]
    ) -> list[TensorMap]:
        """A launch's tensor maps: the first part's, the others, and those of further parts."""
        numbers = [0, *range(len(others) + 1, len(others) + len(self.parts))]
        listed = ", ".join(f"&map{number}" for number in numbers)
        source.macros(LEFT_MAPS=f"Sources<const CUtensorMap*>{{{{{listed}}}}}")
        return [lefts[0], *others, *lefts[1:]]

    def residuals(self, kernel: FusedKernel) -> list[tirx.Var]:
        """What the epilogue reads that is as large as the result."""
        result = result_of(kernel)
        others = (b for b in kernel.buffers if b not in {*self.parts, self.right, result})
        return [b for b in others if extents.same_shape(b.shape, result.shape)]

    def problem(self, kernel: FusedKernel, target: Target) -> GemmProblem:
        window, taps = self.window, 1
        pixels: tuple[int, ...] = (1, 1, 1, 1)
        if window:
            pixels = tuple(map(kernel.size, (window.images, *window.steps)))
            taps = int(np.prod(window.taps)) // window.joined_taps
        result = result_of(kernel)
        return GemmProblem(
            rows=kernel.size(self.rows),
            columns=self.columns,
            depth=self.depth,
            count=kernel.size(self.batches) * self.groups,
            element_bytes=self.element_bytes,
            maths=self._maths(target),
            allows_tma=self.is_plain,
            allows_split=oldest_architecture(target) >= 90,
            multiprocessors=multiprocessors(target),
            shared_limit=shared_limit(target),
            transposed=self.transposed,
            is_batched=not extents.is_one(self.batches),
            pixels=pixels if window else (),
            strides=tuple(window.strides) if window else (),
            taps=taps,
            row_bytes=(window.channels if window else self.depth) * self.element_bytes,
            has_residual=bool(self.residuals(kernel)),
            pair_columns=2 * getattr(self.operator, "distance", 0),
            gated=self.pairing not in ("", ROTARY),
            result_bytes=np.dtype(str(result.dtype)).itemsize,
            epilogue_work=_epilogue_work(kernel, self.anchors[-1]),
            memory_bytes=kernel.bytes,
        )

    def _maths(self, target: Target) -> tuple[Math, ...]:
        architecture, dtype = oldest_architecture(target), str(self.left.dtype)
        is_hopper, window = target.architectures == ["sm_90"], self.window
        if dtype == "float32":
            return ("mma",) if architecture >= 80 and self.operator.tf32 else ("fma",)
        if not self.transposed:
            return ("persistent",) if is_hopper and dtype in HALVES else ()
        if not is_hopper:
            return ("mma",) if architecture >= (89 if dtype == FLOAT8 else 80) else ("fma",)
        is_boxed = window is None or (
            getattr(self.operator, "groups", 1) == 1 and max(window.strides) <= _LONGEST_STRIDE
        )
        # Hopper has only an emulation of mma.sync for 8-bit floats.
        maths: tuple[Math, ...] = ("wgmma",) if dtype == FLOAT8 else ("wgmma", "mma")
        return (*maths, "persistent") if is_boxed else maths


def _epilogue_work(kernel: FusedKernel, anchor: tirx.Var) -> int:
    """Roughly, the instructions for an element: one for a block, and more for a function."""
    place = next(n for n, block in enumerate(kernel.blocks) if block.body.buffer.same_as(anchor))
    later, calls = kernel.blocks[place + 1 :], list[tvm.ir.Call]()
    for block in later:
        tvm_ffi.structural_walk(block.body, (tvm.ir.Call, calls.append))
    return len(later) + 12 * len(calls)
