"""Matrix products and convolutions, as register tiles over panels of the right operand.

A convolution is the product of its output pixels, each a few runs of a padded NHWC image, with
its filters. A task is one panel times one block of tiles. Threads take tasks in order, so they
share the rows where there are several blocks, and otherwise the panels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    least,
    load,
    load_wide,
    parts,
    quotient,
    remainder,
    shape_of,
    unravel,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.tile import (
    LEAST_STEPS_BETWEEN,
    IntegerTile,
    PairTile,
    Panel,
    Rows,
    Tile,
    tile_heights,
)
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.dtypes import BYTES, HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import (
    Conv,
    DotConv,
    DotMatmul,
    Matmul,
    PanelConv,
    PanelMatmul,
)
from tensorkiln_compiler.schedules.candidate import Settings

# What stays in a core's own cache, the second level, beside the operand that streams through it.
_CACHED_BYTES = 160 << 10
_STREAMED_ROWS, _LEAST_BLOCK = 256, 3
# Tiles in a block, where weights stay in the cache: enough for most epilogues to overlap a tile.
_SHORT_BLOCKS = range(12, 3, -1)
# Rows that are copied into panels side by side: few enough for the CPU to prefetch each.
_PACKED_ROWS = 8
# A narrow product does so little with each row that rows should stay with one core from layer to
# layer, if each core then has tiles enough to be worth reading every weight.
_NARROW, _SHARE_TILES = 256, 8
# Fewer tiles do not fetch the whole of the next panel, at one line each time.
_PREFETCHING_TILES = 15
_IN_RUNS = (DotMatmul, DotConv)


@dataclass(frozen=True)
class Sizes:
    """`batches` products of `[rows, depth]` and `[depth, columns]`."""

    batches: Extent
    rows: Extent
    depth: Extent
    columns: Extent
    width: int

    @property
    def panels(self) -> Extent:
        return parts(self.columns, self.width)

    def typical(self, kernel: FusedKernel) -> Sizes:
        sizes = (self.batches, self.rows, self.depth, self.columns)
        batches, rows, depth, columns = (max(1, kernel.size(size)) for size in sizes)
        return Sizes(batches, rows, depth, columns, self.width)


class Product:
    source = "cpu.product"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor, machine = find_anchor(kernel), Machine.of(target)
        if anchor is None or not isinstance(anchor.operator, Matmul | Conv):
            return []
        machine = machine.for_integers() if isinstance(anchor.operator, _IN_RUNS) else machine
        sizes = product_sizes(anchor, kernel, machine)
        return tilings(machine, sizes.typical(kernel), extents.is_static(sizes.rows))

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None
        operator, epilogue = anchor.operator, Epilogue(code, kernel, anchor)
        sizes, (left, right) = product_sizes(anchor, kernel, machine), anchor.operands()
        parallel = machine.is_worth_threads(kernel, kernel.flops / 2)
        if not isinstance(operator, PanelMatmul | PanelConv):
            right = _pack(code, right, sizes, isinstance(operator, Conv), parallel)
        run = shape_of(right)[-1] if isinstance(operator, _IN_RUNS) else 1
        if isinstance(operator, Conv):
            rows = _pixels(code, operator, left, sizes, run, parallel)
        else:
            rows = _matrix_rows(code, left, sizes, run, parallel)

        def finish(batch: Value, row: Value, column: Value, value: Value) -> None:
            if isinstance(operator, Conv):
                epilogue.store(row, batch * sizes.columns + column, value)
            else:
                epilogue.store(batch * sizes.rows + row, column, value)

        tile = Tile(settings["height"], sizes.width, machine.lanes)
        if str(right.dtype) == "bfloat16" and run == 2:
            tile = PairTile(tile.height, tile.width, machine.lanes, run)
        elif isinstance(operator, _IN_RUNS):
            lines = 2 if sizes.typical(kernel).rows < _PREFETCHING_TILES * tile.height else 1
            tile = IntegerTile(tile.height, tile.width, machine.for_integers().lanes, run, lines)
        multiply(code, tile, sizes, settings, parallel, rows, right, finish, machine.is_x86)
        return epilogue.finish()


def tilings(machine: Machine, sizes: Sizes, fixed_rows: bool = True) -> list[Settings]:
    """`height` is the rows of a tile, and `block` the tiles that take each panel in turn."""
    most = machine.most_rows(sizes.width)
    heights = tile_heights(machine, sizes.width, sizes.rows) if fixed_rows else [most]
    tiles = -(-sizes.rows // heights[0])
    if 4 * sizes.depth * sizes.columns <= _CACHED_BYTES:
        block, prefetch = 1, False
        if machine.is_x86 and sizes.depth >= LEAST_STEPS_BETWEEN * heights[0]:
            even = (
                n for n in _SHORT_BLOCKS if _is_even(sizes, parts(tiles, n), machine.cores, 0.98)
            )
            block = next(even, 1)
    else:
        block, prefetch = _STREAMED_ROWS // most, True
        if min(sizes.depth, sizes.columns) <= _NARROW and tiles >= _SHARE_TILES * machine.cores:
            block = parts(tiles, parts(tiles, block * machine.cores) * machine.cores)
        while block > _LEAST_BLOCK and not _is_even(sizes, parts(tiles, block), machine.cores):
            block -= 1
    best = {"height": heights[0], "block": block, "prefetch": prefetch}
    blocks = [min(tiles, count) for count in (1, 4, 11, 22, 44, 128)]
    others = [{"block": count} for count in dict.fromkeys(blocks) if count != min(tiles, block)]
    others += [{"prefetch": not prefetch}, *({"height": height} for height in heights[1:])]
    return [best, *(best | change for change in others)]


def _is_even(sizes: Sizes, blocks: int, cores: int, busy: float = 0.9) -> bool:
    """Whether equal numbers of tasks keep the cores busy for this share of the time."""
    tasks = sizes.batches * blocks * sizes.panels
    return bool(tasks >= busy * parts(tasks, cores) * cores)


def multiply(
    code: Code,
    tile: Tile,
    sizes: Sizes,
    settings: Settings,
    parallel: bool,
    rows_of: Callable[[Value], Rows],
    panels: Buffer,
    finish: Callable[[Value, Value, Value, Value], None],
    may_overlap: bool = False,
) -> None:
    """`panels` is `[batches, panels, depth, width]`. `finish` gets batch, row, column and sum.

    With overlap, a tile is finished row by row among the steps of the next one in its block. That
    work then uses the units that products leave idle, and its waits for memory hold nothing up.
    """
    tiles = parts(sizes.rows, tile.height)
    blocks = parts(tiles, settings["block"]) if settings["block"] else 1
    length = sizes.depth * sizes.width
    with code.loop(sizes.batches * blocks * sizes.panels, parallel=parallel) as task:
        batch, block, number = code.unravel(task, [sizes.batches, blocks, sizes.panels])
        rows, panel = rows_of(batch), Panel(panels, (batch * sizes.panels + number) * length)
        if extents.is_one(blocks):
            begin, count = 0, tiles
        elif settings["block"] == 1:
            begin, count = block, 1
        else:
            begin = code.keep(quotient(block * tiles, blocks))
            count = code.keep(quotient((block + 1) * tiles, blocks) - begin)
        sums = tile.room(code)

        def finish_row(first: Value, row: Value) -> None:
            for lane in code.strip(number, sizes.width, sizes.columns):
                value = load(sums, row * tile.width + lane)
                finish(batch, first + row, number * tile.width + lane, value)

        def finish_earlier(row: Value) -> None:
            with code.when(row < unfinished):
                finish_row(first - tile.height, row)

        overlaps = may_overlap and not extents.is_one(count) and tile.steps_between(rows) > 0
        with code.loop(count) as step:
            if settings["prefetch"]:
                # The first tiles fetch the next panel between them, so that none waits for memory.
                ahead = least(step * tile.prefetched(rows, panels), length)
                upcoming = panel.start + length + remainder(ahead, tirx.max(length, 1))
                panel = replace(panel, upcoming=code.keep(upcoming))
            first = code.keep((begin + step) * tile.height)
            unfinished = code.keep(least(step, 1) * tile.height) if overlaps else 0
            height = tile.fill(code, sums, rows, first, panel, finish_earlier if overlaps else None)
            with code.when(not overlaps or step + 1 >= count), code.loop(height) as row:
                finish_row(first, row)


def product_sizes(anchor: Anchor, kernel: FusedKernel, machine: Machine) -> Sizes:
    operator, (*outer, columns) = anchor.operator, shape_of(anchor.result)
    left, right = map(shape_of, anchor.operands())
    if isinstance(operator, _IN_RUNS):
        groups, runs = (right[0], right[2:-2]) if isinstance(operator, Conv) else (1, right[1:-2])
        rows, columns = extents.product(outer), quotient(columns, groups)
        return Sizes(groups, rows, extents.product(runs), columns, right[-2])
    packed = isinstance(operator, PanelMatmul | PanelConv)
    if isinstance(operator, Conv):
        batches, columns = operator.groups, quotient(columns, operator.groups)
        depth = extents.product(right[-4:-1] if packed else right[:-1])
    elif packed or len(right) == 2:
        batches, depth = 1, left[-1]
    else:
        batches, depth, outer = extents.product(outer[:-1]), left[-1], outer[-1:]
    width = right[-1] if packed else machine.panel_width(max(1, kernel.size(columns)))
    return Sizes(batches, extents.product(outer), depth, columns, width)


def _pack(code: Code, right: Buffer, sizes: Sizes, grouped: bool, parallel: bool) -> Buffer:
    """Copies a right operand that is not a constant into panels."""
    panels = code.workspace(sizes.batches * sizes.panels * sizes.depth * sizes.width)
    stride = shape_of(right)[-1]
    bands = parts(sizes.depth, _PACKED_ROWS)
    with code.loop(sizes.batches * bands * sizes.panels, parallel=parallel) as task:
        batch, band, number = code.unravel(task, [sizes.batches, bands, sizes.panels])
        start = batch * (sizes.columns if grouped else sizes.depth * stride) + number * sizes.width
        with code.loop(least(sizes.depth - band * _PACKED_ROWS, _PACKED_ROWS)) as step:
            k = band * _PACKED_ROWS + step
            target = ((batch * sizes.panels + number) * sizes.depth + k) * sizes.width
            pack_row(code, sizes, number, right, start + k * stride, panels, target)
    return panels


def pack_row(
    code: Code, sizes: Sizes, number: Value, right: Buffer, source: Value, panel: Buffer, at: Value
) -> None:
    """One row of the panel of this number, with zeros beyond the last column."""
    if not extents.equal(remainder(sizes.columns, sizes.width), 0):
        with code.lanes(sizes.width) as lane:
            code.store(panel, at + lane, 0)
    for lane in code.strip(number, sizes.width, sizes.columns):
        code.store(panel, at + lane, load_wide(right, source + lane))


def _read_as(operand: Buffer, run: int) -> str:
    """The type in which a tile reads the left operand."""
    dtype = str(operand.dtype)
    if run == 2 and dtype in BYTES:
        return "int16"
    return "float32" if run == 1 and dtype in HALVES else dtype


def _matrix_rows(
    code: Code, left: Buffer, sizes: Sizes, run: int, parallel: bool
) -> Callable[[Value], Rows]:
    if (dtype := _read_as(left, run)) != str(left.dtype):
        length = sizes.depth * run
        narrow, left = left, code.workspace(sizes.batches * sizes.rows * length, dtype)
        with code.loop(sizes.batches * sizes.rows, parallel=parallel) as row:
            for k, _ in code.strips(length, sizes.width):
                code.store(left, row * length + k, load(narrow, row * length + k).astype(dtype))
    return lambda batch: Rows(
        left, sizes.rows, sizes.depth, lambda row: (batch * sizes.rows + row) * sizes.depth
    )


def _pixels(
    code: Code, conv: Conv, image: Buffer, sizes: Sizes, run: int, parallel: bool
) -> Callable[[Value], Rows]:
    batch, height, width, channels = shape_of(image)
    output = [batch, *conv.output_size(height, width)]
    dtype = _read_as(image, run)
    if any(conv.padding) or dtype != str(image.dtype):
        image, height, width = _pad(code, image, conv, dtype, sizes.width, parallel)
    channels = quotient(channels, run)
    depth = quotient(sizes.depth, conv.window[0] * conv.window[1])
    # The taps of one row of the window lie side by side, unless something comes between them.
    across = 1 if conv.groups == conv.dilation[1] == 1 else conv.window[1]

    def start(pixel: Value) -> Value:
        n, y, x = unravel(pixel, output)
        return ((n * height + y * conv.strides[0]) * width + x * conv.strides[1]) * channels

    def run_start(number: Value) -> Value:
        ky, kx = unravel(number, [conv.window[0], across])
        return (ky * conv.dilation[0] * width + kx * conv.dilation[1]) * channels

    return lambda group: Rows(
        image,
        sizes.rows,
        depth * (conv.window[1] // across),
        lambda pixel: start(pixel) + group * depth,
        conv.window[0] * across,
        run_start,
    )


def _pad(
    code: Code, image: Buffer, conv: Conv, dtype: str, lanes: int, parallel: bool
) -> tuple[Buffer, Extent, Extent]:
    """A copy of the image with its border, and that copy's height and width."""
    batch, height, width, channels = shape_of(image)
    top, left, bottom, right = conv.padding
    rows, columns = height + (top + bottom), width + (left + right)
    # TVM would hold a kernel's own bfloat16 in float32, so pairs of it are copied as bits.
    as_bits = dtype == "bfloat16"
    padded = code.workspace(batch * rows * columns * channels, "uint16" if as_bits else dtype)
    with code.loop(batch * rows, parallel=parallel) as line:
        n, y = code.unravel(line, [batch, rows])
        target = line * columns * channels
        with code.loop(columns * channels) as x:
            code.store(padded, target + x, conv.fill if isinstance(conv, DotConv) else 0)
        with code.when(tirx.all(y >= top, y < height + top)):
            source = (n * height + y - top) * width * channels
            for x, _ in code.strips(width * channels, lanes):
                value = load(image, source + x)
                value = tirx.reinterpret("uint16", value) if as_bits else value.astype(dtype)
                code.store(padded, target + left * channels + x, value)
    return padded, rows, columns
