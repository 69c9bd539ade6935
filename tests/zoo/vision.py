"""Makes torchvision importable, which timm and parts of transformers need."""

import sys

import torch


def import_torchvision():
    try:
        import torchvision
    except RuntimeError:
        # PyPI's torchvision finds none of its operators beside a CPU-only PyTorch. timm imports it
        # and calls none, so declaring them is enough.
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        import torchvision  # noqa: F401
