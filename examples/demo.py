"""Compiles a ResNet-20 through a service of its own, then runs the library with plain TVM."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import tvm
from torch import nn
from tvm import relax

import tensorkiln


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(convolution(3, 16, 3), nn.ReLU(), *map(Block, widths, widths[1:]), *head)


def describe(report: tensorkiln.Report) -> None:
    seconds = sum(stage.seconds for stage in report.stages)
    print(f"Built {len(report.kernels)} kernels for {report.target.name} in {seconds:.1f} s")
    print(f"Verification: {report.verification.status} ({report.verification.reference})")
    if report.latency:
        print(f"Latency: {report.latency.median_ms:.4g} ms on {report.latency.device}")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    network, image = resnet20().eval(), torch.randn(1, 3, 32, 32)
    torch.export.save(torch.export.export(network, (image,)), folder / "resnet20.pt2")

    with tensorkiln.embedded_service(data_dir=folder / "data") as client:
        print(f"Uploading resnet20.pt2 to {client.url}")
        job = client.wait(client.submit(folder / "resnet20.pt2", {"target": "native"}))
        if job.error:
            raise SystemExit(f"{job.error.detail} {job.error.fix}")
        describe(client.report(job))
        library = client.download(job, folder / "resnet20.so")

    run = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
    scores, expected = run(tvm.runtime.tensor(image.numpy())).numpy(), network(image).detach()
    np.testing.assert_allclose(scores, expected.numpy(), rtol=1e-3, atol=1e-4)
    print(f"The library says class {scores.argmax()}, and PyTorch says {expected.argmax()}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
