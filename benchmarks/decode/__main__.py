"""Times one token at a short and a long context, and a prompt, on this machine's CPU.

llama.cpp takes part if llama-bench and llama-quantize are on PATH, and `gguf` is installed.
"""

from benchmarks.building import build_here  # isort: skip  It chooses how TVM loads.

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import timeit
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.decode.files import write_gguf, write_onnx
from benchmarks.decode.runtimes import CONTEXTS, PROMPT, ROOM
from benchmarks.tables import print_row
from tensorkiln.sdk.causal_lm import export_step


def prepare(name, folder):
    """For each row of the table, its file, and for ours the bytes of weights that a token reads."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.export.save(export_step(torch, model, ROOM), folder / "model.pt2")
    write_onnx(model, folder / "fp32.onnx", ROOM, four_bits=False)
    write_onnx(model, folder / "int4.onnx", ROOM, four_bits=True)

    def ours(source, precision="model", cache="model"):
        place = Path(tempfile.mkdtemp(dir=folder))
        spec = {"kv_cache": {"max_length": ROOM, "precision": cache}, "weight_precision": precision}
        report = build_here(folder / source, place, **spec)
        if report.verification.status != "passed":
            raise SystemExit(f"{source} was not verified: {report.verification.reason}")
        products = (kernel for kernel in report.kernels if kernel.source.endswith("product"))
        return place / "model.so", sum(kernel.bytes * kernel.calls for kernel in products)

    rows = {
        "TensorKiln, fp32": ours("model.pt2"),
        "ONNX Runtime, fp32": (folder / "fp32.onnx", None),
        "TensorKiln, `int8`": ours("model.pt2", "int8"),
        "TensorKiln, `int4`": ours("model.pt2", "int4"),
        "TensorKiln, `int4`, cache in `fp16`": ours("model.pt2", "int4", "fp16"),
        "TensorKiln, `MatMulNBits`": ours("int4.onnx"),
        "ONNX Runtime, `MatMulNBits`": (folder / "int4.onnx", None),
    }
    if shutil.which("llama-bench") and shutil.which("llama-quantize") and find_spec("gguf"):
        write_gguf(model, folder / "int4.gguf")
        rows["llama.cpp, Q4_0"] = folder / "int4.gguf", None
    return rows


def bandwidth():
    """Bytes a second, as all cores sum a tensor that no cache holds."""
    values = torch.ones(1 << 28)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=10))


def turn(file):
    command = [sys.executable, "-m", "benchmarks.decode.runtimes", file]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--turns", type=int, default=3, help="each figure is the best of these")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = prepare(options.model, Path(folder))
        turns = [[turn(file) for file, _ in rows.values()] for _ in range(options.turns)]
    speed = bandwidth()
    print(f"Memory is read at {speed / 1e9:.0f} GB/s.\n")
    titles = [*(f"Token at {n:,}, ms" for n in CONTEXTS), f"Prompt of {PROMPT}, ms", "Peak, MB"]
    print_row(["Runtime and weights", *titles, "Share of bandwidth"])
    print_row(["---"] * (len(titles) + 2))
    for (name, (_, read)), best in zip(rows.items(), np.min(turns, 0), strict=True):
        share = f"{read / (best[0] / 1e3) / speed:.0%}" if read else ""
        print_row([name, *(f"{n:.1f}" for n in best[:2]), *(f"{n:.0f}" for n in best[2:]), share])


if __name__ == "__main__":
    main()
