"""Serves a reranker to concurrent clients through Triton, on TensorKiln and on ONNX Runtime.

python -m benchmarks.serving [--clients N] [--turns N]

The model is cross-encoder/ms-marco-MiniLM-L6-v2. Both have one server, configuration and adapter.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.building import build_here
from benchmarks.tables import print_row
from benchmarks.triton_server import infer, serve
from tensorkiln.loading.triton_repository import write_model
from tensorkiln.targets.probe import probe

MODEL, TURN_SECONDS = "cross-encoder/ms-marco-MiniLM-L6-v2", 3
PEER = """
import onnxruntime
from tensorkiln.loading import triton_model

class TritonPythonModel(triton_model.TritonPythonModel):
    def open(self, folder):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = {threads}
        return onnxruntime.InferenceSession(folder / "model.onnx", options)
"""
QUERIES = "How hot does a kiln get?", "what is a compiler", "When do swallows fly south?"
PASSAGES = (
    "Stoneware is fired at about 1,200 degrees Celsius, and porcelain is fired hotter still. ",
    "A compiler translates a program into the instructions that a processor runs. ",
    "Swallows leave Europe in September, and spend the winter south of the Sahara. ",
    "Bread should rest for an hour before it is cut. ",
)


def export(path):
    """Gives the requests, each one query with four passages, and PyTorch's scores for them."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    batches = [
        dict(
            tokenizer(
                [query] * 4, [text * times for text in PASSAGES], padding=True, return_tensors="pt"
            )
        )
        for query in QUERIES
        for times in (1, 3, 6)
    ]
    sizes = {name: {0: "batch", 1: "length"} for name in batches[0]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        options = {"dynamic_shapes": sizes, "output_names": ["scores"], "external_data": False}
        torch.onnx.export(model, (), path, kwargs=batches[0], verbose=False, **options)
        return [
            ({x: each[x].numpy() for x in each}, model(**each).logits.numpy()) for each in batches
        ]


def ask(address, model, requests, first):
    """One client's turn. Gives each request's seconds and error."""
    from tritonclient.http import InferenceServerClient

    found, end = [], time.perf_counter() + TURN_SECONDS
    with InferenceServerClient(address) as client:
        while (start := time.perf_counter()) < end:
            feed, wanted = requests[(first + len(found)) % len(requests)]
            scores = infer(client, model, feed)["scores"]
            found.append((time.perf_counter() - start, np.abs(scores - wanted).max()))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--turns", type=int, default=5)
    options, cpu = parser.parse_args(), probe().cpu
    with tempfile.TemporaryDirectory() as scratch:
        folder, models = Path(scratch), Path(scratch, "models")
        requests = export(folder / "model.onnx")
        build_here(folder / "model.onnx", folder)
        print(write_model(folder / "model.so", models / "tensorkiln", None))
        peer = shutil.copytree(models / "tensorkiln", models / "onnxruntime") / "1"
        shutil.copy(folder / "model.onnx", peer)
        (peer / "model.py").write_text(PEER.format(threads=cpu.cores))
        rates, answers = ({"tensorkiln": [], "onnxruntime": []} for _ in range(2))
        with serve(models) as address, ThreadPoolExecutor(options.clients) as threads:
            for model in [*rates] * options.turns:
                time.sleep(0.5)  # The other runtime's threads go to sleep.
                start, turn = time.perf_counter(), partial(ask, address, model, requests)
                found = [each for own in threads.map(turn, range(options.clients)) for each in own]
                rates[model].append(len(found) / (time.perf_counter() - start))
                answers[model] += found
    print(f"{cpu.name}, {cpu.cores} cores, {options.clients} clients\n")
    print_row(["Runtime", "Requests a second", "Median wait, ms", "Largest error of a score"])
    print_row(["---"] * 4)
    for model, found in answers.items():
        waits, errors = zip(*found, strict=True)
        rate, wait = statistics.median(rates[model]), 1e3 * statistics.median(waits)
        print_row([model, f"{rate:.1f}", f"{wait:.0f}", f"{max(errors):.0e}"])


if __name__ == "__main__":
    main()
