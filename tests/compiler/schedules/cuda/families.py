"""A model for each kernel family, with odd sizes, and the settings to try it with."""

from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from tensorkiln_compiler.backends.cuda.gemm_space import Tiling


class Family(NamedTuple):
    source: str
    text: str
    weights: dict
    settings: tuple = ({},)
    """Changes to the untuned pick, one for each run."""
    dtype: str = "float16"
    spec: dict = {}  # noqa: RUF012
    target: str = "h100"
    prepare: Callable = lambda kernel, arrays: None
    """Makes random operands into ones that the kernel may be given."""


def tiling(math, rows, columns, stages, split=1, tma=False, slices=1):
    return asdict(Tiling(math, rows, columns, stages, split, tma, slices))


def persistent(rows, columns, stages=3, **options):
    return asdict(Tiling("persistent", rows, columns, stages, 1, True, **options))


def _roots_of_unity(kernel, arrays):
    angles = -2 * np.pi * np.arange(len(arrays[0])) / len(arrays[0])
    arrays[0][...] = np.stack([np.cos(angles), np.sin(angles)], -1)


def _whole_steps(kernel, arrays):
    """Scales are powers of two, so that sums are exact and many fall halfway between two steps."""
    rng = np.random.default_rng(2)
    for array in arrays[:-1]:
        if array.dtype.kind == "f":
            array[...] = 2.0 ** rng.integers(-7, -4, array.shape)
        else:
            array[...] = rng.integers(0, 256, array.shape).astype(array.dtype)
    arrays[0] >>= 4


def _band(kernel, arrays):
    """A query sees the 30 keys before it, so the first sees none."""
    mask = next(array for array in arrays if array.dtype == bool)
    mask[...] = np.triu(np.tril(np.ones_like(mask), -1), -30)


_IN_STEPS = """({kind}{x} x, {kind}{y} r) => ({kind}{y} y) {{
    a = DequantizeLinear(x, step)  k = DequantizeLinear(w, step)  s = DequantizeLinear(r, step)
    p = {product}(a, k)  q = Add(p, s)  y = QuantizeLinear(q, step, zero) }}"""


def _in_steps(kind, product, x, w, y, *settings):
    text = _IN_STEPS.format(kind=kind, product=product, x=x, y=y)
    weights = {"w": np.ones(w, "int8"), "step": 0.25, "zero": np.zeros((), kind)}
    return Family("cuda.gemm", text, weights, settings, "float32", prepare=_whole_steps)


_DENSE = """(T[3, 47, 330] x, T[3, 47, 72] r) => (T[3, 47, 72] y) {
    p = MatMul(x, w)  q = Add(p, b)  g = Gelu(q)  y = Add(g, r) }"""
_DENSE_WEIGHTS = {"w": (330, 72), "b": (72,)}
_CONV = """(T[2, 24, 13, 11] x) => (T[2, 40, 7, 5] y) {
    c = Conv<strides=[2, 2], pads=[1, 2, 1, 0], dilations=[1, 2]>(x, w, b)  y = Relu(c) }"""
_CONV_WEIGHTS = {"w": (40, 24, 3, 3), "b": (40,)}
_ATTENTION = """(T[{b}, {s}, 48] x, {mask}) => (T[{b}, {s}, 48] y) {{
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
    qh = Transpose<perm=[0, 2, 1, 3]>(q4)  kh = Transpose<perm=[0, 2, 3, 1]>(k4)
    vh = Transpose<perm=[0, 2, 1, 3]>(v4)
    d = MatMul(qh, kh)  s = Mul(d, scale)  m = {masking}  p = Softmax<axis=-1>(m)
    o = MatMul(p, vh)  t = Transpose<perm=[0, 2, 1, 3]>(o)  y = Reshape(t, join) }}"""
_ATTENTION_WEIGHTS = {
    **dict.fromkeys(("wq", "wk", "wv"), (48, 48)),
    "split": [0, 0, 2, 24],
    "join": [0, 0, 48],
    "scale": 0.4,
    "low": -1e4,
}
# PyTorch's softmax in attention: zeros for a row that the mask leaves nothing of.
_SAFE_SOFTMAX = """u = Softmax<axis=-1>(m)  peak = ReduceMax(m, last)  blind = Equal(peak, low)
    p = Where(blind, zero, u)"""
_SAFE_WEIGHTS = {"last": [-1], "low": -np.inf, "zero": 0.0}
_BOUNDED = {"dims": {"n": {"typical": 3, "max": 8}, "s": {"typical": 37, "max": 100}}}

# Of the kernels that most models have, and that any card runs in some form.
COMMON = [
    "dense",
    "conv",
    "attention",
    "attention fp32",
    "layer norm",
    "depthwise",
    "mean",
    "embedding",
]
FAMILIES = {
    "dense": Family(
        "cuda.gemm",
        _DENSE,
        _DENSE_WEIGHTS,
        (
            tiling("wgmma", 128, 96, 3, tma=True),
            tiling("wgmma", 64, 48, 2, split=2, tma=True),
            tiling("mma", 16, 64, 4, split=3),
            tiling("mma", 128, 128, 2),
            tiling("fma", 32, 64, 2),
            persistent(64, 32, turns=True, cluster=2),
            persistent(128, 64, staged=True),
        ),
    ),
    "dense fp32": Family(
        "cuda.gemm",
        _DENSE,
        _DENSE_WEIGHTS,
        (tiling("fma", 128, 144, 2), tiling("fma", 16, 32, 3, split=4)),
        "float32",
    ),
    "dense tf32": Family(
        "cuda.gemm", _DENSE, _DENSE_WEIGHTS, dtype="float32", spec={"precision": "tf32"}
    ),
    "dense bf16": Family(
        "cuda.gemm",
        "(T[n, s, 64] x) => (T[n, s, 13] y) { y = MatMul(x, w) }",
        {"w": (64, 13)},
        (
            tiling("wgmma", 64, 16, 2, tma=True),
            tiling("mma", 32, 32, 2),
            persistent(128, 32, cluster=2, staged=True),
        ),
        "float32",
        {"precision": "bf16", **_BOUNDED},
    ),
    **{
        f"dense to {columns} columns": Family(
            "cuda.gemm",
            _DENSE.replace("72", str(columns)),
            {"w": (330, columns), "b": (columns,)},
            (persistent(128, 96, turns=True, staged=True), persistent(128, 64, staged=True)),
        )
        for columns in (101, 102)
    },
    "dense int8": _in_steps(
        "int8",
        "MatMul",
        [300, 48],
        [48, 192],
        [300, 192],
        persistent(64, 128, turns=True, line=64),
        persistent(128, 64, cluster=2, staged=True),
        persistent(64, 96, turns=True),
        tiling("mma", 64, 32, 3),
    ),
    "dense int8 to odd columns": _in_steps(
        "int8", "MatMul", [70, 48], [48, 75], [70, 75], persistent(64, 64, turns=True, staged=True)
    ),
    "conv uint8": _in_steps(
        "uint8",
        "Conv<pads=[1, 1, 1, 1]>",
        [2, 64, 5, 7],
        [64, 64, 3, 3],
        [2, 64, 5, 7],
        persistent(64, 64, turns=True, cluster=2, line=64),
    ),
    "one row": Family(
        "cuda.dots",
        "(T[2, 1100] x) => (T[2, 37] y) { p = MatMul(x, w)  y = Add(p, b) }",
        {"w": (1100, 37), "b": (37,)},
        ({"lanes": 128}, {"lanes": 32}),
        "float32",
    ),
    "one column": Family(
        "cuda.dots",
        "(T[n, s, 136] x) => (T[n, s, 1] y) { p = MatMul(x, w)  y = Sigmoid(p) }",
        {"w": (136, 1)},
        spec=_BOUNDED,
    ),
    "batched": Family(
        "cuda.gemm",
        "(T[n, s, 40] a, T[n, 40, 18] b) => (T[n, s, 18] y) { y = MatMul(a, b) }",
        {},
        ({}, persistent(64, 32, turns=True)),
        spec=_BOUNDED,
    ),
    "two inputs": Family(
        "cuda.gemm",
        "(T[2, 45, 100] a, T[2, 100, 76] b) => (T[2, 45, 76] y) { y = MatMul(a, b) }",
        {},
        (
            tiling("fma", 32, 64, 4, slices=8),
            tiling("fma", 64, 64, 2, split=2, slices=2),
            tiling("fma", 16, 32, 3),
        ),
        "float32",
    ),
    "conv": Family(
        "cuda.gemm",
        _CONV,
        _CONV_WEIGHTS,
        (
            tiling("wgmma", 64, 48, 4),
            tiling("wgmma", 128, 32, 3, split=2),
            tiling("mma", 64, 32, 3),
            persistent(64, 32, turns=True),
            persistent(128, 32, line=64),
        ),
    ),
    "first conv": Family(
        "cuda.gemm",
        """(T[1, 3, 21, 18] x) => (T[1, 16, 11, 9] y) {
            y = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, w) }""",
        {"w": (16, 3, 7, 7)},
        ({}, persistent(128, 32, cluster=2)),
    ),
    "grouped conv": Family(
        "cuda.gemm",
        """(T[n, 24, s, 6] x) => (T[n, 18, s, 6] y) {
            y = Conv<group=3, pads=[1, 1, 1, 1]>(x, w) }""",
        {"w": (18, 8, 3, 3)},
        dtype="float32",
        spec=_BOUNDED,
    ),
    "attention": Family(
        "cuda.attention",
        _ATTENTION.format(b=2, s=70, mask="T[2, 1, 1, 70] mask", masking="Add(s, mask)"),
        _ATTENTION_WEIGHTS,
        ({"warps": 4, "keys": 32}, {"warps": 2, "keys": 128}),
    ),
    "masked attention": Family(
        "cuda.attention",
        _ATTENTION.format(
            b="n", s="s", mask="bool[n, 1, s, s] mask", masking="Where(mask, s, low)"
        ),
        _ATTENTION_WEIGHTS,
        spec=_BOUNDED,
        target="a100",
    ),
    "safe attention": Family(
        "cuda.attention",
        _ATTENTION.format(
            b=1, s=37, mask="bool[1, 1, 37, 1] mask", masking="Where(mask, s, low)"
        ).replace("p = Softmax<axis=-1>(m)", _SAFE_SOFTMAX),
        _ATTENTION_WEIGHTS | _SAFE_WEIGHTS,
    ),
    "attention fp32": Family(
        "cuda.fma_attention",
        _ATTENTION.format(b=2, s=72, mask="T[2, 1, 1, 72] mask", masking="Add(s, mask)"),
        _ATTENTION_WEIGHTS,
        ({"rows": 8, "warps": 2, "keys": 64}, {"rows": 1, "warps": 4, "keys": 32}),
        "float32",
    ),
    "causal attention fp32": Family(
        "cuda.fma_attention",
        _ATTENTION.format(
            b="n", s="s", mask="bool[n, 1, s, s] mask", masking="Where(mask, s, low)"
        ).replace("p = Softmax<axis=-1>(m)", _SAFE_SOFTMAX),
        _ATTENTION_WEIGHTS | _SAFE_WEIGHTS | {"split": [0, 0, 1, 48]},
        ({}, {"rows": 2, "warps": 2, "keys": 32}),
        "float32",
        {"dims": {"n": {"typical": 2}, "s": {"typical": 101}}},
        prepare=_band,
    ),
    **{
        f"attention to given heads in {dtype}": Family(
            source,
            """(T[2, 3, 21, 16] q, T[2, 3, 45, 16] k, T[2, 1, 45, 16] v) => (T[] y) {
                t = Transpose<perm=[0, 1, 3, 2]>(k)  d = MatMul(q, t)  s = Mul(d, scale)
                p = Softmax(s)  shared = Expand(v, heads)  y = MatMul(p, shared) }""",
            {"scale": 0.25, "heads": [2, 3, 45, 16]},
            dtype=dtype,
        )
        for source, dtype in (("cuda.attention", "float16"), ("cuda.fma_attention", "float32"))
    },
    "layer norm": Family(
        "cuda.rows",
        """(T[5, 7, 776] x) => (T[5, 7, 776] y) {
            y = LayerNormalization<epsilon=0.01>(x, g, b) }""",
        {"g": (776,), "b": (776,)},
        ({"lanes": 32, "threads": 128}, {"lanes": 128, "threads": 256}),
    ),
    "softmax": Family(
        "cuda.rows",
        "(T[n, 3, 13] x) => (T[n, 3, 13] y) { y = Softmax<axis=-1>(x) }",
        {},
        dtype="float32",
        spec={"dims": {"n": {"typical": 11}}},
    ),
    "long norm": Family(
        "cuda.long_rows",
        """(T[2, 40008] x) => (T[2, 40008] y) {
            y = LayerNormalization<epsilon=0.01>(x, g, b) }""",
        {"g": (40008,), "b": (40008,)},
        ({"parts": 64, "threads": 32}, {"parts": 1, "threads": 256}),
    ),
    "symbolic softmax": Family(
        "cuda.long_rows",
        "(T[n, s] x) => (T[n, s] y) { y = Softmax<axis=-1>(x) }",
        {},
        ({}, {"parts": 2, "threads": 32}),
        "float32",
        _BOUNDED,
    ),
    "narrow groups": Family(
        "cuda.narrow_groups",
        """(T[n, 12, s, 11] x) => (T[n, 18, s, 5] y) {
            c = Conv<group=3, strides=[1, 2], dilations=[1, 2], pads=[1, 2, 1, 0]>(x, w, b)
            y = Relu(c) }""",
        {"w": (18, 4, 3, 3), "b": (18,)},
        ({"pixels": 4}, {"pixels": 1}),
        spec=_BOUNDED,
    ),
    "volume": Family(
        "cuda.gemm",
        """(T[2, 8, 5, 6, 7] x) => (T[2, 16, 3, 6, 7] y) {
            y = Conv<strides=[2, 1, 1], pads=[1, 1, 1, 1, 1, 1]>(x, w) }""",
        {"w": (16, 8, 3, 3, 3)},
        (tiling("mma", 64, 32, 3), persistent(64, 32, turns=True)),
    ),
    "depthwise": Family(
        "cuda.window",
        """(T[2, 24, 9, 13] x) => (T[2, 24, 5, 7] y) {
            c = Conv<group=24, strides=[2, 2], pads=[2, 2, 2, 2]>(x, w, b)
            s = Sigmoid(c)  y = Mul(c, s) }""",
        {"w": (24, 1, 5, 5), "b": (24,)},
        ({"pixels": 4, "vector": 8}, {"pixels": 1, "vector": 2}),
    ),
    "max pool": Family(
        "cuda.window",
        """(T[1, 6, 9, 10] x) => (T[1, 6, 5, 5] y) {
            y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x) }""",
        {},
    ),
    "mean": Family(
        "cuda.mean",
        """(T[3, 8, 13, 11] x) => (T[3, 40, 1, 1] y) {
            c = Conv(x, w)  y = GlobalAveragePool(c) }""",
        {"w": (40, 8, 1, 1)},
        ({"across": 2, "threads": 128},),
    ),
    "log softmax": Family(
        "cuda.rows", "(T[5, 77] x) => (T[5, 77] y) { y = LogSoftmax(x) }", {}, dtype="float32"
    ),
    "long log softmax": Family(
        "cuda.long_rows",
        "(T[n, s] x) => (T[n, s] y) { y = LogSoftmax(x) }",
        {},
        ({}, {"parts": 4, "threads": 32}),
        spec=_BOUNDED,
    ),
    "partly masked softmax": Family(
        "cuda.long_rows",
        "(T[1, 70001] x) => (T[1, 70001] y) { y = Softmax(x) }",
        {},
        prepare=lambda kernel, arrays: arrays[0][:, :30000].fill(-np.inf),
    ),
    "sum of a formula": Family(
        "cuda.reduction",
        """(T[n, 3, s, 6] x) => (T[n, 6] y) {
            q = Mul(x, x)  t = Atan(q)  y = ReduceSum<keepdims=0>(t, axes) }""",
        {"axes": [1, 2]},
        ({}, {"lanes": 64, "across": 2, "parts": 3}, {"lanes": 2, "across": 32}),
        "float32",
        _BOUNDED,
    ),
    "bags": Family(
        "cuda.reduction",
        "(int64[n, 3, s] ids) => (T[] y) { e = Gather(table, ids)  y = ReduceSum(e, axes) }",
        {"table": (5, 72), "axes": [2]},
        spec=_BOUNDED,
    ),
    "mean of all": Family(
        "cuda.reduction", "(T[301, 203] x) => (T[] y) { y = ReduceMean<keepdims=0>(x) }", {}
    ),
    "minimum of rows": Family(
        "cuda.reduction",
        "(T[70, 333] x) => (T[70, 1] y) { y = ReduceMin(x, axes) }",
        {"axes": [1]},
        ({}, {"lanes": 1}, {"lanes": 4, "parts": 5}),
    ),
    "real transform": Family(
        "cuda.fourier",
        "(T[13, 400, 1] x) => (T[13, 201, 2] y) { y = DFT<onesided=1>(x) }",
        {},
        dtype="float32",
        prepare=_roots_of_unity,
    ),
    "complex transform": Family(
        "cuda.fourier",
        "(T[n, 154, 2] x) => (T[n, 154, 2] y) { y = DFT<inverse=1>(x) }",
        {},
        dtype="float32",
        spec={"dims": {"n": {"typical": 3}}},
        prepare=_roots_of_unity,
    ),
    "transpose": Family(
        "cuda.elementwise",
        "(T[n, 5, 8, s] x) => (T[n, s, 5, 8] y) { y = Transpose<perm=[0, 3, 1, 2]>(x) }",
        {},
        spec=_BOUNDED,
    ),
    "many odd rows": Family(
        "cuda.elementwise",
        "(T[499, 501] x, T[499, 1] b) => (T[499, 501] y) { y = Add(x, b) }",
        {},
        dtype="float32",
    ),
    "large transpose": Family(
        "cuda.elementwise", "(T[499, 501] x) => (T[501, 499] y) { y = Transpose(x) }", {}
    ),
    "join of channels": Family(
        "cuda.elementwise",
        "(T[n, 5, 16] a, T[n, 5, 8] b) => (T[n, 5, 24] y) { y = Concat<axis=2>(a, b) }",
        {},
        ({"vector": 8},),
        spec={"dims": {"n": {"typical": 3}}},
    ),
    "bits and rarer functions": Family(
        "cuda.elementwise",
        """(uint32[9, 12] a, T[9, 12] x) => (T[9, 12] y) {
            n = BitwiseNot(a)  l = BitShift<direction="LEFT">(n, three)
            r = BitShift<direction="RIGHT">(l, most)  f = Cast<to=1>(r)
            s = Sinh(x)  m = Mod<fmod=1>(f, cycle)  y = Add(m, s) }""",
        {"three": np.uint32(3), "most": np.uint32(25), "cycle": 7.5},
        dtype="float32",
    ),
    "embedding": Family(
        "cuda.elementwise",
        """(int64[n, s] ids, T[n, s, 1] scale) => (T[n, s, 24] y) {
            e = Gather(table, ids)  m = Mul(e, scale)  a = Add(m, shift)  y = Tanh(a) }""",
        {"table": (5, 24), "shift": (24,)},
        spec=_BOUNDED,
    ),
    "pad and join": Family(
        "cuda.elementwise",
        """(T[3, 5, 7] a, T[3, 7, 2] b) => (T[3, 9, 7] y) {
            t = Transpose<perm=[0, 2, 1]>(b)  p = Pad(a, pads)  y = Concat<axis=1>(p, t) }""",
        {"pads": np.array([0, 1, 0, 0, 1, 0])},
        dtype="float32",
    ),
}
