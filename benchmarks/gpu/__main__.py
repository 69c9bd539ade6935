"""Builds workloads through the service, and times the libraries beside their peers in one run."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu import contenders, workloads
from benchmarks.gpu.entrant import SPAWN, Entrant
from benchmarks.gpu.workloads import (
    GOAL_ROWS,
    OPERATOR_ROWS,
    PRODUCTION_ROWS,
    TABLE,
    WORKLOADS,
    Workload,
)
from tensorkiln import Client, embedded_service
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe

Results = dict[str, dict[str, dict[str, Any]]]
"""By workload, then by contender."""

PEERS = {
    "stock": contenders.stock_tvm,
    "torch": contenders.pytorch,
    "eager": contenders.eager,
    "tensorrt": contenders.tensorrt,
}
_PYTORCH = ("torch", "eager")
MODES = ("rules", "records", "tuned", "libraries")
TUNING_MODES = ("tuned", "libraries")


def main() -> None:
    options = _parse()
    rows = [WORKLOADS[name] for name in options.workloads]
    results: Results = {row.name: {} for row in rows}
    began = time.monotonic()

    def say(step: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {step}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        root = options.folder or Path(scratch)

        def enter(names: Iterable[str]) -> list[Entrant]:
            pairs = ((row, name) for row in rows for name in names if not row.symbolic)
            return [Entrant(row, name, PEERS[name], root) for row, name in pairs]

        # PyTorch makes its own copy of each model, and has the most to prepare.
        of_files = [name for name in options.peers if name not in _PYTORCH]
        peers = enter([name for name in options.peers if name in _PYTORCH])
        _export(rows, root, options.formats + ["onnx"] * bool(of_files))
        say("exported")
        peers += enter(of_files)
        libraries: list[tuple[Workload, str, Path]] = []
        service = {"data_dir": Path(scratch, "service"), "workers": options.workers}
        # Builds verify side by side, and PyTorch's spinning threads would hold each other up.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        with embedded_service(**service) as client:
            if options.load_records:
                records = json.loads(options.load_records.read_text())
                client.http.post("/v1/tuning", json=records).raise_for_status()
            for mode in options.modes:
                if mode in TUNING_MODES:
                    for peer in peers:  # Tuning measures, so it needs a quiet machine too.
                        peer.await_ready()
                    say("peers are ready")
                libraries += _build_all(client, rows, mode, options, root, results)
                say(f"built: {mode}")
                if options.save_records:
                    options.save_records.write_text(json.dumps(_records(client)))
        for peer in peers:
            peer.await_ready()
        say("timing")
        with ProcessPoolExecutor(1, SPAWN) as timer:
            for row, name, path in libraries:
                timing = timer.submit(contenders.library, root / row.name, path)
                results[row.name][name].update(timing.result())
                say(f"{row.name}, {name}: {results[row.name][name]['ms']:.3f} ms")
        for peer in peers:
            found = results[peer.row.name][peer.name] = peer.result()
            say(f"{peer.row.name}, {peer.name}: {found}")
        for row in rows:
            _add_share_of_peak(row, root / row.name, results[row.name])
    if options.json:
        options.json.write_text(json.dumps(results))
    _print_table(results)


def _add_share_of_peak(row: Workload, folder: Path, entries: dict[str, dict[str, Any]]) -> None:
    """Of the card's data sheet, in the operations of the model's products and convolutions."""
    limit = "fp32_flops" if row.dtype == "float32" else "fp16_flops"
    peak = resolve("cuda", [probe()]).limits.get(limit, math.nan)
    for entry in (each for each in entries.values() if "ms" in each):
        entry["share"] = np.load(folder / "expected.npz")["flops"] / (entry["ms"] / 1e3) / peak


def _export(rows: list[Workload], root: Path, formats: list[str]) -> None:
    missing = [
        row
        for row in rows
        if not all((root / row.name / f"model.{suffix}").exists() for suffix in formats)
    ]
    threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = str(max(2, (os.cpu_count() or 1) // max(len(missing), 1)))
    with ProcessPoolExecutor(mp_context=SPAWN) as pool:
        for job in [pool.submit(workloads.prepare, r, root / r.name, formats) for r in missing]:
            job.result()
    os.environ.pop("OMP_NUM_THREADS")
    os.environ.update({"OMP_NUM_THREADS": threads} if threads else {})


def _build_all(
    client: Client, rows: list[Workload], mode: str, options: Any, root: Path, results: Results
) -> list[tuple[Workload, str, Path]]:
    def build(row: Workload, suffix: str, tuning: dict[str, Any]) -> tuple[Workload, str, Path]:
        name, folder = f"{mode}/{suffix}", root / row.name
        spec = {"target": "cuda", "tuning": tuning, "libraries": mode == "libraries"}
        if not options.verify:  # The error column checks them, in less of the GPU's time.
            spec["verify"] = "off"
        if row.lowered:
            spec["precision"] = "fp16"
        if row.symbolic:
            symbols = {name: ["batch", "length"] for name in workloads.TEXT_INPUTS}
            spec |= {"shapes": symbols, "dims": row.dims}
        job = client.wait(client.submit(folder / f"model.{suffix}", spec))
        path = folder / f"{mode}-{suffix}.so"
        path.unlink(missing_ok=True)
        if job.error:
            results[row.name][name] = {"failure": job.error.detail, "log": client.log(job)[-3000:]}
        else:
            report = client.report(job)
            results[row.name][name] = {
                "build_s": sum(stage.seconds for stage in report.stages),
                "report": report.model_dump(mode="json", exclude={"tuning": {"records"}}),
            }
            client.download(job, path)
        return row, name, path

    if mode == "libraries":
        rows = [row for row in rows if row in GOAL_ROWS]
    jobs = [(row, suffix) for suffix in options.formats for row in rows]
    built = []
    if mode in TUNING_MODES:
        # One at a time, for each to have all the cores. The other format reuses the records.
        built += [build(*job, {"seconds": options.tune}) for job in jobs[: len(rows)]]
        jobs = jobs[len(rows) :]
    tuning = {"mode": "off" if mode == "rules" else "reuse"}
    with ThreadPoolExecutor(options.workers) as threads:
        built += threads.map(lambda job: build(*job, tuning), jobs)
    return [entry for entry in built if entry[2].exists()]


def _records(client: Client) -> list[Any]:
    return list(client.http.get("/v1/tuning", params={"limit": 10_000}).raise_for_status().json())


def _print_table(results: Results) -> None:
    ratios: dict[str, dict[str, float]] = {}
    print(
        f"{'':28}{'':16}{'ms':>8}{'/ peer':>8}{'of peak':>9}{'error':>10}"
        f"{'build s':>9}{'trials':>8}{'reused':>8}"
    )
    for row, entries in results.items():
        peers = results.get(row.removesuffix("-symbolic"), {})
        times = [peers[name]["ms"] for name in _PYTORCH if "ms" in peers.get(name, {})]
        for name, entry in entries.items():
            if "ms" not in entry:
                print(f"{row:28}{name:16}failed: {entry.get('failure')}")
                continue
            ratio = entry["ms"] / min(times, default=float("nan"))
            ratios.setdefault(name, {})[row] = ratio
            line = f"{row:28}{name:16}{entry['ms']:8.3f}{ratio:8.2f}"
            line += f"{entry['share']:9.0%}{entry['error']:10.1e}"
            if "report" in entry:
                tuning = entry["report"]["tuning"]
                line += f"{entry['build_s']:9.0f}{tuning['trials']:8}{tuning['reused']:8}"
            print(line + (f"   eager {entry['eager_ms']:.3f} ms" if "eager_ms" in entry else ""))
    groups = {"fp16": GOAL_ROWS, "operators": OPERATOR_ROWS, "production sizes": PRODUCTION_ROWS}
    for (name, by_row), (group, rows) in itertools.product(ratios.items(), groups.items()):
        goal = [by_row.get(row.name, math.nan) for row in rows]
        if name not in PEERS and all(ratio > 0 for ratio in goal):
            mean, worst = statistics.geometric_mean(goal), max(goal)
            print(f"{name}, {group}: {mean:.2f} of the peer's time, {worst:.2f} at worst")


def _parse() -> argparse.Namespace:
    def some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
        def parse(text: str) -> list[str]:
            names = [name for name in text.split(",") if name]
            if unknown := set(names) - set(known):
                raise argparse.ArgumentTypeError(f"{unknown} is not among {', '.join(known)}")
            return names

        return parse

    peers = ["stock", "torch"]
    if importlib.util.find_spec("tensorrt"):
        peers.append("tensorrt")
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=some_of(WORKLOADS), default=[row.name for row in TABLE])
    add("--operators", dest="workloads", action="store_const",
        const=[row.name for row in OPERATOR_ROWS], help="those workloads instead")  # fmt: skip
    add("--production", dest="workloads", action="store_const",
        const=[row.name for row in PRODUCTION_ROWS], help="those workloads instead")  # fmt: skip
    add("--formats", type=some_of(["pt2", "onnx"]), default=["pt2", "onnx"])
    add("--peers", type=some_of(PEERS), default=peers)
    add("--modes", type=some_of(MODES), default=["rules", "tuned"],
        help="docs/performance.md describes each")  # fmt: skip
    add("--tune", type=float, default=180, help="seconds for each model")
    add("--workers", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    add("--verify", action="store_true", help="also verify each build, and time its kernels")
    add("--folder", type=Path, help="keeps the exported models between runs")
    add("--load-records", type=Path)
    add("--save-records", type=Path)
    add("--json", type=Path, help="receives every figure and report")
    return parser.parse_args()


if __name__ == "__main__":
    main()
