"""Each way to run a workload.

A peer has a process of its own. It prepares while the others do, calls `await_turn`, and then has
the GPU to itself, so that neither its own autotuning nor its timing is disturbed.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import Workload

Result = dict[str, float]
AwaitTurn = Callable[[], None]


def library(folder: Path, path: Path) -> Result:
    """One of our libraries, called from PyTorch with a new output for each call."""
    import torch

    import tensorkiln

    inputs = [tensor.cuda() for tensor in torch.load(folder / "inputs.pt")]
    with tensorkiln.load(path, wait=False) as model:
        milliseconds = time_calls(lambda: model(*inputs), model.wait)
        output = model(*inputs)
        model.wait()
    output = output[0] if isinstance(output, tuple) else output
    return {"ms": milliseconds, "error": _error(torch.from_dlpack(output), folder)}


def _in_plain_tvm(folder: Path, path: Path, await_turn: AwaitTurn) -> Result:
    from tensorkiln_compiler.targets import import_tvm_without_cuda

    import_tvm_without_cuda()
    import torch
    import tvm
    from tvm import relax

    device = tvm.cuda()
    main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), device)["main"]
    inputs = [tvm.runtime.tensor(t.numpy(), device) for t in torch.load(folder / "inputs.pt")]
    main(*inputs)
    await_turn()
    milliseconds = time_calls(lambda: main(*inputs), device.sync)
    output = main(*inputs)
    output = output if hasattr(output, "numpy") else output[0]
    return {"ms": milliseconds, "error": _error(torch.from_numpy(output.numpy()), folder)}


def stock_tvm(workload: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    """TVM's own ONNX importer and default pipeline, with CUDA graphs on."""
    from tensorkiln_compiler.targets import import_tvm_without_cuda

    import_tvm_without_cuda()
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(onnx.load(folder / "model.onnx"))
    module = relax.transform.DecomposeOpsForInference()(module)
    with tvm.transform.PassContext(opt_level=3, config={"relax.backend.use_cuda_graph": True}):
        executable = relax.build(module, tvm.target.Target.from_device(tvm.cuda()))
    executable.export_library(str(folder / "stock.so"))
    return _in_plain_tvm(folder, folder / "stock.so", await_turn)


def pytorch(workload: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    """`torch.compile` with freezing, cuDNN autotuning and channels-last, as one CUDA graph.

    `eager_ms` is the same model without the compiler or the graph.
    """
    import torch
    from torch._inductor import compile_fx, config

    config.freezing, config.compile_threads = True, 4 if workload.model == "unet" else 1
    model, inputs = _on_card(workload)

    def compile_then_wait(graph: Any, examples: Any) -> Any:
        compiled = compile_fx.compile_fx(graph, examples)
        await_turn()  # The first call autotunes.
        return compiled

    compiled = torch.compile(model, backend=compile_then_wait, fullgraph=True, dynamic=False)
    result = _replayed(compiled, inputs, folder)
    with torch.no_grad():
        return result | {"eager_ms": time_calls(lambda: model(*inputs), torch.cuda.synchronize)}


def eager(workload: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    """The same without the compiler, which takes no recurrent layer and slows some others."""
    model, inputs = _on_card(workload)
    await_turn()
    return _replayed(model, inputs, folder)


def _on_card(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model, inputs = workloads.load(workload)
    if not any(isinstance(each, torch.nn.Conv2d | torch.nn.Conv3d) for each in model.modules()):
        return model.cuda(), tuple(tensor.cuda() for tensor in inputs)
    rank, last = (5, torch.channels_last_3d) if inputs[0].ndim == 5 else (4, torch.channels_last)
    inputs = tuple(t.cuda().to(memory_format=last) if t.ndim == rank else t.cuda() for t in inputs)
    return model.cuda().to(memory_format=last), inputs


def _replayed(model: Any, inputs: tuple[Any, ...], folder: Path) -> Result:
    import torch

    replay, output = captured(lambda: model(*inputs))
    return {"ms": time_calls(replay, torch.cuda.synchronize), "error": _error(output, folder)}


def captured(call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """What replays the call as one CUDA graph, and where its result then is."""
    import torch

    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph.replay, call()


def tensorrt(workload: Workload, folder: Path, await_turn: AwaitTurn) -> Result:
    """A strongly typed TensorRT engine, as one CUDA graph."""
    import tensorrt as trt
    import torch

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / "model.onnx")):
        raise RuntimeError(str(parser.get_error(0)))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    await_turn()  # Its builder times kernels.
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    tensors = [tensor.cuda() for tensor in torch.load(folder / "inputs.pt")]
    shape = tuple(np.load(folder / "expected.npz")["shape"])
    tensors.append(torch.empty(shape, dtype=getattr(torch, workload.dtype), device="cuda"))
    for index, tensor in enumerate(tensors):
        context.set_tensor_address(engine.get_tensor_name(index), tensor.data_ptr())
    context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    milliseconds = time_calls(graph.replay, torch.cuda.synchronize)
    return {"ms": milliseconds, "error": _error(tensors[-1], folder)}


def time_calls(
    call: Callable[[], object], synchronize: Callable[[], object], seconds: float = 0.03
) -> float:
    """Milliseconds a call: the median of 7 rounds of calls made back to back, `seconds` a round."""

    def round_of(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    round_of(3)
    count = max(3, int(seconds / round_of(10)))
    return statistics.median(round_of(count) for _ in range(7)) * 1e3


def _error(output: Any, folder: Path) -> float:
    """The relative L2 distance from the fp32 result."""
    expected = np.load(folder / "expected.npz")["result"].astype("float64")
    return float(np.linalg.norm(workloads.sampled(output) - expected) / np.linalg.norm(expected))
