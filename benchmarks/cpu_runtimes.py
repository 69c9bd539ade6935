"""Runs one model in one runtime, in a process of its own that is frozen between its turns.

Every runtime's threads spin for a while after a call. Frozen, they cannot slow the next runtime.
"""

import multiprocessing
import os
import signal
import time
from pathlib import Path

from tensorkiln.loading.host_memory import aligned_empty


def _tensorkiln(threads):
    import tensorkiln

    def load(path, inputs):
        model = tensorkiln.load(path, threads=threads)
        return lambda: model.run(inputs), lambda result: next(iter(result.values()))

    return load


def _through_tvm(threads):
    os.environ["TVM_NUM_THREADS"] = str(threads)
    from tensorkiln.targets.tvm_import import import_tvm

    tvm = import_tvm()
    from tvm import relax

    def load(path, inputs):
        main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
        tensors = [tvm.runtime.tensor(array) for array in inputs.values()]
        first = lambda result: result if hasattr(result, "numpy") else result[0]  # noqa: E731
        return lambda: main(*tensors), lambda result: first(result).numpy()

    return load


def _stock_tvm(threads):
    load_library = _through_tvm(threads)
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    from tensorkiln.targets.probe import probe

    def load(path, inputs):
        target = tvm.target.Target({"kind": "llvm", "mcpu": probe().cpu.mcpu})
        library = path.with_suffix(".stock.so")
        tvm.compile(from_onnx(onnx.load(path)), target).export_library(str(library))
        return load_library(library, inputs)

    return load


def _onnxruntime(threads):
    import onnxruntime

    def load(path, inputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs), lambda result: result[0]

    return load


def _openvino(threads):
    import sys

    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would send usage statistics.
    import openvino

    def load(path, inputs):
        core = openvino.Core()
        model = core.read_model(path)
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        settings["INFERENCE_NUM_THREADS"] = threads
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        shared = {"share_inputs": True, "share_outputs": True}
        return lambda: request.infer(inputs, **shared), lambda result: result[0].copy()

    return load


RUNTIMES = {
    "tensorkiln": _tensorkiln,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "main": _through_tvm,
    "stock": _stock_tvm,
}


class Runner:
    def __init__(self, runtime, path, given, threads):
        self.times = []
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, runtime, path, given, threads)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.output, self.peak_bytes, self.held_bytes = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)

    def take_turn(self, seconds):
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(seconds)
        self.times += self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, runtime, path, given, threads):
    load, inputs = RUNTIMES[runtime](threads), {}
    # Every runtime gets arrays that are aligned as its kernels like, as PyTorch's are.
    for name, array in given.items():
        inputs[name] = aligned_empty(array.shape, array.dtype)
        inputs[name][...] = array
    before = _memory("VmRSS")
    run, read = load(path, inputs)
    run()
    output = read(run())
    pipe.send((output, _memory("VmHWM") - before, _memory("VmRSS") - before))
    while True:
        seconds, times = pipe.recv(), []
        run()  # The others have had the caches meanwhile.
        while sum(times) < seconds:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        pipe.send(times)


def _memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
