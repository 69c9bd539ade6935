"""Models at the sizes that fill a data-centre card, with seeded random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch.nn import functional as F

from benchmarks.operators.cases import Function

Made = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def causal_attention(batch: int) -> Made:
    def attend(*operands: Any) -> Any:
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    return Function(attend), tuple(torch.randn(batch, 16, 4096, 128) for _ in "qkv")


def product(_: int) -> Made:
    return Function(torch.matmul), (torch.randn(8192, 8192), torch.randn(8192, 8192))


def unet(batch: int, **sizes: Any) -> Made:
    """Stable Diffusion 1.x."""
    from diffusers import UNet2DConditionModel

    def denoise(latents: Any, step: Any, text: Any, network: Any) -> Any:
        return network(latents, step, text).sample

    inputs = torch.randn(batch, 4, 64, 64), torch.full([batch], 500), torch.randn(batch, 77, 768)
    return Function(denoise, lambda: UNet2DConditionModel(cross_attention_dim=768, **sizes)), inputs


def vae_decoder(batch: int, layers_per_block: int = 2) -> Made:
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block)
    return decoder, (torch.randn(batch, 4, 64, 64),)


def qwen2_config(**sizes: Any) -> Any:
    """Qwen2-0.5B."""
    usual = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return hf.Qwen2Config(**usual | heads | sizes, tie_word_embeddings=True)


def qwen2_prompt(batch: int, **sizes: Any) -> Made:
    def read(ids: Any, model: Any) -> Any:
        return model(input_ids=ids, use_cache=False).logits

    ids = torch.randint(30000, (batch, 2048))
    return Function(read, lambda: hf.Qwen2ForCausalLM(qwen2_config(**sizes))), (ids,)


def bert_large(batch: int, num_hidden_layers: int = 24) -> Made:
    """Its texts have from 256 to 512 tokens."""

    def encode(ids: Any, mask: Any, model: Any) -> Any:
        return model(input_ids=ids, attention_mask=mask)[0]

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = hf.BertConfig(**sizes, num_hidden_layers=num_hidden_layers)
    mask = torch.arange(512) < torch.linspace(512, 256, batch)[:, None]
    inputs = torch.randint(30000, (batch, 512)), mask.long()
    return Function(encode, lambda: hf.BertModel(config, add_pooling_layer=False)), inputs


def whisper_encoder(batch: int, encoder_layers: int = 12) -> Made:
    """Whisper-small."""
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    config = hf.WhisperConfig(**sizes, encoder_layers=encoder_layers)
    model = Function(lambda x, encoder: encoder(x)[0], lambda: WhisperEncoder(config))
    return model, (torch.randn(batch, 80, 3000),)


MODELS: dict[str, Callable[..., Made]] = {
    make.__name__: make
    for make in (
        causal_attention,
        product,
        unet,
        vae_decoder,
        qwen2_prompt,
        bert_large,
        whisper_encoder,
    )
}
