"""What a CPU library costs the program that runs it, beside ONNX Runtime.

python -m benchmarks.deployment [--calls N] [--keep FOLDER]
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import tensorkiln
from benchmarks import cpu_models
from benchmarks.tables import print_row
from tensorkiln.targets.probe import probe

RUNTIMES = ("tensorkiln", "onnxruntime")
TINY = """<ir_version: 9, opset_import: ["": 18]> tiny (float[1, 16] x) => (float[1, 16] y) {
    p = MatMul(x, w)  y = Relu(p) }"""


def build(folder):
    """For each model, its file for each runtime."""
    tiny = onnx.parser.parse_model(TINY)
    tiny.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype="float32"), "w"))
    onnx.save(tiny, folder / "tiny.onnx")
    sources = {"tiny": folder / "tiny.onnx", "text": cpu_models.model_file("minilm")}
    files = {name: (folder / f"{name}.so", source) for name, source in sources.items()}
    if missing := [pair for pair in files.values() if not pair[0].exists()]:
        with tensorkiln.embedded_service(data_dir=folder / "service") as client:
            for library, source in missing:
                client.compile(source, "native", output=library)
    return {name: dict(zip(RUNTIMES, pair, strict=True)) for name, pair in files.items()}


def measure(what, runtime, path, *numbers):
    """In a new process. Gives the numbers that it prints, and its seconds to the first of them."""
    script = Path(__file__).with_name("deployment_process.py")
    began = time.perf_counter()
    command = [sys.executable, script, what, runtime, path, *map(str, numbers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        seconds = time.perf_counter() - began
    if process.returncode:
        raise SystemExit(f"{what} failed for {runtime}")
    return [*map(float, line.split()), seconds]


def in_turns(turns, what, files, *numbers):
    """For each runtime, the median of each number."""
    rounds = [[measure(what, *each, *numbers) for each in files.items()] for _ in range(turns)]
    return [list(map(statistics.median, zip(*x, strict=True))) for x in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000, help="at random sizes")
    parser.add_argument("--keep", type=Path, help="keep the libraries here, and reuse those here")
    options, cpu = parser.parse_args(), probe().cpu
    # As pip does for a package that it installs.
    compileall.compile_dir(Path(tensorkiln.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        files, callers = build(folder), min(4, cpu.cores)
        print(f"{cpu.name}, {cpu.cores} cores\n")
        print_row(["Measure", "TensorKiln", "ONNX Runtime"])
        print_row(["---"] * 3)
        starts = in_turns(21, "start", files["tiny"])
        print_row(
            ["Start of Python to the first result, ms", *(f"{1e3 * x[-1]:.0f}" for x in starts)]
        )
        calls = in_turns(5, "call", files["tiny"])
        print_row(["A call of a tiny model, µs", *(f"{1e6 * x[0]:.1f}" for x in calls)])
        print_row(["The part of it that is `tk_run`, µs", f"{1e6 * calls[0][1]:.1f}", ""])
        rates = in_turns(5, "threads", files["text"], callers)
        print_row([f"Throughput of {callers} threads over one's", *(f"{x[0]:.2f}" for x in rates)])
        sizes = in_turns(1, "memory", files["text"], options.calls)
        for place, when in enumerate(["the largest call", f"{options.calls:,} more calls"]):
            print_row([f"Peak memory after {when}, MiB", *(f"{x[place]:.0f}" for x in sizes)])


if __name__ == "__main__":
    main()
