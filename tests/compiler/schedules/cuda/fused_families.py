"""The families of the kernels that take in a transformer's or a U-Net's neighbouring operators."""

import numpy as np

from tests.compiler.schedules.cuda.families import Family, persistent, tiling


def rows_of(count):
    return {"dims": {"s": {"typical": count, "max": 300}}}


_NORM = """sq = Mul(x, x)  ms = ReduceMean(sq, last)  e = Add(ms, tiny)  root = Sqrt(e)
    u = Div(x, root)  h = Mul(u, scale)"""
_NORM_WEIGHTS = {"last": [-1], "tiny": 0.01, "scale": (136,)}
_GATE = """(T[1, {s}, 136] x) => (T[1, {s}, 96] y) {{ {norm}
    a = MatMul(h, wa)  b = MatMul(h, wb)  c = Add(b, bias)
    s = Sigmoid(a)  g = Mul(a, s)  y = Mul(g, c) }}"""
_GATE_WEIGHTS = {"wa": (136, 96), "wb": (136, 96), "bias": (96,)}
_HALVES = """(T[2, 45, 64] x) => (T[2, 45, 64] y) {
    p = MatMul(x, w)  q = Add(p, bias)  a, b = Split<axis=-1, num_outputs=2>(q)
    g = Gelu(b)  y = Mul(a, g) }"""
# Grouped-query attention with a rotary embedding and a causal mask, as transformers writes it.
_DECODER = """(T[2, {s}, 48] x, T[1, 1, {s}, 64] cos, T[1, 1, {s}, 64] sin) => (T[2, {s}, 256] y) {{
    q0 = MatMul(x, wq)  q1 = Add(q0, bq)  k1 = MatMul(x, wk)  v1 = MatMul(x, wv)
    {heads}
    {turns}
    {shares}
    size = Shape<start=1, end=2>(x)  n = Squeeze(size)  at = Range(zero, n, one)
    row = Unsqueeze(at, second)  seen = LessOrEqual(at, row)
    start = Sub(row, window)  near = Greater(at, start)  mask = And(seen, near)
    kt = Transpose<perm=[0, 1, 3, 2]>(k)  d = MatMul(qr, kt)  f = Mul(d, factor)
    m = Where(mask, f, low)  p = Softmax<axis=-1>(m)  o = MatMul(p, v)
    t = Transpose<perm=[0, 2, 1, 3]>(o)  y = Reshape(t, join) }}"""
_PARTS = {
    "heads": " ".join(
        f"{n}2 = Reshape({n}1, split)  {n}3 = Transpose<perm=[0, 2, 1, 3]>({n}2)" for n in "qkv"
    ),
    "turns": " ".join(
        f"""{n}a, {n}b = Split<axis=-1, num_outputs=2>({n}3)  {n}n = Neg({n}b)
        {n}s = Concat<axis=-1>({n}n, {n}a)  {n}c = Mul({n}3, cos)  {n}d = Mul({n}s, sin)
        {n}r = Add({n}c, {n}d)"""
        for n in "qk"
    ),
    "shares": " ".join(
        f"{n}4 = Unsqueeze({source}, third)  {n}5 = Expand({n}4, twice)  {n} = Reshape({n}5, all)"
        for n, source in (("k", "kr"), ("v", "v3"))
    ),
}
_DECODER_WEIGHTS = {
    "wq": (48, 256),
    "bq": (256,),
    "wk": (48, 128),
    "wv": (48, 128),
    "split": [0, 0, -1, 64],
    "join": [0, 0, 256],
    "all": [2, 4, -1, 64],
    "twice": [2, 1, 1],
    "zero": 0,
    "one": 1,
    "second": [1],
    "third": [2],
    "window": 70,
    "factor": 0.125,
    "low": -np.inf,
}
_HEADS = """(T[n, 2, {q}, {d}] q, T[n, 2, {d}, {k}] k, T[n, 2, {k}, {v}] v{mask})
    => (T[n, 2, {q}, {v}] y) {{
    d = MatMul(q, k)  s = Mul(d, scale)  m = {masking}
    p = Softmax<axis=-1>(m)  y = MatMul(p, v) }}"""
_BATCH = {"dims": {"n": {"typical": 2, "max": 4}}}
_GROUP_NORM = """(T[2, 8, 9, 11] x) => (T[2, 40, 9, 11] y) {{
    c = Conv(x, w)  {norm}  s = Sigmoid(n)  a = Mul(n, s)  y = Conv(a, v) }}"""
_GROUP_WEIGHTS = {"w": (40, 8, 1, 1), "v": (40, 40, 1, 1)}
# Three parts, of which the last does not fill a step of K.
_JOINED = """(T[2, 8, 5, 7] x) => (T[2, 40, {h}, {w}] y) {{
    a = Conv(x, wa)  b = Conv(x, wb)  c = Conv(x, wc)  r = Relu(b)  j = Concat<axis=1>(a, r, c)
    {reader} }}"""
_JOINED_WEIGHTS = {"wa": (128, 8, 1, 1), "wb": (64, 8, 1, 1), "wc": (24, 8, 1, 1)}


def _joined(source, reader, weights, *settings, h=5, w=7, **options):
    text = _JOINED.format(reader=reader, h=h, w=w)
    return Family(source, text, _JOINED_WEIGHTS | weights, settings or ({},), **options)


def _spans(first, end):
    """Puts these spans in a kernel's operands, and the same in any mask that has a row for each."""

    def prepare(kernel, arrays):
        spans = next(array for array in arrays if array.dtype == "int32")
        queries = np.arange(spans.shape[2])
        spans[..., 0], spans[..., 1], spans[..., 2] = first(queries), end(queries), 1
        for mask in (array for array in arrays if array.dtype == bool):
            keys = np.arange(mask.shape[-1])
            mask[...] = (spans[..., :1] <= keys) & (keys < spans[..., 1:2])
            # One row has a hole.
            mask[0, 0, -1, spans[0, 0, -1, 0] + 1] = spans[0, 0, -1, 2] = 0

    return prepare


def _far_from_zero(kernel, arrays):
    arrays[0] += 300


def _decoder(source, s, count, *settings, **options):
    text = _DECODER.format(s=s, **_PARTS)
    spec = rows_of(count) if s == "s" else {}
    return Family(source, text, _DECODER_WEIGHTS, settings or ({},), spec=spec, **options)


def _attention(teams, keys, turns=True):
    return {"teams": teams, "keys": keys, "turns": turns}


FUSED_FAMILIES = {
    "gate": Family(
        "cuda.gemm",
        _GATE.format(s=150, norm="h = Identity(x)"),
        _GATE_WEIGHTS,
        (persistent(64, 128, turns=True, staged=True), tiling("mma", 32, 64, 2, split=2)),
    ),
    "gate of one product": Family(
        "cuda.gemm", _HALVES, {"w": (64, 128), "bias": (128,)}, dtype="float32"
    ),
    "rotary": _decoder(
        "cuda.gemm", "s", 41, persistent(128, 128, cluster=2), tiling("wgmma", 64, 64, 2, tma=True)
    ),
    "few rows with a norm and a gate": Family(
        "cuda.few_rows",
        _GATE.format(s=11, norm=_NORM),
        _GATE_WEIGHTS | _NORM_WEIGHTS,
        ({"tiles": 1, "warps": 16}, {"tiles": 7, "warps": 8}),
    ),
    "few rows with a rotary embedding": _decoder("cuda.few_rows", "s", 1, {"tiles": 3, "warps": 8}),
    "few long rows": Family(
        "cuda.few_rows",
        """(T[7, 4104] x, T[7, 21] r) => (T[7, 21] y) {
            h = LayerNormalization(x, g, b)  p = MatMul(h, w)  y = Add(p, r) }""",
        {"g": (4104,), "b": (4104,), "w": (4104, 21)},
    ),
    "few rows of four bits": Family(
        "cuda.few_rows",
        _GATE.format(s=3, norm=_NORM),
        _GATE_WEIGHTS | _NORM_WEIGHTS,
        spec={"weight_precision": "int4"},
    ),
    "few fp32 rows of eight bits": Family(
        "cuda.few_rows",
        "(T[9, 520] x) => (T[9, 70] y) { y = MatMul(x, w) }",
        {"w": (520, 70)},
        ({"tiles": 5, "warps": 16},),
        "float32",
        {"weight_precision": "int8"},
    ),
    "many rows of four bits": Family(
        "cuda.gemm",
        "(T[40, 264] x) => (T[40, 70] y) { y = MatMul(x, w) }",
        {"w": (264, 70)},
        spec={"weight_precision": "int4"},
    ),
    "two large inputs": Family(
        "cuda.gemm",
        "(T[520, 520] a, T[520, 520] b) => (T[520, 520] y) { y = MatMul(a, b) }",
        {},
        (persistent(128, 192, cluster=2),),
    ),
    "upsampled": Family(
        "cuda.gemm",
        """(T[2, 24, 5, 7] x) => (T[2, 32, 10, 14] y) {
            u = Resize<mode="nearest">(x, , twice)  y = Conv<pads=[1, 1, 1, 1]>(u, w, b) }""",
        {"w": (32, 24, 3, 3), "b": (32,), "twice": [1.0, 1, 2, 2]},
        (persistent(64, 32, turns=True), tiling("fma", 32, 32, 2)),
        "float32",
        {"precision": "bf16"},
    ),
    "conv of a concatenation": _joined(
        "cuda.gemm",
        "y = Conv<pads=[1, 0, 1, 0]>(j, w)",
        {"w": (40, 216, 3, 2)},
        persistent(64, 32, turns=True, cluster=2),
        tiling("wgmma", 64, 48, 3, split=3),
        w=6,
    ),
    "pointwise conv of a concatenation": _joined(
        "cuda.gemm",
        "y = Conv(j, w)",
        {"w": (40, 216, 1, 1)},
        persistent(128, 64, staged=True),
        tiling("wgmma", 64, 32, 2, split=2, tma=True),
        tiling("mma", 32, 64, 2),
    ),
    "fp32 conv of a concatenation": _joined(
        "cuda.gemm", "y = Conv<pads=[1, 1, 1, 1]>(j, w)", {"w": (40, 216, 3, 3)}, dtype="float32"
    ),
    "norm of a concatenation": _joined(
        "cuda.group_norm",
        "n = InstanceNormalization(j, scale, shift)  y = Conv(n, w)",
        {"w": (40, 216, 1, 1), "scale": (216,), "shift": (216,)},
    ),
    "sliding attention": _decoder(
        "cuda.span_attention",
        "s",
        150,
        _attention(2, 32),
        prepare=_spans(lambda query: query - 69, lambda query: query + 1),
    ),
    "padded attention": Family(
        "cuda.span_attention",
        _HEADS.format(
            q=70, k=90, d=40, v=72, mask=", bool[n, 1, 70, 90] mask", masking="Where(mask, s, low)"
        ),
        {"scale": 0.2, "low": -65504.0},
        (_attention(1, 48, False),),
        spec=_BATCH,
        prepare=_spans(lambda query: 3, lambda query: 77),
    ),
    "deep attention with a bias": Family(
        "cuda.span_attention",
        _HEADS.format(q=9, k=37, d=264, v=264, mask=", T[2, 9, 1] bias", masking="Mul(s, bias)"),
        {"scale": 0.05},
        (_attention(1, 32, False),),
        spec=_BATCH,
    ),
    "cross attention": Family(
        "cuda.span_attention",
        _HEADS.format(q=200, k=77, d=24, v=24, mask="", masking="Identity(s)"),
        {"scale": 0.2},
        (_attention(3, 32),),
        spec=_BATCH,
    ),
    "mask's spans": Family(
        "cuda.mask_spans",
        _HEADS.format(
            q=70, k=6, d=8, v=8, mask=", bool[n, 1, 70, 6] mask", masking="Where(mask, low, s)"
        ),
        {"scale": 0.2, "low": -65504.0},
        spec=_BATCH,
    ),
    "group norm": Family(
        "cuda.group_norm",
        _GROUP_NORM.format(
            norm="""g = Reshape(c, groups)  i = InstanceNormalization(g, ones, zeros)
            r = Reshape(i, back)  m = Mul(r, scale)  n = Add(m, shift)"""
        ),
        _GROUP_WEIGHTS
        | {"groups": [2, 4, -1], "back": [2, 40, 9, 11], "ones": [1.0] * 4, "zeros": [0.0] * 4}
        | dict.fromkeys(("scale", "shift"), (40, 1, 1)),
        ({"threads": 32, "parts": 1}, {"threads": 64, "parts": 60}),
    ),
    "instance norm": Family(
        "cuda.group_norm",
        _GROUP_NORM.format(norm="n = InstanceNormalization(c, scale, shift)"),
        _GROUP_WEIGHTS | dict.fromkeys(("scale", "shift"), (40,)),
        prepare=_far_from_zero,
    ),
}
