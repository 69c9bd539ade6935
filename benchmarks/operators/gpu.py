"""Times each family of operators on the GPU, in fp32, beside PyTorch, the worst first.

python -m benchmarks.operators.gpu [--tune SECONDS] [PATTERN ...]

The peer is the faster of eager PyTorch and `torch.compile`. Ten calls of each side, ours too, are
replayed as one CUDA graph, since most of these take less time than the host needs for a call.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.gpu.contenders import AwaitTurn, captured, time_calls
from benchmarks.gpu.entrant import Entrant
from benchmarks.gpu.workloads import Workload
from benchmarks.tables import print_row

HEADINGS = "Case", "µs", "Eager, µs", "`torch.compile`, µs", "/ faster peer", "Error"
_CALLS = 10


def _prepare(name: str, folder: Path) -> tuple[Any, Any, list[Any], dict[str, Any]]:
    """Builds our library. Gives the module, the same compiled, its inputs and our spec."""
    from benchmarks.building import build_here  # isort: skip  It chooses how TVM loads.

    import torch

    from benchmarks.operators.__main__ import export
    from benchmarks.operators.cases import CASES

    case = CASES[name]
    torch.manual_seed(0)
    module, inputs = case.make().eval().requires_grad_(False), case.arrays()

    folder.mkdir(parents=True)
    export(case, folder / "model.onnx")
    spec = {"dims": {f"n{a}": {"typical": inputs[0].shape[a]} for a in case.symbolic}}
    build_here(folder / "model.onnx", folder, "cuda", verify="off", **spec)
    module, inputs = module.cuda(), [tensor.cuda() for tensor in inputs]
    compiled = torch.compile(module, dynamic=False)
    with torch.no_grad():
        compiled(*inputs)
    return module, compiled, inputs, spec


def _microseconds(call: Callable[[], Any], reads_sizes: bool) -> float:
    import torch

    if reads_sizes:  # No graph can hold such a call.
        return 1e3 * time_calls(call, torch.cuda.synchronize, 0.003)
    replay, _ = captured(lambda: [call() for _ in range(_CALLS)])
    return 1e3 * time_calls(replay, torch.cuda.synchronize, 0.003) / _CALLS


def _ours(path: Path, inputs: Sequence[Any], reads_sizes: bool) -> tuple[float, Any]:
    import torch

    import tensorkiln

    with tensorkiln.load(path, wait=False) as model:
        result = model(*inputs)
        model.wait()
        results = map(torch.from_dlpack, result if isinstance(result, tuple) else [result])
        out = {info.name: each.clone() for info, each in zip(model.outputs, results, strict=True)}
        named = {info.name: each for info, each in zip(model.inputs, inputs, strict=True)}
        spent = _microseconds(lambda: model.run(named, None if reads_sizes else out), reads_sizes)
    return spent, next(iter(out.values()))


def _measure(name: str, folder: Path, prepared: Any, tune: float) -> list[float]:
    from benchmarks.building import build_here

    (module, compiled, inputs, spec), reads_sizes = prepared, name.startswith(("nonzero", "masked"))
    spent, got = _ours(folder / "model.so", inputs, reads_sizes)
    calls = (functools.partial(each, *inputs) for each in (module, compiled))
    peers = [_microseconds(call, reads_sizes) for call in calls]
    wanted = result[0] if isinstance(result := module(*inputs), tuple) else result
    error = (got.double() - wanted.double()).norm() / wanted.double().norm()
    row = [spent, *peers, spent / min(peers), error.item()]
    if tune:
        options = spec | {"verify": "off", "tuning": {"seconds": tune}}
        build_here(folder / "model.onnx", folder, "cuda", **options)
        row.append(spent / _ours(folder / "model.so", inputs, reads_sizes)[0])
    print(name, *(f"{n:.3g}" for n in row), sep="\t", file=sys.stderr, flush=True)
    return row


@contextmanager
def _failing_alone(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        print(f"{name} failed: {error!r:.300}", flush=True)


def _contend(names: Sequence[str], tune: float, _: Workload, root: Path, turn: AwaitTurn) -> Any:
    import benchmarks.building  # noqa: F401  # isort: skip  It chooses how TVM loads.

    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads, torch._dynamo.config.recompile_limit = 1, 1000
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    prepared, rows = {}, {}
    for name in names:
        with _failing_alone(name):
            prepared[name] = _prepare(name, root / name)
    turn()
    for name in prepared:
        with _failing_alone(name):
            rows[name] = _measure(name, root / name, prepared[name], tune)
    return rows


def main() -> None:
    import torch

    from benchmarks.operators.cases import CASES

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*/*"], help="such as 'topk/*'")
    parser.add_argument("--tune", type=float, default=0, help="also tune each case for this long")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options, rows = parser.parse_args(), {}
    names = [n for n in CASES if any(fnmatch.fnmatch(n, pattern) for pattern in options.patterns)]
    if not names:
        parser.error(f"no such case. They are: {' '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        shares = (names[n :: options.jobs] for n in range(min(options.jobs, len(names))))
        jobs = (functools.partial(_contend, share, options.tune) for share in shares)
        entrants = [Entrant(Workload("sweep", 1), "", job, Path(folder)) for job in jobs]
        for entrant in entrants:
            entrant.await_ready()
        for entrant in entrants:
            rows |= entrant.result()
            if failure := rows.pop("failure", None):
                print(f"failed: {failure}", flush=True)
    print(f"{torch.cuda.get_device_name()}\n")
    headings = [*HEADINGS, "Gain by tuning"] if options.tune else HEADINGS
    print_row(headings)
    print_row(["---"] * len(headings))
    for name, (*times, ratio, error) in sorted(
        ((n, r[:5]) for n, r in rows.items()), key=lambda each: -each[1][3]
    ):
        cells = [*(f"{n:.1f}" for n in times), f"{ratio:.2f}", f"{error:.0e}"]
        print_row([name, *cells, *(f"{gain:.2f}" for gain in rows[name][5:])])
    ratios = [row[3] for row in rows.values()]
    mean, slow = statistics.geometric_mean(ratios), sum(ratio > 1.5 for ratio in ratios)
    print(f"\nGeometric mean {mean:.2f}; {slow} of {len(ratios)} over 1.5")


if __name__ == "__main__":
    main()
