"""Writes a Llama of transformers as each peer's own tools would."""

import subprocess

import numpy as np
import onnx
import torch
from onnx.helper import make_node

from tensorkiln_compiler.frontends.graph.packed import round_weights


def sizes_of(model):
    """The heads, the shared heads and their depth."""
    config = model.config
    return config.num_attention_heads, config.num_key_value_heads, config.head_dim


def write_onnx(model, path, room, four_bits):
    """With the operators and the settings of onnxruntime-genai's model builder."""
    (heads, shared, depth), nodes, arrays = sizes_of(model), [], {}
    epsilon, fused = model.config.rms_norm_eps, {"domain": "com.microsoft"}

    def stored(array):
        name = f"w{len(arrays)}"
        arrays[name] = np.asarray(array.detach() if torch.is_tensor(array) else array, order="C")
        return name

    def node(op, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"v{len(nodes)}"]
        nodes.append(make_node(op, inputs, outputs, **attributes))
        return outputs[0]

    def product(x, *layers):
        matrix = torch.cat([layer.weight for layer in layers]).detach().numpy().T
        if not four_bits:
            return node("MatMul", x, stored(matrix))
        weights, (rows, columns) = round_weights(matrix, 4), matrix.shape
        codes = weights.codes.T.reshape(columns, -1, weights.block)
        operands = codes[..., ::2] | codes[..., 1::2] << 4, weights.scales.T.astype("float32")
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": weights.block}
        return node("MatMulNBits", x, *map(stored, operands), **sizes, accuracy_level=4, **fused)

    def add_and_norm(x, skip, norm):
        names = [f"v{len(nodes)}", "", "", f"sum{len(nodes)}"]
        operands = x, skip, stored(norm.weight)
        node("SkipSimplifiedLayerNormalization", *operands, outputs=names, epsilon=epsilon, **fused)
        return names[0], names[3]

    body, one = model.model, stored([1])
    tables = body.rotary_emb(torch.zeros(1), torch.arange(room)[None])
    cos, sin = (stored(table[0, :, : depth // 2]) for table in tables)
    count = node("ReduceSum", "attention_mask", one, keepdims=0)
    lasts = node("Cast", node("Sub", count, one), to=onnx.TensorProto.INT32)
    total = node("Gather", node("Shape", "attention_mask"), stored(1))
    total = node("Cast", total, to=onnx.TensorProto.INT32)
    skip = node("Gather", stored(body.embed_tokens.weight), "input_ids")
    first = stored(body.layers[0].input_layernorm.weight)
    x = node("SimplifiedLayerNormalization", skip, first, epsilon=epsilon)
    norms = [layer.input_layernorm for layer in body.layers[1:]] + [body.norm]
    caches = [f"{n}.{part}" for n in range(len(body.layers)) for part in ("key", "value")]
    for number, (layer, norm) in enumerate(zip(body.layers, norms, strict=True)):
        own, attention, mlp = caches[2 * number : 2 * number + 2], layer.self_attn, layer.mlp
        x = node(
            "GroupQueryAttention",
            product(x, attention.q_proj, attention.k_proj, attention.v_proj),
            *("", "", *(f"past_key_values.{name}" for name in own), lasts, total, cos, sin),
            outputs=[f"attention{number}", *(f"present.{name}" for name in own)],
            **{"num_heads": heads, "kv_num_heads": shared, "do_rotary": 1} | fused,
        )
        x, skip = add_and_norm(product(x, attention.o_proj), skip, layer.post_attention_layernorm)
        gate = product(x, mlp.gate_proj)
        x = node("Mul", node("Mul", gate, node("Sigmoid", gate)), product(x, mlp.up_proj))
        x, skip = add_and_norm(product(x, mlp.down_proj), skip, norm)
    last = node("Gather", x, stored([-1]), axis=1)
    node("Identity", product(last, model.lm_head), outputs=["logits"])

    real, whole = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    info = onnx.helper.make_tensor_value_info
    inputs = [info("input_ids", whole, [1, "tokens"]), info("attention_mask", whole, [1, "total"])]
    inputs += [info(f"past_key_values.{name}", real, [1, shared, "past", depth]) for name in caches]
    outputs = [info("logits", real, [1, 1, model.config.vocab_size])]
    outputs += [info(f"present.{name}", real, [1, shared, None, depth]) for name in caches]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = onnx.helper.make_graph(nodes, "llama", inputs, outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def write_gguf(model, path):
    """Q4_0 throughout, for timing only: it has no tokenizer, and its heads are not reordered."""
    import gguf

    (heads, shared, depth), config, wide = sizes_of(model), model.config, path.with_suffix(".wide")
    writer = gguf.GGUFWriter(wide, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_rope_dimension_count(depth)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(
        ["llama-quantize", "--pure", wide, path, "Q4_0"], check=True, capture_output=True
    )
    wide.unlink()
