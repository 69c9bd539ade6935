"""How a build's memory grows with the weights, and its time with the number of nodes.

python -m benchmarks.large_models memory [GIGABYTES]
python -m benchmarks.large_models nodes
"""

from __future__ import annotations

import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.pipeline import compile_model
from tensorkiln_compiler.request import Request


def save_layers(folder: Path, layers: int, width: int) -> Path:
    """A tar of a deep perceptron and its external weights, written a layer at a time."""
    helper, rng, nodes, weights = onnx.helper, np.random.default_rng(0), [], []
    with (folder / "weights").open("wb") as file:
        for layer in range(layers):
            weight = onnx.TensorProto(name=f"w{layer}", dims=[width, width], data_type=1)
            weight.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": 4 * width**2}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            ((rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"y{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"y{layer}"], [f"x{layer + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, [1, width])] for n in (0, layers)]
    graph = helper.make_graph(nodes, "layers", ends[0], ends[1], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, folder / "model.onnx")
    with tarfile.open(folder / "model.tar", "w") as archive:
        for name in ("model.onnx", "weights"):
            archive.add(folder / name, name)
            (folder / name).unlink()
    return folder / "model.tar"


def build(layers: int, width: int, spec: Spec) -> tuple[Report, float]:
    """The report, and the seconds of processor time that the build took."""
    with tempfile.TemporaryDirectory() as scratch:
        model, hardware = save_layers(Path(scratch), layers, width), probe()
        request = Request(
            model=model,
            model_name=model.name,
            spec=spec,
            target=resolve(spec.target, [hardware]),
            hardware=hardware,
            folder=Path(tempfile.mkdtemp(dir=scratch)),
        )
        start = time.process_time()
        report = compile_model(request)
    if report.error:
        sys.exit(report.error.detail)
    return report, time.process_time() - start


def main() -> None:
    if sys.argv[1] == "nodes":
        for layers in (250, 2500):
            report, seconds = build(layers, 16, Spec(target="native"))
            stages = ", ".join(f"{stage.name} {stage.seconds:.1f}" for stage in report.stages)
            print(f"{report.model.nodes} nodes: {seconds:.1f} s ({stages})")
        return
    layers = round(float(sys.argv[2] if len(sys.argv) > 2 else 2.2) * 1e9 / (4 * 4096**2))
    report, _ = build(layers, 4096, Spec(target="native", weights="separate"))
    size, peak = report.model.weight_bytes or 1, report.memory.build_peak_bytes or 0
    print(f"{size / 1e9:.2f} GB of weights, verification {report.verification.status}")
    print(f"peak {peak / 1e9:.2f} GB, {peak / size:.2f} times the weights")


if __name__ == "__main__":
    main()
