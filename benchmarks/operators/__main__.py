"""Times each family of operators beside ONNX Runtime and OpenVINO on this CPU, the worst first.

python -m benchmarks.operators [--workloads] [--tune SECONDS] [--threads N] [PATTERN ...]
"""

import argparse
import fnmatch
import statistics
import sys
import tempfile
import warnings
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from benchmarks.cpu_runtimes import Runner
from benchmarks.tables import print_row

RUNTIMES = "tensorkiln", "onnxruntime", "openvino"
HEADINGS = "Case", "ms", "ONNX Runtime, ms", "OpenVINO, ms", "/ faster peer", "Error", "Build, s"


def export(case, path):
    """Gives its inputs by name."""
    import torch

    torch.manual_seed(0)
    module, tensors = case.make().eval(), case.arrays()
    names = [f"x{place}" for place in range(len(tensors))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(tensors),
            path,
            input_names=names,
            dynamic_axes={"x0": {axis: f"n{axis}" for axis in case.symbolic}},
            opset_version=18,
            dynamo=False,
        )
    return {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}


def measure(name, case, folder, options):
    from benchmarks.building import build_here

    inputs = export(case, source := folder / "model.onnx")
    dims = {f"n{axis}": {"typical": inputs["x0"].shape[axis]} for axis in case.symbolic}
    report = build_here(source, folder, dims=dims, verify="require" if options.kernels else "off")
    if options.tune:
        (tuned_folder := folder / "tuned").mkdir()
        build_here(source, tuned_folder, dims=dims, verify="off", tuning={"seconds": options.tune})
    files = dict(zip(RUNTIMES, (folder / "model.so", source, source), strict=True))
    if name == "log_mel":
        del files["openvino"]  # A call takes it half a minute, 25 times as long as ONNX Runtime.
    with ExitStack() as stack:
        runners = {}
        for runtime, path in files.items():
            with suppress(*[EOFError] * (runtime == "openvino")):  # It lacks some operators.
                runner = Runner(runtime, path, inputs, options.threads)
                runners[runtime] = stack.enter_context(closing(runner))
        if options.tune:
            tuned = Runner("tensorkiln", tuned_folder / "model.so", inputs, options.threads)
            runners["tuned"] = stack.enter_context(closing(tuned))
        for _ in range(options.turns):
            for runner in runners.values():
                runner.take_turn(0.04)
    ms = {runtime: 1e3 * statistics.median(each.times) for runtime, each in runners.items()}
    got, wanted = (runners[x].output.astype("float64") for x in ("tensorkiln", "onnxruntime"))
    ratio = ms["tensorkiln"] / min(ms[runtime] for runtime in RUNTIMES[1:] if runtime in ms)
    cells = [
        name,
        *(f"{ms[runtime]:.3g}" if runtime in ms else "" for runtime in RUNTIMES),
        f"{ratio:.2f}",
        f"{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.0e}",
        f"{sum(stage.seconds for stage in report.stages):.1f}",
        *([f"{ms['tensorkiln'] / ms['tuned']:.2f}"] if options.tune else []),
    ]
    print(*cells, sep="\t", file=sys.stderr)
    for kernel in sorted(report.kernels, key=lambda k: -(k.share or 0))[: options.kernels]:
        print(f"  {kernel.share or 0:4.0%} {kernel.source} {kernel.name[:80]}", file=sys.stderr)
    return ratio, cells


def main():
    from benchmarks.operators.cases import CASES, WORKLOADS
    from tensorkiln.targets.probe import probe

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'topk/*'")
    parser.add_argument("--workloads", action="store_true", help="only the whole workloads")
    parser.add_argument("--threads", type=int, default=probe().cpu.cores)
    parser.add_argument("--tune", type=float, default=0, help="also tune each case for this long")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--kernels", type=int, default=0, help="show this many slowest kernels")
    options, rows = parser.parse_args(), []
    for name, case in (WORKLOADS if options.workloads else CASES).items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(measure(name, case, Path(folder), options))
    if not rows:
        parser.error(f"no such case. They are: {' '.join(CASES)}")
    print(f"{probe().cpu.name}, {options.threads} threads\n")
    headings = [*HEADINGS, "Gain by tuning"] if options.tune else HEADINGS
    for cells in (headings, ["---"] * len(headings), *(x for _, x in sorted(rows, reverse=True))):
        print_row(cells)
    ratios = [ratio for ratio, _ in rows]
    mean, slow = statistics.geometric_mean(ratios), sum(ratio > 1.5 for ratio in ratios)
    print(f"\nGeometric mean {mean:.2f}; {slow} of {len(ratios)} over 1.5")


if __name__ == "__main__":
    main()
