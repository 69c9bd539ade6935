"""The models of the GPU benchmark, with seeded random weights, and their exported files."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

TOKENS = 128
TEXT_INPUTS = ["ids", "mask"]
MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    dtype: str = "float16"
    symbolic: bool = False

    @property
    def name(self) -> str:
        suffix = ("-fp32" if self.dtype == "float32" else "") + "-symbolic" * self.symbolic
        return f"{self.model}-b{self.batch}{suffix}"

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
WORKLOADS = {
    workload.name: workload
    for workload in [
        *TABLE,
        Workload("bert", 1, symbolic=True),
        Workload("bert", 1, "float32"),
        Workload("resnet18", 1, "float32"),
        Workload("resnet34", 1, "float32"),
        Workload("matmul512", 1, "float32"),
    ]
}


def prepare(workload: Workload, folder: Path, formats: Sequence[str]) -> None:
    """Writes the weights, the inputs, the fp32 result on the CPU, and the exported models."""
    import torch

    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, inputs = _create(workload)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start as zeros, which a compiler would drop.
            torch.nn.init.normal_(parameter, std=0.02)
    if workload.model in ("resnet18", "resnet34", "resnet50", "mobilenet_v2", "efficientnet_b0"):
        _calibrate(model)
    with torch.no_grad():
        np.save(folder / "expected.npy", model.eval()(*inputs).numpy())
    torch.save(model.state_dict(), folder / "weights.pt")
    model, inputs = _converted(workload, model, inputs)
    names = TEXT_INPUTS if workload.symbolic else [f"input_{i}" for i in range(len(inputs))]
    np.savez(folder / "inputs.npz", **{n: t.numpy() for n, t in zip(names, inputs, strict=True)})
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


def load(workload: Workload, folder: Path) -> tuple[Any, tuple[Any, ...]]:
    """The PyTorch model and inputs that `prepare` exported."""
    import torch

    model, _ = _create(workload)
    model.load_state_dict(torch.load(folder / "weights.pt"))
    inputs = tuple(map(torch.from_numpy, np.load(folder / "inputs.npz").values()))
    return _converted(workload, model.eval(), inputs)


def _converted(workload: Workload, model: Any, inputs: Any) -> tuple[Any, tuple[Any, ...]]:
    import torch

    dtype = getattr(torch, workload.dtype)
    model.requires_grad_(False)
    return model.to(dtype), tuple(t.to(dtype) if t.is_floating_point() else t for t in inputs)


def _create(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    import torch

    class Product(torch.nn.Module):
        def forward(self, left: Any, right: Any) -> Any:
            return left @ right

    class Text(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.model(input_ids=ids, attention_mask=mask)[0]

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
