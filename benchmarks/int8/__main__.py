"""Times eight-bit and bf16 builds on this machine's CPU, and measures what quantizing costs.

python -m benchmarks.int8 [--threads N] [--target TARGET] [--keep FOLDER] [TABLE or ROW ...]
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx

from benchmarks.building import build_here
from benchmarks.cpu_runtimes import Runner
from benchmarks.int8 import files, samples
from benchmarks.tables import print_row
from tensorkiln import load
from tensorkiln.contract.report import Report
from tensorkiln.targets.probe import probe

PEERS = ("onnxruntime", "openvino")
FILES = (
    "resnet50-qdq", "resnet50-qoperator", "mobilenetv2-qdq", "mobilenetv2-qoperator",
    "minilm-dynamic", "minilm-products",
)  # fmt: skip
MODELS = ("resnet50", "mobilenetv2", "minilm")
# For each pretrained model, the forms of it that ONNX Runtime's quantizer makes from the samples.
RIVALS = {
    "resnet50": ("qdq", "percentile"),
    "minilm": ("qdq", "products", "products-percentile"),
}
TEST_COUNT = 96


def built(options, name, precision="model"):
    """The library and its report. Quantizing takes the samples that ONNX Runtime's takes."""
    folder = options.keep / f"{name}-{precision}-{options.target}"
    if not (folder / "report.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        inputs, given = files.inputs_for(name, "test", 1), {"inputs": folder / "inputs.npz"}
        np.savez(given["inputs"], **inputs)
        if precision == "int8":
            given["calibration"] = folder / "calibration.npz"
            arrays = files.inputs_for(name, "calibration", files.CALIBRATION_COUNT)
            np.savez(given["calibration"], **arrays)
        shapes = {key: list(array.shape) for key, array in inputs.items()}
        source = files.model_file(name)
        report = build_here(
            source, folder, options.target, **given, shapes=shapes, precision=precision
        )
        if report.verification.status != "passed":
            raise SystemExit(f"{name} was not verified: {report.verification.reason}")
        (folder / "report.json").write_text(report.model_dump_json())
    return folder / "model.so", Report.model_validate_json((folder / "report.json").read_text())


def in_turns(options, name, sides):
    """The median milliseconds of each pair of a runtime and a file."""
    inputs = files.inputs_for(name, "test", 1)
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(*x, inputs, options.threads))) for x in sides]
        for _ in range(options.turns):
            for runner in runners:
                runner.take_turn(0.15)
    return [1e3 * statistics.median(runner.times) for runner in runners]


def file_rows(options, name):
    (library, report), source = built(options, name), files.model_file(name)
    # OpenVINO reads neither QGemm nor a QLinearConv with a scale for each channel.
    peers = PEERS[:1] if name.endswith("qoperator") else PEERS
    ms = in_turns(options, name, [("tensorkiln", library), *((peer, source) for peer in peers)])
    times = [f"{each:.4g}" for each in ms] + [""] * (len(PEERS) - len(peers))
    weights = sum(onnx.numpy_helper.to_array(x).nbytes for x in onnx.load(source).graph.initializer)
    sizes = (f"{size / 1e6:.2f}" for size in (report.artifact.size, weights))
    yield [name, *times, f"{ms[0] / min(ms[1:]):.2f}", *sizes]


def precision_rows(options, name):
    builds = [built(options, name, precision) for precision in ("model", "bf16", "int8")]
    ms = in_turns(options, name, [("tensorkiln", library) for library, _ in builds])
    shares = (f"{each:.4g} ({each / ms[0]:.2f})" for each in ms[1:])
    sizes = (f"{report.artifact.size / 1e6:.1f}" for _, report in builds)
    yield [name, f"{ms[0]:.4g}", *shares, ", ".join(sizes)]


def accuracy_rows(options, name):
    import onnxruntime

    tests = samples.one_by_one(files.inputs_for(name, "test", TEST_COUNT))

    def results(run):
        outputs = [np.asarray(run(inputs))[0] for inputs in tests]
        if name != "minilm":
            return np.stack(outputs)
        # A sentence's embedding is the mean over its tokens.
        pairs = zip(outputs, tests, strict=True)
        return np.stack([rows[inputs["attention_mask"][0] > 0].mean(0) for rows, inputs in pairs])

    def in_onnxruntime(path):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options.threads
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        return results(lambda inputs: session.run(None, inputs)[0])

    def choices(rows):
        """The class, or the nearest other sentence."""
        if name != "minilm":
            return rows.argmax(1)
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return (units @ units.T - 2 * np.eye(len(rows))).argmax(1)

    exact, ours = in_onnxruntime(files.model_file(name)), load(built(options, name, "int8")[0])
    found = {"TensorKiln": results(lambda inputs: next(iter(ours.run(inputs).values())))}
    for form in RIVALS[name]:
        found[f"ONNX Runtime, {form}"] = in_onnxruntime(files.model_file(f"{name}-{form}"))
    for quantizer, got in found.items():
        norms = np.linalg.norm(got, axis=1) * np.linalg.norm(exact, axis=1)
        error = np.linalg.norm(got - exact) / np.linalg.norm(exact)
        same = np.mean(choices(got) == choices(exact))
        yield [
            name,
            quantizer,
            f"{np.mean((got * exact).sum(1) / norms):.5f}",
            f"{error:.3f}",
            f"{same:.1%}",
        ]


# Each one's rows, the function that measures a row, and its headings.
TABLES = {
    "files": (
        FILES,
        file_rows,
        "File | ms | ONNX Runtime, ms | OpenVINO, ms | / faster peer | Library, MB | Weights, MB",
    ),
    "precisions": (
        MODELS,
        precision_rows,
        "Model | fp32, ms | bf16, ms (/ fp32) | int8, ms (/ fp32) | Libraries, MB",
    ),
    "accuracy": (RIVALS, accuracy_rows, "Model | Quantizer | Cosine | Relative L2 | Same choice"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [*TABLES, *FILES, *MODELS]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument("--threads", type=int, default=probe().cpu.cores)
    parser.add_argument("--target", default="native", help="one that this machine can run")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--keep", type=Path, help="keep the libraries here, and reuse those here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such table or row: {', '.join(unknown)}")
    tables = [name for name in TABLES if name in options.names] or TABLES
    rows = set(options.names) - TABLES.keys()
    print(f"{probe().cpu.name}, {options.threads} threads, for {options.target}")
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        for names, measure, headings in map(TABLES.get, tables):
            if chosen := [name for name in names if name in rows or not rows]:
                print()
                print_row([headings])
                print_row(["---"] * len(headings.split("|")))
            for cells in (row for name in chosen for row in measure(options, name)):
                print_row(cells)


if __name__ == "__main__":
    main()
