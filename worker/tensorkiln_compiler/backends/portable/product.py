"""Matrix products and convolutions, as tiles in shared memory and sums in registers.

A convolution is the product of its output pixels, each gathered from under its window, with its
filters. While one step along the depth is multiplied, the next is on its way into registers. Where
there are few tiles, several blocks share each one's depth, and a second launch adds their parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.portable.writer import Writer
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.lowering.opaque import Expr
from tensorkiln_compiler.operators import Conv, Matmul
from tensorkiln_compiler.schedules.candidate import Settings

_STEP, _RUN = 16, 4
# The rows and columns of a block's tile, and then of a thread's.
_SHAPES = [(128, 64, 8, 8), (64, 64, 8, 4), (64, 32, 4, 4), (32, 32, 4, 4), (16, 32, 2, 4)]
_TILES = {f"{shape[0]}x{shape[1]}": shape for shape in _SHAPES}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
# The device is not known, so the rule assumes a large one. On a small one, splitting costs little.
_WANTED_BLOCKS, _LEAST_STEPS_IN_PART = 256, 4

# Given a step along the depth, gives a function from one of a thread's rows to its element there.
Fetch = Callable[[Expr], Callable[[Expr], Expr]]


@dataclass(frozen=True)
class _Sizes:
    """`batches` products of `[rows, depth]` and `[depth, columns]`. A group is one of them."""

    batches: Extent
    rows: Extent
    depth: Extent
    columns: Extent

    @staticmethod
    def of(anchor: Anchor) -> _Sizes:
        *outer, columns = map(extents.plain, anchor.result.shape)
        left, right = ([*map(extents.plain, each.shape)] for each in anchor.operands())
        if isinstance(anchor.operator, Conv):
            groups = anchor.operator.groups
            return _Sizes(
                groups, extents.product(outer), extents.product(right[:3]), columns // groups
            )
        if len(right) == 2:
            return _Sizes(1, extents.product(outer), left[-1], columns)
        return _Sizes(extents.product(outer[:-1]), outer[-1], left[-1], columns)


class TiledProduct:
    source = "portable.product"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if anchor is None or not isinstance(anchor.operator, Matmul | Conv):
            return []
        batches, rows, depth, columns = (
            max(1, kernel.size(x)) for x in vars(_Sizes.of(anchor)).values()
        )
        steps = -(-depth // _STEP)

        def cost(option: tuple[str, int]) -> float:
            """In multiply-adds, of which a load from shared memory is worth about two."""
            (height, width, down, across), split = _TILES[option[0]], option[1]
            blocks = batches * -(-rows // height) * -(-columns // width) * split
            step = height * width * (1 + 2 * (down + across) / (down * across)) + 3000
            adding = batches * rows * columns * split + 5e6 if split > 1 else 0
            return max(blocks, _WANTED_BLOCKS) * (-(-steps // split) + 2) * step + adding

        splits = [n for n in _SPLITS if n == 1 or steps >= n * _LEAST_STEPS_IN_PART]
        options = [(tile, split) for tile in _TILES if fits(tile, target) for split in splits]
        return [{"tile": tile, "split": split} for tile, split in sorted(options, key=cost)]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        return _Product(kernel, anchor, _TILES[settings["tile"]], settings["split"]).write()


def fits(tile: str, target: Target) -> bool:
    height, width, down, across = _TILES[tile]
    threads, shared = height * width // (down * across), 4 * _STEP * (height + _RUN + width)
    limits = target.resolved
    return bool(
        threads <= limits["max_num_threads"] and shared <= limits["max_shared_memory_per_block"]
    )


class _Product:
    def __init__(
        self, kernel: FusedKernel, anchor: Anchor, tile: Sequence[int], split: int
    ) -> None:
        self._code = code = Writer(kernel)
        self._operator, (self._left, self._right) = anchor.operator, anchor.operands()
        self._sizes = _Sizes(*map(code.index, vars(_Sizes.of(anchor)).values()))
        self._height, self._width, self._down, self._across = tile
        self._split, self._threads = split, tile[0] * tile[1] // (tile[2] * tile[3])
        # How many elements of each operand a thread brings in for each step.
        self._lefts, self._rights = (_STEP * side // self._threads for side in tile[:2])

    def write(self) -> tirx.PrimFunc:
        code, sizes, split = self._code, self._sizes, self._split
        count = code.index(extents.product(code.result.shape))
        parts = code.array(count * split, scope="global") if split > 1 else None
        grid = [
            split,
            sizes.batches,
            _parts(sizes.rows, self._height),
            _parts(sizes.columns, self._width),
        ]
        with code.launch(extents.product(grid), self._threads) as (block, thread):
            part, batch, down, across = map(code.keep, code.unravel(block, grid))
            top, first = down * self._height, across * self._width
            sums = self._multiply(thread, part, batch, top, first)

            def finish(row: Expr, column: Expr, value: Expr) -> None:
                if isinstance(self._operator, Conv):
                    column = batch * sizes.columns + column
                else:
                    row = batch * sizes.rows + row
                *outer, length = code.result.shape
                position = row * code.index(length) + column
                if parts is None:
                    code.store_result(position, [*code.unravel(row, outer), column], value)
                else:
                    code.store(parts, part * count + position, value)

            with code.unrolled(self._down) as i, code.unrolled(self._across) as j:
                row, column = top + self._row_of(thread, i), first + self._column_of(thread, j)
                with code.when(tirx.all(row < sizes.rows, column < sizes.columns)):
                    finish(row, column, code.load(sums, i * self._across + j))
        if parts is not None:
            with code.each_result(self._threads) as (position, element):
                total = sum(code.load(parts, n * count + position) for n in range(split))
                code.store_result(position, element, code.keep(total))
        return code.finish()

    def _row_of(self, thread: Expr, number: Expr) -> Expr:
        return tirx.truncdiv(thread, self._width // self._across) * self._down + number

    def _column_of(self, thread: Expr, number: Expr) -> Expr:
        """In runs, so that neighbouring threads read neighbouring vectors."""
        lanes = self._width // self._across
        run = tirx.truncdiv(number, _RUN) * lanes + tirx.truncmod(thread, lanes)
        return run * _RUN + tirx.truncmod(number, _RUN)

    def _multiply(self, thread: Expr, part: Expr, batch: Expr, top: Expr, first: Expr) -> tirx.Var:
        code, down, across, pitch = self._code, self._down, self._across, self._height + _RUN
        left_tile = code.array(_STEP * pitch, scope="shared")
        right_tile = code.array(_STEP * self._width, scope="shared")
        lefts, rights, sums = map(code.array, (self._lefts, self._rights, down * across))
        # A thread brings in several rows at one depth, and one column at several.
        left_row, left_k = code.unravel(thread, [1, _STEP])
        right_k, right_column = code.unravel(thread, [1, self._width])
        row_step, k_step = self._threads // _STEP, self._threads // self._width
        rows = self._pixels if isinstance(self._operator, Conv) else self._matrix_rows
        fetch_left = rows(batch, lambda n: top + left_row + n * row_step)
        right_at = self._right_column(batch, first + right_column)
        length = _parts(_parts(self._sizes.depth, _STEP), self._split)

        def fetch(step: Expr) -> None:
            start = (part * length + step) * _STEP
            element = fetch_left(start + left_k)
            with code.unrolled(self._lefts) as n:
                code.store(lefts, n, element(n))
            with code.unrolled(self._rights) as n:
                code.store(rights, n, right_at(start + right_k + n * k_step))

        with code.unrolled(down * across) as n:
            code.store(sums, n, tirx.const(0, "float32"))
        fetch(code.index(0))
        with code.loop(length) as step:
            code.synchronize()
            with code.unrolled(self._lefts) as n:
                code.store(left_tile, left_k * pitch + left_row + n * row_step, code.load(lefts, n))
            with code.unrolled(self._rights) as n:
                place = (right_k + n * k_step) * self._width + right_column
                code.store(right_tile, place, code.load(rights, n))
            code.synchronize()
            with code.when(step + 1 < length):
                fetch(step + 1)
            with code.loop(_STEP) as k:
                a, b = code.array(down), code.array(across)
                with code.unrolled(down) as i:
                    code.store(a, i, code.load(left_tile, k * pitch + self._row_of(thread, i)))
                with code.unrolled(across) as j:
                    code.store(
                        b, j, code.load(right_tile, k * self._width + self._column_of(thread, j))
                    )
                with code.unrolled(down) as i, code.unrolled(across) as j:
                    product = code.load(a, i) * code.load(b, j)
                    code.store(sums, i * across + j, code.load(sums, i * across + j) + product)
        return sums

    def _or_zero(self, condition: Expr, buffer: tirx.Var, position: Expr) -> Expr:
        value = self._code.load(buffer, position).astype("float32")
        return tirx.if_then_else(condition, value, tirx.const(0, "float32"))

    def _for_each_row(self, formula: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        code = self._code
        values = code.array(self._lefts, code.index_type)
        with code.unrolled(self._lefts) as n:
            code.store(values, n, formula(n))
        return lambda n: code.load(values, n)

    def _matrix_rows(self, batch: Expr, row_of: Callable[[Expr], Expr]) -> Fetch:
        """Rows past the end repeat the last. Their sums are not stored."""
        rows, depth = self._sizes.rows, self._sizes.depth
        start = self._for_each_row(lambda n: (batch * rows + tirx.min(row_of(n), rows - 1)) * depth)
        return lambda k: lambda n: self._or_zero(k < depth, self._left, start(n) + k)

    def _pixels(self, group: Expr, row_of: Callable[[Expr], Expr]) -> Fetch:
        code, conv = self._code, self._operator
        assert isinstance(conv, Conv)
        _, height, width, channels = map(code.index, self._left.shape)
        own = extents.plain(self._right.shape[2])

        def pixel(n: Expr) -> list[Expr]:
            row = tirx.min(row_of(n), self._sizes.rows - 1)
            return code.unravel(row, list(code.result.shape)[:3])

        image = self._for_each_row(lambda n: pixel(n)[0] * height)
        y = self._for_each_row(lambda n: pixel(n)[1] * conv.strides[0] - conv.padding[0])
        x = self._for_each_row(lambda n: pixel(n)[2] * conv.strides[1] - conv.padding[1])

        def fetch(k: Expr) -> Callable[[Expr], Expr]:
            ky, kx, channel = map(code.keep, code.unravel(k, [*conv.window, own]))

            def element(n: Expr) -> Expr:
                row, column = y(n) + ky * conv.dilation[0], x(n) + kx * conv.dilation[1]
                inside = (row >= 0, row < height, column >= 0, column < width) * any(conv.padding)
                position = ((image(n) + row) * width + column) * channels + group * own + channel
                return self._or_zero(tirx.all(k < self._sizes.depth, *inside), self._left, position)

            return element

        return fetch

    def _right_column(self, batch: Expr, column: Expr) -> Callable[[Expr], Expr]:
        code, depth, columns = self._code, self._sizes.depth, self._sizes.columns
        stride = code.index(self._right.shape[-1])
        per_batch = columns if isinstance(self._operator, Conv) else depth * columns
        start = code.keep(batch * per_batch + tirx.min(column, columns - 1))
        return lambda k: self._or_zero(k < depth, self._right, start + k * stride)


def _parts(length: Any, size: int) -> Expr:
    return tirx.truncdiv(length + (size - 1), size)
