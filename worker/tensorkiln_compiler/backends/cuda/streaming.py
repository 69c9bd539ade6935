"""The kernels that memory limits: norms and softmax, windows, means and elementwise work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, describe_window
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    result_of,
    widest_vector,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import BYTES, HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import Operator
from tensorkiln_compiler.ir.tir_code import is_spatial
from tensorkiln_compiler.operators import (
    Depthwise,
    LogSoftmax,
    Normalize,
    Pool,
    Softmax,
    SpatialMean,
)
from tensorkiln_compiler.schedules.candidate import Settings

# With fewer threads than this on each multiprocessor, latency and not bandwidth is the limit.
_BUSY_THREADS = 512
_SCRATCH = 2 * 32 * 4 + 16
# Up to so many vectors, a block takes a whole row in less time than a second launch.
_ONE_BLOCK = 1 << 14
# The threads of `cuda.reduction` share a window of so many pixels, if there are few windows.
_LARGE_WINDOW = 64
# With so many, a thread that has one pixel's narrow vectors of 16 bits is the slowest of all.
_MANY_TAPS = 49


class CudaRows(TemplateRule):
    source = "cuda.rows"
    operators = (Normalize, Softmax, LogSoftmax)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        *leading, length = anchor.result.shape
        if not extents.is_static(length):
            return []
        vector = widest_vector(kernel, length)
        vectors, rows = kernel.size(length) // vector, kernel.size(extents.product(leading))
        many = rows * vectors > _BUSY_THREADS * multiprocessors(target)
        wanted = vectors / (4 if many else 2)
        fitting = [2**power for power in range(11) if vectors * vector <= 32 * 2**power]
        fitting = [lanes for lanes in fitting if lanes < 2 * vectors]
        fitting.sort(key=lambda lanes: (lanes < wanted, abs(lanes - wanted)))
        return [
            {"lanes": lanes, "threads": threads}
            for lanes in fitting[:3]
            for threads in dict.fromkeys(max(lanes, least) for least in (128, 256))
        ]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        source = _row_source(kernel, anchor)
        return self.launch_rows(source, target, settings["lanes"], settings["threads"])

    @staticmethod
    def launch_rows(source: CudaSource, target: Target, lanes: int, threads: int) -> Launch:
        source.constants(N=source.columns, LANES=lanes, THREADS=threads)
        blocks = extents.ceil_div(source.rows, threads // lanes)
        return source.launch("row_norm", target, blocks, threads, _SCRATCH, headers=["lanes.cuh"])


class CudaLongRows(TemplateRule):
    source = "cuda.long_rows"
    operators = (Normalize, Softmax, LogSoftmax)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        *leading, length = anchor.result.shape
        vectors = kernel.size(length) // widest_vector(kernel, length)
        rows = kernel.size(extents.product(leading))
        # Enough threads to keep the card busy, if each then still has a few vectors.
        busy = 4 * _BUSY_THREADS * multiprocessors(target)
        wanted = max(1, min(vectors / 4, busy / max(rows, 1)))
        shapes = [(1, threads) for threads in (32, 64, 128, 256, 512, 1024)]
        if vectors > _ONE_BLOCK:
            shapes += [(2**power, 512) for power in range(2, 10)]
        shapes.sort(key=lambda shape: abs(math.log(shape[0] * shape[1] / wanted)))
        return [{"parts": parts, "threads": threads} for parts, threads in shapes[:4]]

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        parts, threads = settings["parts"], settings["threads"]
        blocks = extents.product([*anchor.result.shape[:-1], parts])
        shared = [workspace([blocks, 2], "float32")] * (parts > 1)

        def launch(measures: bool) -> Launch:
            source = _row_source(kernel, anchor, shared)
            if shared:
                source.pointers(measures=shared[0])
            source.constants(THREADS=threads)
            source.macros(PARTS=parts, MEASURES=int(measures))
            headers = ["lanes.cuh"]
            return source.launch("long_rows", target, blocks, threads, _SCRATCH, headers=headers)

        return [launch(True), launch(False)] if shared else [launch(False)]


def _row_source(kernel: FusedKernel, anchor: Anchor, shared: Sequence[tirx.Var] = ()) -> CudaSource:
    vector = widest_vector(kernel, anchor.result.shape[-1])
    source = CudaSource(kernel, [anchor.result], vector, workspace=shared)
    describe_rows(source, anchor, anchor.operator)
    return source


def describe_rows(source: CudaSource, anchor: Anchor, operator: Operator) -> None:
    source.operands(source=anchor.operands("first")[0])
    source.sizes(rows=source.rows)
    norm = operator if isinstance(operator, Normalize) else Normalize(0.0, False)
    source.constants(
        SOFTMAX=isinstance(operator, Softmax | LogSoftmax),
        LOGARITHM=isinstance(operator, LogSoftmax),
        SAFE=isinstance(operator, Softmax) and operator.safe,
        CENTRED=norm.centred,
        EPSILON=float(norm.epsilon),
    )


class CudaWindow(TemplateRule):
    source = "cuda.window"
    operators = (Depthwise, Pool)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        operator, shape = anchor.operator, anchor.result.shape
        assert isinstance(operator, Depthwise | Pool)
        if not extents.is_static(shape[3]) or operator.reach(1) > 32:
            return []
        widest, elements = widest_vector(kernel, shape[3]), kernel.size(extents.product(shape))
        is_idle = elements < _BUSY_THREADS * multiprocessors(target)
        if isinstance(operator, Pool) and is_idle and math.prod(operator.window) >= _LARGE_WINDOW:
            return []
        sizes = _window_parts(
            operator, str(anchor.operands()[0].dtype), widest, elements / multiprocessors(target)
        )
        # With one channel, adjacent threads read adjacent memory only if each has one pixel.
        is_plane = extents.is_one(shape[3])
        if is_plane:
            sizes.sort()
        blocks = (256, 128) if is_plane else (128, 256)
        return [
            {"pixels": pixels, "vector": vector, "threads": threads}
            for threads, (pixels, vector) in itertools.product(blocks, sizes)
        ]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        operator, (image, *weights) = anchor.operator, anchor.operands()
        assert isinstance(operator, Depthwise | Pool)
        source = CudaSource(kernel, [anchor.result], settings["vector"])
        source.operands(source=image, **({"weights": weights[0]} if weights else {}))
        source.sizes(rows=source.rows)
        describe_window(source, operator, image, anchor.result)
        small = operator.window[0] * operator.window[1] * settings["pixels"] <= 50
        source.macros(WEIGHTED=len(weights), UNROLL_ROWS='"unroll"' if small else '"unroll 1"')
        source.constants(
            N=source.columns,
            PIXELS=settings["pixels"],
            THREADS=settings["threads"],
            MAXIMUM=isinstance(operator, Pool) and operator.maximum,
            CONSTANT_RIGHT=isinstance(operator, Depthwise) and operator.constant_right,
        )
        batch, height, width, _ = map(extents.plain, anchor.result.shape)
        runs = extents.ceil_div(width, settings["pixels"])
        work = extents.product([batch, height, runs, source.columns // source.vector])
        blocks = extents.ceil_div(work, settings["threads"])
        return source.launch("window", target, blocks, settings["threads"])


def _window_parts(
    operator: Depthwise | Pool, dtype: str, widest: int, load: float
) -> list[tuple[int, int]]:
    """A thread's pixels and channels, the best first. `load` is a multiprocessor's results."""
    middle = [(1, widest), (2, widest // 2)]
    narrow = [(1, widest // 2), (1, widest // 4)]
    is_weighted = isinstance(operator, Depthwise)
    is_long = is_weighted and dtype in HALVES and math.prod(operator.window) >= _MANY_TAPS
    if is_weighted and not is_long:  # Two pixels share their weights and most inputs.
        middle.reverse()
    sizes = [size for size in ((4, widest), (2, widest), *middle, *narrow) if size[1]]
    if dtype in BYTES and widest == 8:  # They are widened to floats.
        sizes.sort(key=lambda size: size != (2, 4))
    # The most work for a thread that still leaves enough threads, or else the least.
    sizes.sort(key=lambda size: max(_BUSY_THREADS // 2 - load / math.prod(size), 0))
    return sorted(sizes, key=lambda size: is_long and size in narrow)


class CudaMean(TemplateRule):
    source = "cuda.mean"
    operators = (SpatialMean,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        batch, height, width, channels = anchor.operands("first")[0].shape
        if not extents.is_static(channels):
            return []
        vectors = kernel.size(batch * channels) // widest_vector(kernel, channels)
        pixels = kernel.size(height * width)
        across = next((n for n in (8, 4, 2) if vectors // n >= multiprocessors(target) // 2), 1)
        threads = next((n for n in (128, 256, 512) if pixels * across <= 4 * n), 1024)
        pairs = [(across, threads), *itertools.product((1, 2, 8), (128, 512, 1024))]
        return [{"across": a, "threads": t} for a, t in dict.fromkeys(pairs)]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        image, across, threads = (
            anchor.operands("first")[0],
            settings["across"],
            settings["threads"],
        )
        source = CudaSource(kernel, [anchor.result], widest_vector(kernel, image.shape[3]))
        source.operands(source=image)
        source.sizes(rows=source.rows, pixels=extents.product(image.shape[1:3]))
        source.constants(N=source.columns, ACROSS=across, THREADS=threads)
        blocks = source.rows * extents.ceil_div(source.columns // source.vector, across)
        shared = threads // 32 * across * source.vector * 4 + 16
        return source.launch("spatial_mean", target, blocks, threads, shared)


class CudaElementwise:
    source = "cuda.elementwise"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not kernel.blocks or not all(map(is_spatial, kernel.blocks)):
            return []
        shape = result_of(kernel).shape
        widest, count = widest_vector(kernel, shape[-1] if shape else 1), extents.product(shape)
        vectors = list(dict.fromkeys([widest, max(widest // 4, 1)]))
        # If a thread has a whole short row, its columns are constants, and so are their divisions.
        if widest == 8 and extents.equal(shape[-1], 16):
            vectors.insert(0, 16)
        is_small = kernel.size(count) < 4 * _BUSY_THREADS * multiprocessors(target)
        sizes = [256, 128]
        if is_small and not kernel.is_guessed(count):
            vectors, sizes = vectors[::-1], sizes[::-1]
        return [{"vector": vector, "threads": n} for n in sizes for vector in vectors]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, None, target, settings))

    def launches(
        self, kernel: FusedKernel, anchor: None, target: Target, settings: Settings
    ) -> list[Launch]:
        source = CudaSource(kernel, [], settings["vector"])
        return [source.launch_elementwise(target, settings["threads"])]
