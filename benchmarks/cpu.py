"""Times libraries built by the service beside ONNX Runtime and OpenVINO, on this machine's CPU.

python -m benchmarks.cpu [--tune SECONDS] [--threads N] [--keep FOLDER] [MODEL ...]
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks import cpu_models
from benchmarks.cpu_runtimes import Runner
from benchmarks.tables import print_row
from tensorkiln import embedded_service
from tensorkiln.contract.report import Report
from tensorkiln.targets.probe import probe

PEERS = ("onnxruntime", "openvino")
HEADINGS = (
    "Model", "ms", "ONNX Runtime, ms", "OpenVINO, ms", "/ ONNX Runtime", "/ faster peer", "Error",
    "Build, s", "Peak MiB", "ONNX Runtime, peak MiB", "Of FMA peak",
)  # fmt: skip


def build(client, name, folder, tune):
    case = cpu_models.CASES[name]
    spec = {"target": "native", "tuning": {"seconds": tune} if tune else {"mode": "off"}}
    if case.symbolic:
        sizes = {"batch_size": case.batch, "sequence_length": cpu_models.TOKENS}
        spec["dims"] = {symbol: {"typical": size} for symbol, size in sizes.items()}
    else:
        spec["shapes"] = {key: list(array.shape) for key, array in cpu_models.inputs(case).items()}
    job = client.wait(client.submit(cpu_models.model_file(case.file), spec))
    report = client.report(job.id)
    if report.verification.status != "passed":
        raise SystemExit(f"{name} was not built and verified: {report.error}")
    client.download(job.id, folder / f"{name}.so")
    (folder / f"{name}.json").write_text(report.model_dump_json())


def fma_peak(threads):
    """Operations a second of multiply-adds that touch no memory, at best."""
    from tensorkiln.targets import resolve
    from tensorkiln_compiler.targets import import_tvm_without_cuda

    import_tvm_without_cuda()
    import tvm

    from tensorkiln_compiler.backends.cpu.code import Code, fma, load
    from tensorkiln_compiler.backends.cpu.machine import Machine
    from tensorkiln_compiler.packaging.library import build_kernel

    target, code, steps = resolve("native", [probe()]), Code(), 1 << 21
    machine = Machine.of(target)
    lanes, vectors = machine.lanes, machine.registers * 3 // 4
    values = tvm.tirx.decl_buffer([threads * vectors * lanes], "float32", layout=None)
    with code.loop(threads, parallel=True) as thread:
        sums, start = code.local(vectors * lanes), thread * vectors * lanes

        def positions():
            with code.unrolled(vectors) as vector, code.lanes(lanes) as lane:
                yield vector * lanes + lane

        for at in positions():
            code.store(sums, at, load(values, start + at))
        with code.loop(steps):
            for at in positions():
                code.store(sums, at, fma(load(sums, at), 0.75, 0.25))
        for at in positions():
            code.store(values, start + at, load(sums, at))
    with tempfile.TemporaryDirectory() as folder:
        func = code.finish(tvm.tirx.PrimFunc([values], tvm.tirx.Evaluate(0)))
        build_kernel(func, target, Path(folder, "peak.so"))
        run = tvm.runtime.load_module(f"{folder}/peak.so")["main"]
    data, times = tvm.runtime.tensor(np.ones(threads * vectors * lanes, "float32")), []
    for _ in range(50):
        began = time.perf_counter()
        run(data)
        times.append(time.perf_counter() - began)
    time.sleep(1)  # until the pool's threads stop spinning
    return 2 * threads * vectors * lanes * steps / min(times)


def measure(name, folder, options):
    """A row of the table, its operations a second, and its time over ORT's and the best peer's."""
    case = cpu_models.CASES[name]
    report = Report.model_validate_json((folder / f"{name}.json").read_text())
    files = {"tensorkiln": folder / f"{name}.so"}
    files |= dict.fromkeys(PEERS, cpu_models.model_file(case.file))
    if options.main:
        files["main"] = files["tensorkiln"]
    if name == "matmul512":
        files["stock"] = files["onnxruntime"]
    baseline, inputs = folder / f"{case.baseline}.so", cpu_models.inputs(case)
    with ExitStack() as stack:
        runners = {
            runtime: stack.enter_context(closing(Runner(runtime, path, inputs, options.threads)))
            for runtime, path in files.items()
        }
        if case.baseline and baseline.exists():
            runners["baseline"] = stack.enter_context(
                closing(Runner("tensorkiln", baseline, inputs, options.threads))
            )
        for _ in range(options.turns):
            for runner in runners.values():
                runner.take_turn(0.15)
    ms = {runtime: 1e3 * statistics.median(each.times) for runtime, each in runners.items()}
    ours, reference = runners["tensorkiln"], runners["onnxruntime"]
    ratios = [ms["tensorkiln"] / ms["onnxruntime"], ms["tensorkiln"] / min(map(ms.get, PEERS))]
    error = np.linalg.norm(ours.output - reference.output) / np.linalg.norm(reference.output)
    flops = sum(kernel.flops * kernel.calls for kernel in report.kernels)
    if "stock" in ms:
        name += f" (stock TVM: {ms['stock']:.0f} ms)"
    if "main" in ms:
        name += f" ({ms['tensorkiln'] / ms['main']:.3f} of TVM's main)"
    if "baseline" in ms:
        name += f" ({ms['tensorkiln'] / ms['baseline']:.2f} of {case.baseline} in the same turns)"
    cells = [
        name,
        *(f"{ms[runtime]:.4g}" for runtime in ("tensorkiln", *PEERS)),
        *(f"{ratio:.2f}" for ratio in ratios),
        f"{error:.0e}",
        f"{sum(stage.seconds for stage in report.stages):.0f}",
        *(runner.peak_bytes >> 20 for runner in (ours, reference)),
    ]
    return cells, flops / (ms["tensorkiln"] / 1e3), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(cpu_models.CASES)}")
    parser.add_argument("--tune", type=float, default=0, help="seconds for each model")
    parser.add_argument("--threads", type=int, default=probe().cpu.cores)
    parser.add_argument("--turns", type=int, default=10, help="0 only builds")
    parser.add_argument("--main", action="store_true", help="also time each in plain TVM")
    parser.add_argument("--keep", type=Path, help="keep the libraries here, and reuse those here")
    options = parser.parse_args()
    names = options.models or list(cpu_models.CASES)
    if unknown := set(names) - cpu_models.CASES.keys():
        parser.error(f"no such model: {', '.join(unknown)}")
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if missing := [name for name in names if not (folder / f"{name}.json").exists()]:
            with embedded_service(data_dir=Path(scratch, "service")) as client:
                for name in missing:
                    build(client, name, folder, options.tune)
        if not options.turns:
            return
        peak, rows = 0, {}
        for name in names:
            peak = max(peak, fma_peak(options.threads))  # A shared machine's speed comes and goes.
            rows[name] = measure(name, folder, options)
    print(f"{probe().cpu.name}, {options.threads} threads, FMA peak {peak / 1e9:.0f} GFLOP/s\n")
    print_row(HEADINGS)
    print_row(["---"] * len(HEADINGS))
    for cells, rate, _ in rows.values():
        print_row([*cells, f"{rate / peak:.0%}"])
    main_ratios = [row[2] for name, row in rows.items() if cpu_models.CASES[name].group == "main"]
    for peer, ratios in zip(
        ("ONNX Runtime", "the faster peer"), zip(*main_ratios, strict=True), strict=False
    ):
        mean = statistics.geometric_mean(ratios)
        print(f"\nMain rows over {peer}: geometric mean {mean:.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
