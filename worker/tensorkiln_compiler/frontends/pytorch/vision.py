"""torchvision's operators. A worker needs no torchvision: see `vision_reference`."""

from __future__ import annotations

from tensorkiln_compiler.frontends.graph import ordering, resampling
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.movement import narrow, reshape, select, unsqueeze
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.graph.windows import windows_of
from tensorkiln_compiler.frontends.pytorch.table import converts
from tensorkiln_compiler.frontends.pytorch.vision_reference import NAMESPACE


def _boxes_and_images(regions: Value) -> tuple[Value, Value]:
    return narrow(regions, 1, 1, 4), select(regions, 1, 0).to("int64")


@converts(f"{NAMESPACE}.nms")
def _suppress(boxes: Value, scores: Value, overlap: float) -> Value:
    count = constant(boxes.shape[0], "int64")
    scores = reshape(scores, [1, 1, boxes.shape[0]])
    kept = ordering.suppress_overlaps(unsqueeze(boxes, 0), scores, count, constant(overlap), None)
    return select(kept, 1, 2)


@converts(f"{NAMESPACE}.roi_align")
def _roi_align(
    x: Value, regions: Value, scale: float, height: Dim, width: Dim, samples: int, aligned: bool
) -> Value:
    return resampling.roi_align(
        x,
        *_boxes_and_images(regions),
        [height, width],
        scale=scale,
        samples=samples,
        aligned=aligned,
    )


@converts(f"{NAMESPACE}.roi_pool")
def _roi_pool(x: Value, regions: Value, scale: float, height: Dim, width: Dim) -> list[Value]:
    return [resampling.roi_pool(x, *_boxes_and_images(regions), [height, width], scale)]


@converts(f"{NAMESPACE}.deform_conv2d")
def _deform_conv(
    x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *settings: int
) -> Value:
    strides, padding, dilations = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, masked = settings[6:]
    found = windows_of(weight.shape[2:], strides, dilations, padding)
    return resampling.convolve_deformed(
        x, weight, offset, bias, mask if masked else None, found, groups, offset_groups
    )
