"""Fits the constants of the rule that picks a product's tiling, and judges it on other shapes.

    python -m benchmarks.gpu.fit_rule measure timings.json    # On the GPU.
    python -m benchmarks.gpu.fit_rule fit timings.json [--write]

The shapes are drawn from a seed. Every third is kept out of the fit.
"""

from __future__ import annotations

import benchmarks.building  # noqa: F401  # isort: skip  It chooses how TVM loads.

import argparse
import json
import math
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from scipy.optimize import least_squares

from benchmarks.gpu.entrant import SPAWN
from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.backends.cuda.gemm_estimate import (
    COSTS,
    COSTS_FILE,
    Costs,
    estimate,
    kind_of,
    tilings,
)
from tensorkiln_compiler.backends.cuda.gemm_operands import PRODUCTS, GemmOperands
from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Tiling
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.schedules.choice import Option
from tensorkiln_compiler.stages import building
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.tuning import trial

Timed = tuple[GemmProblem, list[tuple[Tiling, float]]]
"""A problem, and the seconds that each of some tilings took."""

_CLOCK = 1.75e9
_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096)
_EPILOGUES = ("y = Add(p, b)", "q = Add(p, b)  y = Gelu(q)", "q = Add(p, b)  y = Add(q, r)")


class _Kind(NamedTuple):
    share: int
    type: str
    least_flops: float
    most_flops: float


_KINDS = {
    "fp32": _Kind(3, "float", 1e7, 1e10),
    "fp16": _Kind(5, "float16", 1e8, 1e11),
    "small": _Kind(2, "float16", 5e6, 5e8),
    "odd": _Kind(1, "float16", 1e8, 1e11),
    "int8": _Kind(3, "uint8", 1e8, 1e11),
}


def random_layer(draw: random.Random, kinds: Sequence[str]) -> onnx.ModelProto:
    """A product or a convolution with one of the usual epilogues."""
    (name,), flops = draw.choices(kinds, [_KINDS[each].share for each in kinds]), 0.0
    _, kind, least, most = _KINDS[name]
    while not least < flops < most:
        depth, columns = draw.choices(_WIDTHS, k=2)
        if name == "odd":  # As many vocabularies are.
            columns = 8 * int(2 ** draw.uniform(5, 12.6)) + draw.choice((1, 2, 3, 4, 7))
        if name == "odd" or draw.random() < 0.6:
            rows, weights, product = [int(2 ** draw.uniform(5, 18))], [depth, columns], "MatMul"
            given, result, bias = [*rows, depth], [*rows, columns], [columns]
        else:
            batch, side = draw.choice((1, 2, 8, 32, 128)), draw.choice((7, 14, 16, 28, 40, 64, 112))
            rows, weights = [batch, side, side], [columns, depth, 3, 3]
            given, result = ([batch, n, side, side] for n in (depth, columns))
            product, bias = "Conv<pads=[1, 1, 1, 1]>", [columns, 1, 1]
        flops = 2 * math.prod(rows) * math.prod(weights) if math.prod(weights) < 4e7 else 0
    # An image's residual would be in another layout.
    epilogue = draw.choice(_EPILOGUES[: 3 if product == "MatMul" else 2])
    body, real = f"p = {product}(x, w)  {epilogue}", "float16" if kind == "float16" else "float32"
    constants = {"w": np.full(weights, 0.01, real), "b": np.full(bias, 0.01, real)}
    if kind == "uint8":
        body = "  ".join(f"real_{x} = DequantizeLinear({x}, step)" for x in "xwr") + "  "
        body += f"p = {product}(real_x, real_w)  "
        body += epilogue.replace("y =", "real_y =").replace(", r)", ", real_r)")
        body += "  y = QuantizeLinear(real_y, step)"
        constants |= {"w": np.full(weights, 3, "int8"), "step": np.array(0.05, real)}
    inputs = f"{kind}{given} x, {kind}{result} r"
    if kind == "float" and product == "MatMul" and draw.random() < 0.25:
        inputs += f", float{list(constants.pop('w').shape)} w"
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 20]> layer ({inputs})
        => ({kind}{result} y) {{ {body} }}"""
    )
    for name, values in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def product_of(seed: int, folder: Path, kinds: Sequence[str]) -> FusedKernel:
    (folder := folder / f"shape-{seed}").mkdir()
    onnx.save(random_layer(random.Random(seed), kinds), path := folder / "model.onnx")
    target, hardware = resolve("h100", []), probe()
    request = Request(
        model=path,
        model_name=path.name,
        spec=Spec(target="h100"),
        target=target,
        hardware=hardware,
        folder=folder,
    )
    context, value = Context(request), None
    for stage in (building.import_model, building.normalize, building.optimize, building.legalize):
        value = stage(context, value)
    anchors = ((kernel, find_anchor(kernel)) for kernel in value.kernels)
    return next(k for k, anchor in anchors if anchor and isinstance(anchor.operator, PRODUCTS))


def worth_timing(problem: GemmProblem, count: int) -> list[Tiling]:
    """The likeliest of each instruction set and way of storing, and a draw of the next."""
    ranked = tilings(problem)
    firsts = list({(tiling.math, tiling.staged): tiling for tiling in reversed(ranked)}.values())
    likely = list(dict.fromkeys([*ranked[: count // 3], *firsts]))
    others = [tiling for tiling in ranked[: 4 * count] if tiling not in likely]
    return likely + random.Random(0).sample(others, min(len(others), count - len(likely)))


def measure(
    kernels: Sequence[FusedKernel], count: int, folder: Path, builders: ProcessPoolExecutor
) -> Iterator[dict[str, Any]]:
    target, jobs = resolve("cuda", [probe()]), []
    for number, kernel in enumerate(kernels):
        problem = GemmOperands.of(find_anchor(kernel)).problem(kernel, target)
        paths = {t: folder / f"{number}-{n}.so" for n, t in enumerate(worth_timing(problem, count))}
        options = ((Option("cuda.gemm", tiling.settings), path) for tiling, path in paths.items())
        builds = [builders.submit(trial.build, kernel, target, *each, None) for each in options]
        jobs.append((kernel, problem, paths, builds))
    for kernel, problem, paths, builds in jobs:
        for build in builds:
            build.result()
        times = [(asdict(t), trial.measure(kernel, target, path)) for t, path in paths.items()]
        yield {"problem": asdict(problem), "times": times}


def read_timings(path: Path) -> list[Timed]:
    def problem(fields: dict[str, Any]) -> GemmProblem:
        return GemmProblem(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})

    rows = map(json.loads, path.read_text().splitlines())
    return [(problem(r["problem"]), [(Tiling(**t), s) for t, s in r["times"]]) for r in rows]


def fit(timings: Sequence[Timed], start: Costs, only: str) -> dict[str, float]:
    """Mostly to the differences within a shape, which decide a pick, and most to its fastest."""
    free = [name for name in start if only in name]

    def costs_at(logs: np.ndarray) -> dict[str, float]:
        pairs = zip(free, logs, strict=True)
        return {**start, **{name: start[name] * math.exp(log) for name, log in pairs}}

    def residuals(logs: np.ndarray) -> np.ndarray:
        costs, found = costs_at(logs), [0.03 * logs]
        for problem, times in timings:
            seconds = np.array([each for _, each in times])
            errors = np.log(
                [estimate(problem, tiling, costs) for tiling, _ in times] / seconds / _CLOCK
            )
            found.append((errors - 0.8 * errors.mean()) * seconds.min() / seconds)
        return np.concatenate(found)

    return costs_at(
        least_squares(residuals, np.zeros(len(free)), loss="soft_l1", f_scale=0.1, max_nfev=60).x
    )


def judge(timings: Sequence[Timed], costs: Costs) -> str:
    ratios = [
        min(times, key=lambda each: estimate(problem, each[0], costs))[1] / min(s for _, s in times)
        for problem, times in timings
    ]
    mean = statistics.geometric_mean(ratios)
    return f"{len(ratios)} shapes: {mean:.3f} of the best time, {max(ratios):.2f} at worst"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--shapes", type=int, default=90)
    parser.add_argument("--tilings", type=int, default=14, help="for each shape")
    parser.add_argument(
        "--kinds", nargs="+", choices=_KINDS, default=list(_KINDS), help="of shapes"
    )
    parser.add_argument("--only", default="", help="fit only the constants with this in their name")
    parser.add_argument("--write", action="store_true", help="replace the compiler's constants")
    options = parser.parse_args()
    if options.step == "measure":
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(mp_context=SPAWN) as pool:
            folder, seeds = Path(name), range(options.shapes)
            kernels = list(pool.map(partial(product_of, folder=folder, kinds=options.kinds), seeds))
            with options.file.open("w") as file:
                for row in measure(kernels, options.tilings, folder, pool):
                    print(json.dumps(row), file=file, flush=True)
        return
    everything, costs = read_timings(options.file), dict(COSTS)
    for kind in {kind_of(problem) for problem, _ in everything}:
        timings = [each for each in everything if kind_of(each[0]) == kind]
        fitted = [each for number, each in enumerate(timings) if number % 3]
        found = fit(fitted, COSTS[kind], options.only)
        costs[kind] = {name: float(f"{value:.3g}") for name, value in found.items()}
        for title, values in (("now", COSTS[kind]), ("fitted", costs[kind])):
            print(f"Of {kind}, {title}, in the fit, {judge(fitted, values)}")
            print(f"Of {kind}, {title}, kept out, {judge(timings[::3], values)}")
    if options.write:
        COSTS_FILE.write_text(json.dumps(costs, indent=2) + "\n")


if __name__ == "__main__":
    main()
