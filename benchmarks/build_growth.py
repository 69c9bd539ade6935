"""How a build's time and memory grow when a model has ten times the nodes, inputs or outputs.

python -m benchmarks.build_growth [--target T] [--seconds LIMIT] [SHAPE ...]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks.building import build_here
from benchmarks.tables import print_row
from tensorkiln_compiler.pipeline import preload

ROW = "float[8, 64]"


def chain(count, *steps):
    """Each step is a call on {0}, the value before."""
    nodes = [f"v{n + 1} = {steps[n % len(steps)].format(f'v{n}')}" for n in range(count)]
    return f"({ROW} v0) => ({ROW} v{count}) {{ {' '.join(nodes)} }}"


def joined(count):
    names = [f"x{n}" for n in range(count)]
    inputs = ", ".join(f"{ROW} {name}" for name in names)
    return f"({inputs}) => (float[8, n] y) {{ y = Concat<axis = 1>({', '.join(names)}) }}"


def split(count):
    names = [f"y{n}" for n in range(count)]
    outputs = ", ".join(f"float[8, 4] {name}" for name in names)
    node = f"{', '.join(names)} = Split<axis = 1, num_outputs = {count}>(x)"
    return f"(float[8, {4 * count}] x) => ({outputs}) {{ {node} }}"


def loops(count):
    """Three loops in each other, each of `count` steps."""
    body, steps = "v3 = Sin(s3)", f"steps = Constant<value = int64 {{{count}}}>()"
    for n in (3, 2, 1):
        step = f"b{n} (int64 i{n}, bool c{n}, {ROW} s{n}) => (bool d{n}, {ROW} v{n})"
        step += f" {{ d{n} = Identity(c{n}) {body} }}"
        body = f"v{n - 1} = Loop<body = {step}>(steps, go, s{n - 1})"
    return f"({ROW} s0) => ({ROW} v0) {{ {steps} go = Constant<value = bool {{1}}>() {body} }}"


# Each kind of model, and its smaller count.
SHAPES = {
    "tanh": (lambda n: chain(n, "Tanh({0})"), 8),
    "squares": (lambda n: chain(n, "Mul({0}, {0})", "Sigmoid({0})"), 20),
    "elementwise": (lambda n: chain(n, "Add({0}, b)", "Relu({0})", "Mul({0}, b)"), 200),
    "layers": (lambda n: chain(n, "MatMul({0}, w)", "Add({0}, b)", "Relu({0})"), 60),
    "concat": (joined, 100),
    "split": (split, 30),
    "loops": (loops, 6),
}


def build(text, target, pipe):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> grown {text}')
    for name, array in {"w": np.eye(64, dtype="float32"), "b": np.ones(64, "float32") / 3}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "model.onnx"))
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        report = build_here(source, Path(folder), target, verify="off")
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    slowest = max(report.stages, key=lambda stage: stage.seconds).name
    pipe.send((time.perf_counter() - began, grown / 1024, slowest))


def measure(text, options):
    """Seconds, MiB and the slowest stage, in a forked process as on a worker, or None."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=build, args=(text, options.target, theirs)
    )
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(options.seconds) else None
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--target", default="native")
    parser.add_argument("--seconds", type=float, default=120, help="the longest wait for a build")
    options = parser.parse_args()
    preload()
    print_row(["Model", "Count", "s", "MiB", "Ten times: s", "MiB", "Its slowest stage"])
    print_row(["---"] * 7)
    for name in options.shapes:
        write, count = SHAPES[name]
        cells = [name, count]
        for found in (measure(write(count * times), options) for times in (1, 10)):
            cells += [f"{found[0]:.1f}", f"{found[1]:.0f}"] if found else ["late", ""]
        print_row([*cells, found[2] if found else ""])


if __name__ == "__main__":
    main()
