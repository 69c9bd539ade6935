"""A decoder of one layer, with its cache in each of ONNX's forms."""

import numpy as np
import onnx

from tests.generation.models import ROOM, VOCABULARY

HEADS, SHARED, DEPTH = 4, 2, 8
_GROWING = f"""int64[batch, total] attention_mask, float[batch, {SHARED}, past, {DEPTH}] past_key,
    float[batch, {SHARED}, past, {DEPTH}] past_value"""
_FIXED = f"""int64[batch] write_indices, int64[batch] nonpad_kv_seqlen,
    float[batch, {SHARED}, {ROOM}, {DEPTH}] past_key,
    float[batch, {SHARED}, {ROOM}, {DEPTH}] past_value"""
_SPLIT = """
    q4 = Reshape(q, split)  qh = Transpose<perm = [0, 2, 1, 3]>(q4)
    k4 = Reshape(k, split)  kh = Transpose<perm = [0, 2, 1, 3]>(k4)
    v4 = Reshape(v, split)  vh = Transpose<perm = [0, 2, 1, 3]>(v4)"""
_MERGE = "  at = Transpose<perm = [0, 2, 1, 3]>(ah)  a = Reshape(at, merge)"
_ATTENTION = "Attention<is_causal = 1>"
# As exporters spell it out: with repeated heads, and a mask that is added.
_PLAIN = f"""{_SPLIT}
    present_key = Concat<axis = -2>(past_key, kh)  present_value = Concat<axis = -2>(past_value, vh)
    k5 = Unsqueeze(present_key, two)  ke = Expand(k5, repeat)  kr = Reshape(ke, heads)
    v5 = Unsqueeze(present_value, two)  ve = Expand(v5, repeat)  vr = Reshape(ve, heads)
    kt = Transpose<perm = [0, 1, 3, 2]>(kr)  dots = MatMul(qh, kt)  scaled = Mul(dots, scale)
    counts = CumSum(attention_mask, axis)  places = Sub(counts, axis)
    rows = Unsqueeze(position_ids, two)  seen = LessOrEqual(places, rows)
    mask = Where(seen, zero, lowest)  scores = Add(scaled, mask)
    weights = Softmax<axis = -1>(scores)  ah = MatMul(weights, vr) {_MERGE}"""
_FIRST = f"""{_SPLIT}  ah = {_ATTENTION}(qh, kh, vh) {_MERGE}
    present_key = Identity(kh)  present_value = Identity(vh)"""


def _branch(name, body):
    for result in ("present_key", "present_value"):
        body = body.replace(result, f"{name}_{result}")
    body = body.replace(" a = ", f" {name}_a = ")
    return f"{name} () => ({name}_a, {name}_present_key, {name}_present_value) {{ {body} }}"


# Each one's further inputs, and its attention.
FORMS = {
    "concat": (_GROWING, _PLAIN),
    "merged": (
        f"{_GROWING}, bool[1] use_cache_branch",
        f"""a, present_key, present_value = If(use_cache_branch)
            <then_branch = {_branch("later", _PLAIN)}, else_branch = {_branch("first", _FIRST)}>""",
    ),
    "attention": (
        _GROWING,
        f"""{_SPLIT}  ah, present_key, present_value =
            {_ATTENTION}(qh, kh, vh, "", past_key, past_value) {_MERGE}""",
    ),
    "tensor_scatter": (
        _FIXED,
        f"""{_SPLIT}
        present_key = TensorScatter(past_key, kh, write_indices)
        present_value = TensorScatter(past_value, vh, write_indices)
        ah = {_ATTENTION}(qh, present_key, present_value, "", "", "", nonpad_kv_seqlen) {_MERGE}""",
    ),
    "group_query": (
        _GROWING,
        f"""count = ReduceSum<keepdims = 0>(attention_mask, one)  last = Sub(count, one)
        lasts = Cast<to = 6>(last)  size = Shape<start = 1>(attention_mask)
        all = Cast<to = 6>(size)
        a, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {SHARED}, local_window_size = 9>
            (q, k, v, past_key, past_value, lasts, all)""",
    ),
}


def save_decoder(folder, form, edit=lambda text: text):
    own, attention = FORMS[form]
    text = f"""<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>
    decoder (int64[batch, tokens] input_ids, int64[batch, tokens] position_ids, {own})
        => (float[batch, tokens, {VOCABULARY}] logits,
            float[?, ?, ?, ?] present_key, float[?, ?, ?, ?] present_value) {{
        words = Gather(table, input_ids)  order = Gather(positions, position_ids)
        x = Add(words, order)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        {attention}
        logits = MatMul(a, wo)
    }}"""
    model, rng, width = onnx.parser.parse_model(edit(text)), np.random.default_rng(0), HEADS * DEPTH
    shapes = {"table": (VOCABULARY, width), "positions": (ROOM, width), "wq": (width, width)}
    shapes |= {
        "wk": (width, SHARED * DEPTH),
        "wv": (width, SHARED * DEPTH),
        "wo": (width, VOCABULARY),
    }
    arrays = {name: rng.standard_normal(shape, "float32") / 2 for name, shape in shapes.items()}
    arrays |= {"split": [0, 0, -1, DEPTH], "merge": [0, 0, -1], "heads": [0, HEADS, -1, DEPTH]}
    arrays |= {"repeat": [1, 1, HEADS // SHARED, 1, 1], "one": [1], "two": [2], "axis": 1}
    numbers = {"scale": DEPTH**-0.5, "zero": 0, "lowest": np.finfo("float32").min}
    arrays |= {name: np.float32(value) for name, value in numbers.items()}
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, folder / "decoder.onnx")
    return folder / "decoder.onnx"
