"""Times what picking a token adds to `generate`, on a model so small that little else takes time.

python -m benchmarks.decode.picking [--target cuda]
"""

from benchmarks.building import build_here  # isort: skip  It chooses how TVM loads.

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tensorkiln
from benchmarks.tables import print_row
from tensorkiln.sdk.causal_lm import export_step

VOCABULARY, TOKENS = 151_936, 200
SAMPLINGS = {
    "Greedy": {},
    "`temperature`": {"temperature": 0.8},
    "`top_k`": {"top_k": 50},
    "`top_p`": {"top_p": 0.9},
    "`top_k` and `top_p`": {"top_k": 50, "top_p": 0.9},
}


def build(folder, target):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    program = export_step(torch, transformers.LlamaForCausalLM(config), TOKENS + 1)
    torch.export.save(program, folder / "model.pt2")
    build_here(folder / "model.pt2", folder, target, kv_cache={"max_length": TOKENS + 1})
    return folder / "model.so"


def picked_by_numpy(model):
    token = 1
    for position in range(TOKENS):
        yield (token := int(model(np.array([[token]]), np.array([position])).argmax()))


def microseconds(tokens):
    return 1e6 * np.median(np.diff([time.perf_counter() for _ in tokens]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="native")
    parser.add_argument("--turns", type=int, default=3, help="each figure is the best of these")
    options, turns = parser.parse_args(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        tensorkiln.load(build(Path(folder), options.target)) as model,
    ):
        for _ in range(options.turns):
            texts = [model.generate([1], TOKENS, **each) for each in SAMPLINGS.values()]
            turns.append([microseconds(each) for each in (*texts, picked_by_numpy(model))])
    print_row(["Pick", "Token, µs"])
    print_row(["---"] * 2)
    for name, best in zip([*SAMPLINGS, "Greedy, by NumPy"], np.min(turns, 0), strict=True):
        print_row([name, f"{best:.0f}"])


if __name__ == "__main__":
    main()
