"""Times int8 ONNX files, which ONNX Runtime's quantizer makes from models with seeded weights.

python -m benchmarks.gpu.int8 [--target TARGET] [ROW ...]
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import Workload
from tensorkiln import embedded_service

Inputs = dict[str, np.ndarray]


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
    inputs = dict(np.load(folder / "inputs.npz"))
    quantize(source, result, inputs)
    return result, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--target", default="cuda", help="one that this machine can run")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        embedded_service(data_dir=Path(scratch, "service")) as client,
    ):
        for name in options.rows or ROWS:
            model, inputs = quantized(name, Path(scratch))
            report = client.report(client.wait(client.submit(model, options.target, inputs=inputs)))
            if report.latency and not report.error:
                outcome = f"{report.latency.median_ms:.3f} ms"
            else:
                outcome = f"no time: {report.error.detail if report.error else report.diagnostics}"
            print(f"{name:20}{outcome}, verification {report.verification.status}", flush=True)


if __name__ == "__main__":
    main()
