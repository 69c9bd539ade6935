"""Writes the cases in tests/cases that need another PyTorch than the project's.

Run it in an environment with torch 2.7 and torchvision 0.22. The expected outputs are theirs.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.ao.quantization.quantize_pt2e import convert_pt2e, prepare_pt2e
from torch.ao.quantization.quantizer import x86_inductor_quantizer as x86
from torchvision import ops

CASES = Path(__file__).parents[1] / "tests" / "cases"
FREE = torch.export.Dim.DYNAMIC


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(4, 54, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 1))
        self.deformed = ops.DeformConv2d(4, 6, 3, (1, 2), (2, 1), (2, 1), groups=2)

    def forward(
        self, image: torch.Tensor, regions: torch.Tensor, scores: torch.Tensor
    ) -> list[torch.Tensor]:
        offsets, mask = self.offsets(image).split([36, 18], 1)
        kept = ops.nms(regions[:, 1:], scores, 0.3)
        return [
            self.deformed(image, offsets * 3, mask.sigmoid()),
            self.deformed(image, offsets),
            kept,
            ops.roi_align(image, regions[kept], (2, 3), 0.5, aligned=True),
            ops.roi_align(image, regions, 2, 0.5, sampling_ratio=2),
            ops.roi_pool(image, regions, (3, 2), 0.5),
        ]


def quantized(image: torch.Tensor, dynamic: bool) -> nn.Module:
    layers = nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(120, 9), nn.Linear(9, 5)
    graph = torch.export.export_for_training(nn.Sequential(*layers).eval(), (image,)).module()
    settings = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    observed = prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(settings))
    observed(image)
    return convert_pt2e(observed)


def write(name: str, model: nn.Module, *inputs: torch.Tensor, dynamic: object = None) -> None:
    folder = CASES / f"torch27-{name}"
    folder.mkdir(exist_ok=True)
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine.
    torch.export.save(program, folder / "model.pt2")
    with torch.no_grad():
        outputs = torch.utils._pytree.tree_leaves(model(*inputs))
    np.savez(folder / "inputs.npz", *inputs)
    np.savez(folder / "expected.npz", *outputs)


def main() -> None:
    torch.manual_seed(0)
    corners = torch.rand(24, 2) * 24 - 4
    regions = torch.cat([torch.randint(2, (24, 1)), corners, corners + torch.rand(24, 2) * 14], 1)
    inputs = torch.randn(2, 4, 9, 11), regions, torch.rand(24)
    write("torchvision", Detector().eval(), *inputs, dynamic=[None, {0: FREE}, {0: FREE}])
    image = torch.randn(2, 4, 6, 7)
    write("int8-static", quantized(image, dynamic=False), image)
    write("int8-dynamic", quantized(image, dynamic=True), image)


if __name__ == "__main__":
    main()
