"""Times the same fp32 models through CUDA, OpenCL and Vulkan, on one card."""

from __future__ import annotations

import argparse
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

import tensorkiln
from benchmarks.gpu import workloads
from benchmarks.gpu.entrant import SPAWN
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.tables import print_row


def build(folder: Path, target: str) -> None:
    from benchmarks.building import build_here

    (folder / target).mkdir(exist_ok=True)
    build_here(folder / "model.pt2", folder / target, target, verify="off")


def measure(folder: Path, target: str) -> tuple[float, float]:
    """Milliseconds for a call from host memory to host memory, and its largest relative error."""
    import torch

    inputs = [tensor.numpy() for tensor in torch.load(folder / "inputs.pt")]
    expected = np.load(folder / "expected.npz")["result"]
    with tensorkiln.load(folder / target / "model.so") as model:
        got = workloads.sampled(torch.from_numpy(model(*inputs)))
        error = np.abs(got - expected).max() / np.abs(expected).max()
        seconds = timeit.repeat(lambda: model(*inputs), number=1, repeat=200)
    return 1000 * float(np.median(seconds)), float(error)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-portable ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["resnet50-b1-fp32", "bert-b1-fp32"])
    add("--targets", nargs="+", default=["cuda", "opencl", "vulkan"])
    add("--folder", type=Path, help="keeps the models and the libraries")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(mp_context=SPAWN, max_tasks_per_child=1) as pool,
    ):
        folders = [(options.folder or Path(scratch)) / name for name in options.workloads]
        for job in [pool.submit(workloads.prepare, WORKLOADS[f.name], f, ["pt2"]) for f in folders]:
            job.result()
        for job in [pool.submit(build, *each) for each in product(folders, options.targets)]:
            job.result()
        print_row(["Model", "Target", "ms", f"Over {options.targets[0]}", "Error"])
        print_row(["---"] * 5)
        for folder in folders:
            figures = [pool.submit(measure, folder, each).result() for each in options.targets]
            for target, (ms, error) in zip(options.targets, figures, strict=True):
                ratio = ms / figures[0][0]
                print_row([folder.name, target, f"{ms:.3f}", f"{ratio:.2f}", f"{error:.1e}"])


if __name__ == "__main__":
    main()
