"""Times one token of language models on the GPU, beside `torch.compile` as one CUDA graph.

The models have the shapes of published ones, and seeded random weights in bfloat16. The cache has
room for 2,048 tokens and is half full. A token's time includes picking it and fetching it.
"""

from __future__ import annotations

import argparse
import fcntl
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.gpu.contenders import AwaitTurn, Result, captured, time_calls
from benchmarks.gpu.entrant import Entrant
from benchmarks.gpu.workloads import Workload
from benchmarks.tables import print_row

ROOM, PROMPT, TOKENS = 2048, 1024, 64
_LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "qwen2-0.5b": None,
    "llama-3.2-1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "llama-3-8b": {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
ROWS = ["qwen2-0.5b", "llama-3.2-1b", "llama-3-8b", "llama-3-8b:int4"]


def seeded_model(name: str) -> Any:
    """On the card, where drawing its weights takes no time."""
    import torch
    import transformers

    from benchmarks.gpu.production import qwen2_config

    sizes = SHAPES[name]
    config = transformers.LlamaConfig(**_LLAMA, **sizes) if sizes else qwen2_config()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def _prompt() -> Any:
    import torch

    return torch.randint(30_000, (1, PROMPT), generator=torch.Generator().manual_seed(0))


def _time_tokens(start: Callable[[], Iterator[int]]) -> Result:
    """Of the third text, when every graph has been made."""
    for _ in range(3):
        moments = [time.perf_counter()]
        moments += [time.perf_counter() for _ in start()]
    steps = [1e3 * (after - before) for before, after in pairwise(moments)]
    return {"ms": statistics.median(steps[1:]), "first": steps[0]}


def _exported(name: str, root: Path) -> tuple[Path, Any]:
    """The file, and the logits after 200 tokens. The rows of one model share them."""
    import numpy as np
    import torch

    from tensorkiln.sdk.causal_lm import export_step

    source, logits = root / f"{name}.pt2", root / f"{name}.npy"
    with open(root / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not logits.exists():
            model = seeded_model(name)
            wanted = model(_prompt()[:, :200].cuda()).logits[0, -1].float().cpu().numpy()
            torch.export.save(export_step(torch, model.cpu(), ROOM), source)
            np.save(logits, wanted)
    return source, np.load(logits)


def ours(row: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    from benchmarks.building import build_here  # isort: skip  It chooses how TVM loads.

    import numpy as np
    import torch

    import tensorkiln
    from tensorkiln.loading.steps import step_inputs

    name, _, precision = row.model.partition(":")
    (source, wanted), prompt = _exported(name, folder.parent), _prompt()
    folder.mkdir()
    gc.collect()
    torch.cuda.empty_cache()
    spec = {"kv_cache": {"max_length": ROOM}, "weight_precision": precision or "model"}
    report = build_here(source, folder, "cuda", verify="off", **spec)
    stages = ", ".join(f"{stage.name} {stage.seconds:.0f}" for stage in report.stages)
    print(f"{row.model} is built. Seconds: {stages}", file=sys.stderr, flush=True)
    await_turn()
    free = torch.cuda.mem_get_info()[0]
    with tensorkiln.load(folder / "model.so") as loaded:
        for tokens, start in ((prompt[0, :199], 0), (prompt[0, 199:200], 199)):
            got = loaded.run(step_inputs(loaded.signature, tokens.tolist(), start))["logits"][0]
        result = _time_tokens(lambda: loaded.generate(prompt, TOKENS, stop_tokens=[]))
        result["peak"] = free - torch.cuda.mem_get_info()[0]
    products = (kernel for kernel in report.kernels if kernel.source.startswith("cuda.few_rows"))
    return result | {
        "read": sum(kernel.bytes * kernel.calls for kernel in products),
        "error": float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)),
        "build": sum(stage.seconds for stage in report.stages),
    }


def pytorch(row: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    """With transformers' static cache. Its prompt is not compiled."""
    import torch
    import transformers
    from torch._inductor import compile_fx, config

    config.freezing, config.compile_threads = True, 2
    model, prompt = seeded_model(row.model), _prompt().cuda()
    cache = transformers.StaticCache(config=model.config, max_cache_len=ROOM)

    def step(ids: Any) -> Any:
        return model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    def compile_then_wait(graph: Any, examples: Any) -> Any:
        compiled = compile_fx.compile_fx(graph, examples)
        await_turn()  # The first call autotunes.
        return compiled

    with torch.no_grad():
        token = step(prompt)
    compiled = torch.compile(step, backend=compile_then_wait, fullgraph=True, dynamic=False)
    replay, _ = captured(lambda: token.copy_(compiled(token)))

    @torch.no_grad()
    def text() -> Iterator[int]:
        cache.reset()
        yield token.copy_(step(prompt)).item()
        for _ in range(TOKENS - 1):
            replay()
            yield token.item()

    return _time_tokens(text) | {"peak": torch.cuda.max_memory_allocated()}


def bandwidth() -> float:
    """Bytes a second, as the card sums a tensor that no cache holds."""
    import torch

    values = torch.rand(1 << 30, device="cuda")
    return float(values.nbytes / time_calls(values.sum, torch.cuda.synchronize) * 1e3)


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"of {', '.join(ROWS)}")
    parser.add_argument("--peers", nargs="*", default=ROWS[:2], help="the rows that have a peer")
    options = parser.parse_args()
    jobs = [(name, "TensorKiln", ours) for name in options.rows]
    jobs += [(name, "`torch.compile`", pytorch) for name in options.rows if name in options.peers]
    with tempfile.TemporaryDirectory() as folder:
        entrants = [Entrant(Workload(row, 1), who, run, Path(folder)) for row, who, run in jobs]
        for entrant in entrants:
            entrant.await_ready()
        speed = bandwidth()
        print(f"{torch.cuda.get_device_name()} reads memory at {speed / 1e9:,.0f} GB/s.\n")
        titles = [
            "Token, ms",
            "First token, ms",
            "Peak, GB",
            "Share of bandwidth",
            "Error",
            "Build, s",
        ]
        print_row(["Model", "Runtime", *titles])
        print_row(["---"] * (len(titles) + 2))
        for entrant in sorted(entrants, key=lambda each: options.rows.index(each.row.model)):
            print_row([entrant.row.model, entrant.name, *_cells(entrant.result(), speed)])
            entrant.process.join()  # What it frees would count against the next one's peak.


def _cells(found: dict[str, Any], speed: float) -> list[str]:
    if "failure" in found:
        return [found["failure"]]
    cells = [f"{found['ms']:.3f}", f"{found['first']:.1f}", f"{found['peak'] / 1e9:.1f}"]
    if "read" not in found:
        return [*cells, "", "", ""]
    share = found["read"] / (found["ms"] / 1e3) / speed
    return [*cells, f"{share:.0%}", f"{found['error']:.0e}", f"{found['build']:.0f}"]


if __name__ == "__main__":
    main()
