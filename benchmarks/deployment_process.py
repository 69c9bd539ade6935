"""One measurement of benchmarks/deployment.py. It imports no more than a user's program would."""

import sys
import time

import numpy as np

what, runtime, path, *numbers = sys.argv[1:]
X = {"x": np.ones((1, 16), "float32")}


def load(threads=None):
    """A function from the inputs by name to the outputs."""
    if runtime == "tensorkiln":
        import tensorkiln

        return tensorkiln.load(path, threads=threads).run
    from functools import partial

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def text(batch, length):
    ones = np.ones((batch, length), "int64")
    return {"input_ids": ones, "attention_mask": ones, "token_type_ids": ones}


def seconds_each(function, *arguments):
    times = []
    for _ in range(50):
        began = time.perf_counter()
        for _ in range(2000):
            function(*arguments)
        times.append((time.perf_counter() - began) / 2000)
    return np.median(times)


def start():
    load()(X)
    return []


def call():
    whole = seconds_each(run := load(), X)
    entry = run.__self__._entry if runtime == "tensorkiln" else None
    return whole, seconds_each(entry._run, *entry._operands) if entry else 0


def threads(count):
    from concurrent.futures import ThreadPoolExecutor

    def rate(models):
        began = time.perf_counter()
        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(lambda run: [run(text(1, 64)) for _ in range(60)], models))
        return len(models) / (time.perf_counter() - began)

    rate(models := [load(threads=1) for _ in range(count)])
    return [rate(models) / rate(models[:1])]


def memory(calls):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) / 1024 for line in status if line.startswith("VmHWM"))

    run, random = load(), np.random.default_rng(0)
    run(text(8, 512))
    first = peak()
    for number in range(calls):
        # Most are short, as texts are, which also keeps the run to minutes.
        most = (8, 512) if number % 500 == 0 else (1, 8)
        run(text(*random.integers(1, most, endpoint=True)))
    return first, peak()


if __name__ == "__main__":
    measurements = {"start": start, "call": call, "threads": threads, "memory": memory}
    print(*measurements[what](*map(int, numbers)), flush=True)
