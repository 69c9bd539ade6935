"""The base model of each type in transformers, from its default configuration made small."""

import dataclasses
import inspect
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS = 40_000_000
VOCABULARY, LENGTH = 128, 12
# The largest value of each setting, by the first pattern that its name matches.
_LIMITS = {
    r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"(\w+_)?(num_key_value_heads|num_kv_heads|linear_num_key_heads)": 2,
    r"mamba_n(um)?_heads": 8,
    r"(\w+_)?(n|num)_(\w+_)?heads?|(\w+_)?attention_heads": 4,
    r"(\w+_)?(head_dim|d_head|head_size)|d_kv|kv_channels|rotary_dim": 8,
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim)": 32,
    r"d_model|n_embd|dim|emb_dim|d_embed|projection_dim|word_embed_proj_dim": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|d_inner|mlp_dim": 48,
    r"\w+_lora_rank|(\w+_)?(d_state|state_size)|num_conv_pos_embeddings": 16,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(moe_)?(n|num)_(routed_|local_|zero_)?experts|zero_expert_num": 4,
    r"n_groups?|mamba_n_groups|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|(mamba_|attention_)?chunk_size|index_topk|num_queries": 8,
    r"max_position_embeddings|n_positions": 64,
    r"image_size": 64,
    r"num_frames": 4,
}
# Lists with an entry for each stage of a model, and the largest value of an entry.
_STAGE_LIMITS = {"depths": 2, "conv_dim": 32, "attention_window": 4}
_KINDS_OF_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type")


def names():
    return list(MODEL_MAPPING_NAMES)


def shrunk(config, is_staged):
    """The settings that differ from the defaults. Those that follow from others are left out."""
    settings = {}
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name, None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**shrunk(value, is_staged))
        elif name in _KINDS_OF_LAYER and value and len(value) > 2:
            settings[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif name in _STAGE_LIMITS and isinstance(value, list | tuple):
            settings[name] = type(value)(min(entry, _STAGE_LIMITS[name]) for entry in value)
        elif type(value) is not int or field.default is None:
            continue
        elif name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1 - value % 16
        elif not (is_staged and re.search("size|dim|heads", name) and "vocab" not in name):
            limits = (limit for words, limit in _LIMITS.items() if re.fullmatch(words, name))
            if value > (limit := next(limits, value)):
                settings[name] = limit
    if getattr(config, "num_key_value_heads", 0) == getattr(config, "num_attention_heads", None):
        for name in {"num_key_value_heads"} & set(settings):
            settings[name] = settings.get("num_attention_heads", config.num_attention_heads)
    return settings


def _setting(config, name, default):
    parts = [getattr(config, part, None) for part in ("vision_config", "encoder_config")]
    return next(filter(None, (getattr(part, name, None) for part in (*parts, config))), default)


def _inputs(model):
    """A text, an image or a sound, and each of them for a model that joins several."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    side = _setting(config, "image_size", 64)
    image = [_setting(config, "num_channels", 3), *([side] * 2 if type(side) is int else side)]
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    bins = _setting(config, "num_mel_bins", 80)
    ids = torch.randint(4, 100, (2, LENGTH))
    every = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, *frames, *image),
        "input_values": torch.randn(2, 2000),
        "input_features": torch.randn(2, bins, 2 * getattr(config, "max_source_positions", 32)),
        "decoder_input_ids": ids[:, :5].flip(0),
    }
    inputs = {name: tensor for name, tensor in every.items() if name in takes}
    if "input_ids" in inputs and "pixel_values" in inputs and hasattr(config, "image_token_id"):
        features = model.get_image_features(inputs["pixel_values"]).pooler_output[0]
        places = torch.full((2, features[..., 0].numel()), config.image_token_id)
        inputs["input_ids"] = torch.cat([places, ids], 1)
    if "input_ids" in inputs and "attention_mask" in takes:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][1, -3:] = 0
    return inputs


def attempts(name):
    """Ways to make the model and its inputs, the smallest first."""
    default = transformers.CONFIG_MAPPING[name]()

    def make(is_staged):
        config = type(default)(**shrunk(default, is_staged))
        with torch.device("meta"):
            count = transformers.AutoModel.from_config(config).num_parameters()
        if count > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
        model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        return model, _inputs(model)

    # The widths of a model in stages depend on one another, and then stay as they are.
    return [lambda: make(False), lambda: make(True)]
