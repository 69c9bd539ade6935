"""Times eight-bit builds on a GPU. Every model has seeded weights.

python -m benchmarks.gpu.int8 [--target TARGET] [--tune SECONDS] [ROW ...]

The goal rows are float models that TensorKiln quantizes, beside its own fp16 builds of them. Their
calibration arrays are seeded too, which leaves the time as it is and makes the accuracy meaningless
but for showing a gross fault. The other rows are files from ONNX Runtime's quantizer.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from benchmarks.building import build_here
from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import Workload
from tensorkiln.contract.report import Report
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.profiling.turns import time_in_turns

Inputs = dict[str, np.ndarray]
_SHOWN_KERNELS = 14


class Goal(NamedTuple):
    batch: int
    precision: str
    # Of the time in fp16.
    share: float


GOALS = {"resnet50-b128": Goal(128, "int8", 0.6), "bert-large-b16": Goal(16, "fp8", 0.7)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs: Inputs) -> None:
        self._batches = iter([inputs])

    def get_next(self) -> Inputs | None:
        return next(self._batches, None)


def _static(form: QuantFormat, source: Path, result: Path, inputs: Inputs) -> None:
    quantization.quantize_static(
        source, result, Calibration(inputs), form, activation_type=QuantType.QUInt8
    )


def _dynamic(weights: QuantType, source: Path, result: Path, inputs: Inputs) -> None:
    quantization.quantize_dynamic(source, result, weight_type=weights)


RESNET, MINILM = Workload("resnet18", 1, "float32"), Workload("minilm", 1, "float32", symbolic=True)
ROWS: dict[str, tuple[Workload, Callable[[Path, Path, Inputs], None]]] = {
    "resnet18-qoperator": (RESNET, partial(_static, QuantFormat.QOperator)),
    # Unsigned, because older versions of ONNX Runtime have no ConvInteger for signed weights.
    "resnet18-dynamic": (RESNET, partial(_dynamic, QuantType.QUInt8)),
    "resnet18-qdq": (RESNET, partial(_static, QuantFormat.QDQ)),
    "minilm-dynamic": (MINILM, partial(_dynamic, QuantType.QInt8)),
}


def quantized(name: str, root: Path) -> tuple[Path, Inputs]:
    workload, quantize = ROWS[name]
    folder = root / workload.name
    source, result = folder / "model.onnx", folder / f"{name}.onnx"
    if not source.exists():
        workloads.prepare(workload, folder, ["onnx"])
        # The quantizer transposes a Gemm's weight, and would then reject its recorded shape.
        model = onnx.load(source)
        del model.graph.value_info[:]
        onnx.save(model, source)
    names = [each.name for each in onnx.load(source).graph.input]
    inputs = dict(zip(names, (t.numpy() for t in torch.load(folder / "inputs.pt")), strict=True))
    quantize(source, result, inputs)
    return result, inputs


def export_goal(name: str, folder: Path) -> None:
    """Writes model.pt2, and calibration.npz with one batch to calibrate on and some to spare."""
    import transformers as hf

    class First(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    torch.manual_seed(0)
    batch = GOALS[name].batch
    count = batch * 4 // 3
    if name.startswith("resnet50"):
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        samples = torch.randn(count, 3, 224, 224)
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.momentum = None  # Without real statistics, activations overflow fp16 or vanish.
        with torch.no_grad():
            model.train()(samples[:4])
    else:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        model = hf.BertModel(hf.BertConfig(num_hidden_layers=24, **sizes), add_pooling_layer=False)
        samples = torch.randint(0, 30000, (count, 512))
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # They start as zeros, which a compiler would drop.
            torch.nn.init.normal_(parameter, std=0.02)
    program = torch.export.export(
        First(model.eval().requires_grad_(False)), (samples[:batch].clone(),)
    )
    torch.export.save(program, folder / "model.pt2")
    np.savez(folder / "calibration.npz", x=samples.numpy())


def goal_row(name: str, folder: Path, target: str, tune: float) -> str:
    folder.mkdir()
    export_goal(name, folder)

    def build(precision: str, **options: Path) -> Report:
        (folder / precision).mkdir()
        # The original would take minutes on the CPU. The `gpu` tests verify these kernels.
        spec = {
            "precision": precision,
            "verify": "off",
            "tuning": {"seconds": tune} if tune else {},
        }
        return build_here(folder / "model.pt2", folder / precision, target, **options, **spec)

    precision = GOALS[name].precision
    report = build(precision, calibration=folder / "calibration.npz")
    found = report.quantization
    ours, theirs = found.baseline.library_ms, found.baseline.ms
    built = f"{found.spell_layers()}; cosine {found.worst_output.cosine:.4f}"
    if ours is None:
        return f"not run here. {built}"
    inputs = [np.load(folder / "calibration.npz")["x"][: GOALS[name].batch]]
    library = Executor(folder / precision / "model.so")
    if tune:  # The report's baseline has no records of its own.
        build("fp16")
        sides = (library, Executor(folder / "fp16" / "model.so"))
        timings = time_in_turns([partial(each.time_calls, inputs) for each in sides])
        ours, theirs = (1e3 * statistics.median(each.times) for each in timings)
    kernels = {kernel.name: kernel for kernel in report.kernels}
    times = library.time_kernels(inputs, kernels.__contains__)
    costliest = sorted(times, key=lambda each: -times[each] * kernels[each].calls)[:_SHOWN_KERNELS]
    profile = "".join(
        f"\n    {kernels[each].calls:3} x {1e6 * times[each]:7.1f} us  {kernels[each].source} "
        f"{list(kernels[each].settings.values())} {each[:70]}"
        for each in costliest
    )
    ratio = f"{ours / theirs:.2f} of fp16 ({theirs:.3f} ms; the goal is {GOALS[name].share})"
    return f"{ours:.3f} ms, {ratio}; {built}{profile}"


def file_row(name: str, root: Path, target: str) -> str:
    model, inputs = quantized(name, root)
    (folder := root / f"{name}-build").mkdir()
    np.savez(folder / "inputs.npz", **inputs)
    report = build_here(model, folder, target, inputs=folder / "inputs.npz")
    outcome = f"{report.latency.median_ms:.3f} ms" if report.latency else "no time"
    return f"{outcome}, verification {report.verification.status}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join([*GOALS, *ROWS])}")
    parser.add_argument("--target", default="cuda", help="one that this machine can run")
    parser.add_argument("--tune", type=float, default=0, help="seconds for each goal row's builds")
    options = parser.parse_args()
    if unknown := set(options.rows) - {*GOALS, *ROWS}:
        parser.error(f"no such row: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.rows or [*GOALS, *ROWS]:
            if name in GOALS:
                outcome = goal_row(name, Path(scratch, name), options.target, options.tune)
            else:
                outcome = file_row(name, Path(scratch), options.target)
            print(f"{name:20}{outcome}", flush=True)


if __name__ == "__main__":
    main()
