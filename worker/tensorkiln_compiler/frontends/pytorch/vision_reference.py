"""torchvision's operators in plain PyTorch, to load and run a graph that has them.

torchvision works only beside the very build of PyTorch that it was made for. These have a
namespace of their own, so that they never collide with it.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "kiln_vision"
_POOLING = (
    "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
)


def _nms(boxes: Tensor, scores: Tensor, overlap: float) -> Tensor:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    waiting, kept = scores.argsort(descending=True, stable=True), []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        low = torch.maximum(boxes[best, :2], boxes[waiting, :2])
        shared = (torch.minimum(boxes[best, 2:], boxes[waiting, 2:]) - low).clamp(min=0).prod(1)
        waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
    return torch.tensor(kept, dtype=torch.int64)


def _bin_weights(start: Tensor, step: Tensor, bins: int, samples: int, length: int) -> Tensor:
    """Along one axis, each pixel's share in each bin."""
    count = samples if samples > 0 else max(math.ceil(step), 0)
    places = start + torch.arange(bins)[:, None] * step + (torch.arange(count) + 0.5) * step / count
    distances = (places.clamp(0, length - 1)[..., None] - torch.arange(length)).abs()
    near = ((places >= -1) & (places <= length))[..., None]
    return ((1 - distances).clamp(min=0) * near).sum(1) / max(count, 1)


def _pooled(x: Tensor, regions: Tensor, _: float, height: int, width: int, *rest: Any) -> Tensor:
    return x.new_zeros(regions.shape[0], x.shape[1], height, width)


def _image(x: Tensor, region: Tensor) -> Tensor:
    """torchvision reads foreign memory for a negative number, so that is an error here."""
    if region[0] <= -1:
        raise IndexError("a region has a negative image number")
    return x[int(region[0])]


def _roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    result = _pooled(x, regions, scale, height, width)
    for pooled, region in zip(result, regions, strict=True):
        start, end = (region[1:] * scale - 0.5 * aligned).view(2, 2)
        size = end - start if aligned else (end - start).clamp(min=1)
        rows = _bin_weights(start[1], size[1] / height, height, samples, x.shape[2])
        columns = _bin_weights(start[0], size[0] / width, width, samples, x.shape[3])
        pooled.copy_(rows.to(x.dtype) @ _image(x, region) @ columns.to(x.dtype).T)
    return result


def _bins(start: int, end: int, count: int) -> list[slice]:
    edges = torch.arange(count + 1) * (torch.tensor(max(end - start + 1, 1)) / count)
    return [
        slice(max(math.floor(low) + start, 0), max(math.ceil(high) + start, 0))
        for low, high in itertools.pairwise(edges.tolist())
    ]


def _with_places(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Only training reads where the largest pixels were, and the converter refuses that."""
    return pooled, torch.zeros_like(pooled, dtype=torch.int32)


def _roi_pool(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int
) -> tuple[Tensor, Tensor]:
    result = _pooled(x, regions, scale, height, width)
    for pooled, region in zip(result, regions, strict=True):
        corners = region[1:] * scale
        left, top, right, bottom = ((corners.abs() + 0.5).floor() * corners.sign()).long().tolist()
        for (i, rows), (j, columns) in itertools.product(
            enumerate(_bins(top, bottom, height)), enumerate(_bins(left, right, width))
        ):
            if (pixels := _image(x, region)[:, rows, columns]).numel():
                pooled[:, i, j] = pixels.amax((1, 2))
    return _with_places(result)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    stride, padding, dilation = torch.tensor(settings[:6]).view(3, 2)
    (groups, offset_groups, masked), steps = settings[6:], offset.shape[2:]
    images = x.reshape(len(x) * offset_groups, -1, *x.shape[2:])
    offset = offset.reshape(len(images), *weight.shape[2:], 2, *steps).movedim(3, -1)
    origins = torch.cartesian_prod(*map(torch.arange, steps)).view(*steps, 2) * stride - padding
    result = bias.view(-1, 1, 1)
    for i, j in itertools.product(*map(range, weight.shape[2:])):
        places = origins + torch.tensor([i, j]) * dilation + offset[:, i, j].double()
        grid = ((2 * places + 1) / torch.tensor(x.shape[2:]) - 1).flip(-1)
        taps = torch.nn.functional.grid_sample(images.double(), grid, align_corners=False)
        if masked:
            taps = taps * mask.reshape(len(images), 1, *weight.shape[2:], *steps)[:, :, i, j]
        taps = taps.to(x.dtype).reshape(len(x), -1, *steps)
        result = result + torch.conv2d(taps, weight[:, :, i, j, None, None], groups=groups)
    return result


# For each operator: torchvision's schema, how to run it, and how to find only its result's shape.
OPERATORS: dict[str, tuple[str, Any, Any]] = {
    "nms": (
        "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
        _nms,
        lambda boxes, *_: boxes.new_empty(
            torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64
        ),
    ),
    "roi_align": (f"({_POOLING}, int sampling_ratio, bool aligned) -> Tensor", _roi_align, _pooled),
    "roi_pool": (
        f"({_POOLING}) -> (Tensor, Tensor)",
        _roi_pool,
        lambda *arguments: _with_places(_pooled(*arguments)),
    ),
    "deform_conv2d": (
        "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
        "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
        "SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
        _deform_conv2d,
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    ),
}
for _name, (_schema, _run, _fake) in OPERATORS.items():
    torch.library.define(f"{NAMESPACE}::{_name}", _schema)
    torch.library.impl(f"{NAMESPACE}::{_name}", "cpu", _run)
    torch.library.register_fake(f"{NAMESPACE}::{_name}", _fake)

# The targets in a file, and those to load in their place.
STAND_INS = {
    f"torch.ops.torchvision.{name}.default": f"torch.ops.{NAMESPACE}.{name}.default"
    for name in OPERATORS
}
