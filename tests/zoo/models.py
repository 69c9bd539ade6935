"""Published models, each with inputs of a realistic size. Needs the `zoo` extra."""

import shutil
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.zoo.vision import import_torchvision

FREE = torch.export.Dim.DYNAMIC

import_torchvision()


class Wrapped(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


@dataclass
class Exportable:
    module: torch.nn.Module
    inputs: tuple
    # For each input, the axes that stay symbolic.
    free: list = field(default_factory=list)

    def save(self, path, form):
        dynamic = (
            (tuple(dict.fromkeys(axes, FREE) or None for axes in self.free),) if self.free else None
        )
        if form == "pt2":
            torch.export.save(
                torch.export.export(self.module, self.inputs, dynamic_shapes=dynamic), path
            )
        else:
            torch.onnx.export(
                self.module,
                self.inputs,
                path,
                dynamic_shapes=dynamic,
                external_data=False,
                verbose=False,
            )
        return [tensor.numpy() for tensor in self.inputs]


@dataclass
class Published:
    repository: str
    file: str
    inputs: list | None = None

    def save(self, path, form):
        shutil.copy(hf_hub_download(self.repository, self.file), path)
        return self.inputs


def _load(kind, name, **options):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)


def _tokens(length, batch=2):
    return torch.randint(100, 1000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)


def resnet50():
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return Exportable(Wrapped(model, lambda m, x: m(x)), (torch.randn(2, 3, 224, 224),), [[0]])


def vit():
    model = _load("ViTForImageClassification", "google/vit-base-patch16-224")
    return Exportable(Wrapped(model, lambda m, x: m(x)), (torch.randn(1, 3, 224, 224),))


def detr():
    model = _load("DetrForObjectDetection", "facebook/detr-resnet-50")
    return Exportable(Wrapped(model, lambda m, x: m(x)[:2]), (torch.randn(1, 3, 320, 416),))


def distilbert():
    model = _load("AutoModel", "distilbert/distilbert-base-uncased")
    return Exportable(Wrapped(model, lambda m, ids, mask: m(ids, mask)), _tokens(24), [[0, 1]] * 2)


def distilgpt2():
    def call(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).logits

    return Exportable(
        Wrapped(_load("AutoModelForCausalLM", "distilbert/distilgpt2"), call),
        _tokens(24),
        [[0, 1]] * 2,
    )


def t5():
    def call(model, ids, mask, answer):
        return model(ids, mask, answer, use_cache=False).logits

    # With the default attention, PyTorch's ONNX exporter stops at an invalid view.
    model = _load("T5ForConditionalGeneration", "google-t5/t5-small", attn_implementation="eager")
    return Exportable(Wrapped(model, call), (*_tokens(24), _tokens(9)[0]), [[1]] * 3)


def whisper_encoder():
    model = _load("WhisperModel", "openai/whisper-tiny").encoder
    return Exportable(Wrapped(model, lambda m, x: m(x)), (torch.randn(1, 80, 3000),))


def whisper_decoder():
    def call(model, ids, sound):
        return model(ids, encoder_hidden_states=sound, use_cache=False)[0]

    inputs = _tokens(9, 1)[0], torch.randn(1, 1500, 384)
    return Exportable(
        Wrapped(_load("WhisperModel", "openai/whisper-tiny").decoder, call), inputs, [[1], []]
    )


def wav2vec2():
    model = _load("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h")
    return Exportable(Wrapped(model, lambda m, x: m(x).logits), (torch.randn(1, 16000),), [[1]])


def llama():
    def call(model, ids, *past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *[part for layer in cache.layers for part in (layer.keys, layer.values)]

    model = _load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    config = model.config
    past = [
        torch.randn(1, config.num_key_value_heads, 11, config.head_dim)
        for _ in range(2 * config.num_hidden_layers)
    ]
    return Exportable(Wrapped(model, call), (_tokens(4, 1)[0], *past), [[1], *[[2]] * len(past)])


def minilm():
    return Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_quantized():
    return Published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def piper():
    inputs = [np.arange(20, 44)[None], np.array([24]), np.array([0.667, 1, 0.8], "float32")]
    return Published(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", inputs
    )


def kokoro():
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("float32")
    phonemes = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
    inputs = [phonemes, style, np.ones(1, "float32")]
    return Published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", inputs)


_EXPORTED = (
    resnet50,
    vit,
    detr,
    distilbert,
    distilgpt2,
    t5,
    whisper_encoder,
    whisper_decoder,
    wav2vec2,
    llama,
)
MODELS = {
    **{f"{make.__name__}.onnx": make for make in (minilm, minilm_quantized, piper, kokoro)},
    **{f"{make.__name__}.{form}": make for make in _EXPORTED for form in ("pt2", "onnx")},
}
