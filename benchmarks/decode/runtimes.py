"""One runtime's turn, in a process of its own so that its memory is its own.

    python -m benchmarks.decode.runtimes FILE

It prints the milliseconds of a token at each context and of a prompt, and its peak in megabytes.
"""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

CONTEXTS, PROMPT, TOKENS = (32, 2048), 256, 32
ROOM = max(CONTEXTS) + TOKENS
THREADS = len(os.sched_getaffinity(0))


def tensorkiln_step(path):
    import tensorkiln
    from tensorkiln.loading.steps import step_inputs

    model = tensorkiln.load(path, threads=THREADS)
    return lambda tokens, start: model.run(step_inputs(model.signature, tokens, start))["logits"]


def onnx_runtime_step(path):
    """Each past and present is one buffer, as in onnxruntime-genai."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    binding, kept = session.io_binding(), []
    binding.bind_output("logits")
    for past, present in zip(session.get_inputs()[2:], session.get_outputs()[1:], strict=True):
        rows = np.full([1, past.shape[1], ROOM, past.shape[3]], 0, "float32")
        kept.append(onnxruntime.OrtValue.ortvalue_from_numpy(rows))
        binding.bind_ortvalue_input(past.name, kept[-1])
        binding.bind_ortvalue_output(present.name, kept[-1])

    def step(tokens, start, kept=kept):
        binding.bind_cpu_input("input_ids", np.array([tokens]))
        binding.bind_cpu_input("attention_mask", np.ones((1, start + len(tokens)), "int64"))
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return step


def time_steps(step):
    def timed(tokens, start):
        began = time.perf_counter()
        step(tokens, start).argmax()
        return 1e3 * (time.perf_counter() - began)

    text = np.random.default_rng(0).integers(1000, size=ROOM).tolist()
    for start in range(0, max(CONTEXTS), PROMPT):
        step(text[start : start + PROMPT], start)
    times = [
        statistics.median(timed(text[n : n + 1], n) for n in range(context, context + TOKENS))
        for context in CONTEXTS
    ]
    times.append(timed(text[:PROMPT], 0))
    return *times, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def time_llama_cpp(path):
    """By its own benchmark, with the better of its two kinds of attention."""

    def best(*options):
        command = ["llama-bench", "-m", path, "-t", str(THREADS), "-fa", "off,on", "-o", "json"]
        found = subprocess.run([*command, *map(str, options)], capture_output=True, check=True)
        return min(statistics.median(row["samples_ns"]) for row in json.loads(found.stdout)) / 1e6

    times = [best("-p", 0, "-n", 1, "-r", TOKENS, "-d", context) for context in CONTEXTS]
    return (
        *times,
        best("-p", PROMPT, "-n", 0, "-r", 1),
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )


if __name__ == "__main__":
    file = sys.argv[1]
    opened = tensorkiln_step if file.endswith(".so") else onnx_runtime_step
    *spent, kilobytes = time_llama_cpp(file) if file.endswith(".gguf") else time_steps(opened(file))
    print(json.dumps([*spent, kilobytes * 1024 / 1e6]))
