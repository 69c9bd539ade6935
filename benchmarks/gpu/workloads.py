"""The models of the GPU benchmark, with seeded random weights, and their exported files."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

TOKENS = 128
_SAMPLED = 1 << 22
TEXT_INPUTS = ["ids", "mask"]
MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    dtype: str = "float16"
    symbolic: bool = False
    # It is sent in fp32, with a spec that asks for `dtype`.
    lowered: bool = False

    @property
    def name(self) -> str:
        suffix = ("-fp32" if self.dtype == "float32" else "") + "-symbolic" * self.symbolic
        return f"{self.model}-b{self.batch}{suffix}" + "-lowered" * self.lowered

    @property
    def dims(self) -> dict[str, dict[str, int]]:
        """The spec's `dims`."""
        sizes = {"batch": (self.batch, 2 * self.batch), "length": (TOKENS, 2 * TOKENS)}
        return {n: {"typical": t, "max": m} for n, (t, m) in sizes.items() if self.symbolic}


GOAL_ROWS = [
    Workload("resnet50", 1),
    Workload("resnet50", 32),
    Workload("mobilenet_v2", 1),
    Workload("bert", 1),
    Workload("bert", 32),
    Workload("vit_b_16", 1),
]
TABLE = [
    Workload("resnet50", 1, "float32"),
    *GOAL_ROWS,
    Workload("convnext_tiny", 1),
    Workload("efficientnet_b0", 1),
    Workload("gpt2", 1),
    Workload("bert", 32, symbolic=True),
]
# Those that spend their time in other operators than plain products and convolutions.
OPERATOR_ROWS = [
    Workload("retrieval", 16),
    Workload("nucleus", 8, "float32"),
    Workload("lstm", 32),
    Workload("resnext50_32x4d", 32),
    Workload("r3d_18", 4),
    Workload("gru", 1, "float32"),
    Workload("style", 1),
    Workload("bags", 2048),
    Workload("grid_sample", 4, "float32"),
    Workload("log_mel", 8, "float32"),
]
# At the sizes that fill a data-centre card.
PRODUCTION_ROWS = [
    Workload("unet", 2),
    Workload("vae_decoder", 1),
    Workload("qwen2_prompt", 1, "bfloat16"),
    Workload("bert_large", 16),
    Workload("causal_attention", 4, "bfloat16"),
    Workload("product", 1, "bfloat16"),
    Workload("bert", 32, lowered=True),
    Workload("bert", 8, "float32"),
    Workload("vit_b_16", 64),
    Workload("whisper_encoder", 4),
    Workload("resnet50", 128),
]
WORKLOADS = {
    workload.name: workload
    for workload in [
        *TABLE,
        *OPERATOR_ROWS,
        *PRODUCTION_ROWS,
        Workload("bert", 1, symbolic=True),
        Workload("bert", 1, "float32"),
        Workload("resnet18", 1, "float32"),
        Workload("resnet34", 1, "float32"),
        Workload("matmul512", 1, "float32"),
    ]
}


def prepare(workload: Workload, folder: Path, formats: Sequence[str]) -> None:
    """Writes the inputs, the fp32 result, its count of operations and the exported models."""
    import torch

    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    model, inputs = _seeded(workload)
    _write_reference(workload, model, inputs, folder)
    if not workload.lowered:
        model, inputs = _converted(workload, model, inputs)
    names = TEXT_INPUTS if workload.symbolic else [f"input_{i}" for i in range(len(inputs))]
    torch.save(inputs, folder / "inputs.pt")
    shapes = None
    if workload.symbolic:
        # torch.export takes a size of 1 to be fixed.
        inputs = tuple(tensor[:1].repeat(2, 1) for tensor in inputs)
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        shapes = [axes] * len(inputs)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    if "pt2" in formats:
        torch.export.save(program, folder / "model.pt2")
    if "onnx" in formats:
        exported = torch.onnx.export(program, input_names=names, verbose=False)
        exported.save(folder / "model.onnx", external_data=False)


def load(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    """The PyTorch model and inputs that `prepare` exports."""
    return _converted(workload, *_seeded(workload))


def sampled(result: Any) -> np.ndarray:
    """Evenly spaced elements of a tensor, in fp32."""
    return result.flatten()[:: result.numel() // _SAMPLED | 1].float().cpu().numpy()


def _seeded(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    import torch

    torch.manual_seed(0)
    model, inputs = _create(workload)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start as zeros, which a compiler would drop.
            torch.nn.init.normal_(parameter, std=0.02)
    if workload.model.startswith(("resne", "mobilenet", "efficientnet")):
        _calibrate(model)
    return model.eval().requires_grad_(False), inputs


def _write_reference(workload: Workload, model: Any, inputs: Any, folder: Path) -> None:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.mha.set_fastpath_enabled(False)  # Its one operator would not be counted.
    with FlopCounterMode(display=False) as counter:
        result = model.to(device)(*(tensor.to(device) for tensor in inputs))
    torch.backends.mha.set_fastpath_enabled(True)
    model.cpu()
    # A causal mask rules out half of attention's products.
    is_causal = workload.model in ("causal_attention", "qwen2_prompt")
    counts = counter.get_flop_counts().get("Global", {}).items()
    halved = ("attention", "bmm")
    flops = sum(n / (1 + (is_causal and any(x in str(op) for x in halved))) for op, n in counts)
    np.savez(folder / "expected.npz", result=sampled(result), shape=result.shape, flops=flops)


def _converted(workload: Workload, model: Any, inputs: Any) -> tuple[Any, tuple[Any, ...]]:
    import torch

    dtype = getattr(torch, workload.dtype)
    return model.to(dtype), tuple(t.to(dtype) if t.is_floating_point() else t for t in inputs)


def _create(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    import torch

    from benchmarks.gpu import production
    from benchmarks.operators import cases

    class Product(torch.nn.Module):
        def forward(self, left: Any, right: Any) -> Any:
            return left @ right

    class Text(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.model(input_ids=ids, attention_mask=mask)[0]

    class First(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return result[0] if isinstance(result := self.model(*inputs), tuple) else result

    if workload.model in production.MODELS:
        return production.MODELS[workload.model](workload.batch)
    if case := cases.WORKLOADS.get(workload.model):
        case = replace(case, inputs=((1, 3, 720, 1280),)) if workload.model == "style" else case
        return First(case.make()), tuple(case.arrays())
    if workload.model == "matmul512":
        return Product(), (torch.randn(512, 512), torch.randn(512, 512))
    if workload.model in ("bert", "minilm", "gpt2"):
        import transformers as hf

        ids = torch.randint(0, 30000, (workload.batch, TOKENS))
        mask = torch.ones_like(ids)
        mask[0, -9:] = 0
        if workload.model == "gpt2":
            return Text(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))), (ids, mask)
        config = hf.BertConfig(**(MINILM_SIZES if workload.model == "minilm" else {}))
        return Text(hf.BertModel(config, add_pooling_layer=False)), (ids, mask)
    import torchvision

    if workload.model == "r3d_18":
        return torchvision.models.video.r3d_18(), (torch.randn(workload.batch, 3, 16, 112, 112),)
    model = getattr(torchvision.models, workload.model)()
    if workload.model == "vit_b_16":  # Its head starts as zeros, which would hide any error.
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # It starts at 1e-6, which would hide every block.
            torch.nn.init.uniform_(parameter, 0.05, 0.5)
    return model, (torch.randn(workload.batch, 3, 224, 224),)


def _calibrate(model: Any) -> None:
    """Gives batch norms real statistics, without which activations overflow fp16 or vanish."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
