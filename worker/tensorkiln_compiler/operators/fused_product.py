"""A transformer's linear layer, with the neighbours that no epilogue could take in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import ROLE, Operator, reduce_axis, tensor, times, wide
from tensorkiln_compiler.operators.packed import PackedMatmul
from tensorkiln_compiler.operators.reduction import Normalize

ROTARY = "rotary"
# By the name of Relax's operator.
GATES: dict[str, Callable[[Any], tirx.Expr]] = {
    "nn.silu": lambda x: x * tirx.sigmoid(x),
    "nn.gelu": lambda x: x * (0.5 + 0.5 * tirx.erf(x * 0.5**0.5)),
    "nn.gelu_tanh": lambda x: (
        x * (0.5 + 0.5 * tirx.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    ),
    "nn.relu": lambda x: tirx.max(x, 0.0),
    "sigmoid": tirx.sigmoid,
}


@dataclass(frozen=True)
class FusedMatmul(Operator):
    """`left[..., K]` times constant weights that have `columns` columns, in fp32.

    After `left` it takes, in this order:

    - The weights: `[columns, K]`, or those of `PackedMatmul` if `packing` has their bits, block and
      number of tensors.
    - If `norm` has an epsilon and whether to centre: the scale of a norm of `left`, and if centred
      its shift.
    - If `biased`: a bias for each column of the result, and one for its partner. Only with pairs.
    - If `pairing` is `ROTARY`: the cosines and the sines, which broadcast to the rows.

    With `pairing`, runs of `distance` columns alternate with their partners. One of `GATES` makes
    each pair `gate(first) * second`. `ROTARY` turns the pairs among the first `turned` columns.
    """

    name: ClassVar[str] = "fused_dense"
    constant_right: ClassVar[bool] = True
    columns: int
    tf32: bool = False
    packing: Sequence[int] = ()
    norm: Sequence[float] = ()
    pairing: str = ""
    distance: int = 0
    turned: int = 0
    biased: bool = False

    @property
    def weight_count(self) -> int:
        return self.packing[2] if self.packing else 1

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        left, weights = inputs[0], inputs[1 : 1 + self.weight_count]
        rest, right = iter(inputs[1 + self.weight_count :]), weights[0]
        if self.packing:
            packed = PackedMatmul(self.packing[0], self.packing[1], self.columns)
            right = _part(
                "unpacked",
                [self.columns, left.shape[-1]],
                lambda n, k: packed.weight(weights, n, k).astype(left.dtype),
            )
        rows, k = self._normed(left, rest) if self.norm else left, reduce_axis(left.shape[-1], "k")
        product = tensor(
            [*left.shape[:-1], self.columns],
            lambda *i: te.sum(times(rows(*i[:-1], k), right[i[-1], k]), axis=k),
            "product",
            {ROLE: "product"} | ({} if self.pairing else self.annotation()),
        )
        return self._paired(product, rest) if self.pairing else product

    def _normed(self, left: te.Tensor, rest: Iterator[te.Tensor]) -> te.Tensor:
        norm = Normalize(self.norm[0], bool(self.norm[1]))
        standard = norm.standardized(left, {ROLE: "standard"})
        scale, shift = next(rest), next(rest) if norm.centred else None

        def element(*index: Any) -> tirx.Expr:
            value = standard(*index) * scale[index[-1]]
            return (value if shift is None else value + shift[index[-1]]).astype(left.dtype)

        return _part("normed", left.shape, element)

    def _paired(self, product: te.Tensor, rest: Iterator[te.Tensor]) -> te.Tensor:
        step, is_rotary = self.distance, self.pairing == ROTARY
        shape = [*product.shape[:-1], self.columns if is_rotary else self.columns // 2]

        def side(name: str, number: int) -> Callable[..., tirx.Expr]:
            def column(c: Any) -> Any:
                run = c // (2 * step) * 2 + (c // step + number) % 2
                return (run if is_rotary else c // step * 2 + number) * step + c % step

            values = _part(name, shape, lambda *i: product(*i[:-1], column(i[-1])))
            bias = next(rest) if self.biased else None
            return values if bias is None else lambda *i: values(*i) + bias[i[-1]]

        own, partner, tables = side("own", 0), side("partner", 1), list(rest)

        def element(*index: Any) -> tirx.Expr:
            if not is_rotary:
                return GATES[self.pairing](own(*index)) * partner(*index)
            cos, sin = (_angle(table, index) for table in tables)
            other = tirx.Select(index[-1] // step % 2 < 1, -partner(*index), partner(*index))
            return tirx.Select(
                index[-1] < self.turned, own(*index) * cos + other * sin, own(*index)
            )

        return tensor(shape, element, self.name, self.annotation())


def _part(role: str, shape: Sequence[Any], value: Callable[..., tirx.Expr]) -> te.Tensor:
    return tensor(shape, value, role, {ROLE: role})


def _angle(table: te.Tensor, index: Sequence[Any]) -> tirx.Expr:
    rows = zip(table.shape[:-1], index[-len(table.shape) : -1], strict=True)
    return wide(
        table(*(0 if extents.is_one(n) else i for n, i in rows), index[-1] % table.shape[-1])
    )
