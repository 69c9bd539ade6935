"""The smallest model of each family in timm, with its repeated blocks cut out."""

import itertools
from functools import partial

import timm
import torch

_SMALL_FIRST = ("test", "zepto", "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "_ti", "_t",
                "050", "b0", "small", "_s", "")  # fmt: skip


def names():
    return [module for module in timm.list_modules() if timm.list_models(module=module)]


def _drop_repeats(module):
    """Of a run of like blocks two stay, since a model may alternate between two kinds."""

    def kind(child):
        return type(child[1]), [tensor.shape for tensor in child[1].parameters()]

    for holder in list(module.modules()):
        if isinstance(holder, torch.nn.Sequential):
            for (_, shapes), run in itertools.groupby(list(holder.named_children()), kind):
                for name, _ in list(run)[2:] if len(shapes) > 2 else ():
                    setattr(holder, name, _Skipped())


class _Skipped(torch.nn.Module):
    def forward(self, x, *_, **__):
        return x


def attempts(family):
    """Ways to make the model and its inputs, the smallest first."""
    models = timm.list_models(module=family)
    name = next(model for word in _SMALL_FIRST for model in models if word in model)

    def make(side, **options):
        model = timm.create_model(name, num_classes=10, **options).eval()
        _drop_repeats(model)
        channels, *sides = model.pretrained_cfg["input_size"]
        return model, (torch.randn(1, channels, *([side] * 2 if side else sides)),)

    return [
        partial(make, 64, img_size=64, depth=2),
        partial(make, 64, img_size=64),
        partial(make, 64),
        partial(make, None),
    ]
