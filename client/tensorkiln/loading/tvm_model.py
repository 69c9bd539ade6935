"""A model that runs through TVM: one with no C entry, as for Metal or from release 0.1.0."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.manifest import read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import TensorInfo
from tensorkiln.loading import fit
from tensorkiln.loading.dlpack import CUDA, is_dlpack
from tensorkiln.loading.model import Model, Opening, Weights, run_failed
from tensorkiln.loading.sampling import Sampling, Step
from tensorkiln.loading.seeding import Keys
from tensorkiln.loading.steps import logits_of
from tensorkiln.loading.tensors import Checker
from tensorkiln.loading.tvm_entry import TvmEntry, open_library
from tensorkiln.loading.weights import Preparation, file_beside
from tensorkiln.targets.devices import device_of
from tensorkiln.targets.tvm_import import import_tvm

_ALIGNMENT = 64  # What TVM's kernels assume of every tensor.
# TVM never unloads a library, so each file is loaded once, with one copy of its weights.
_modules: dict[tuple[int, int, int], Any] = {}
_gpu_lock = threading.RLock()
# On a GPU, TVM keeps a graph and buffers for every set of shapes until its machine is dropped.
_MOST_SHAPES = 32


class TvmModel(Model):
    def __init__(self, path: Path, opening: Opening) -> None:
        weights, device, threads, seed, _, self._key, on_kernel = opening
        manifest = read_manifest(path)
        super().__init__(path, manifest.model_dump())
        fit.check_hardware(manifest, device)
        if threads and manifest.target.is_cpu:
            raise KilnError(
                "invalid_option",
                f"{path} runs on TVM's threads, which one model cannot choose the number of.",
                "Set TVM_NUM_THREADS. On Linux, a library that is compiled again takes `threads`.",
            )
        if on_kernel:
            detail = f"{path} runs through TVM, which does not time its kernels."
            raise KilnError("invalid_option", detail, "On Linux, compile the model again.")
        fit.check_runtime(manifest)
        self.device = device_of(manifest.target, device)
        self._start = partial(TvmEntry, _open(path), self.device)
        self._entry = self._start()
        self._shapes: set[tuple[Any, ...]] = set()
        # TVM captures graphs in a mode in which any other thread's allocation fails.
        self._lock = self._lock if manifest.target.is_cpu else _gpu_lock
        self._keys = Keys(seed)
        self._weights: list[Any] = []
        self._state: dict[str, Any] = {}
        self._reset()
        if weights is not None or self.signature.weights:
            self.set_weights(file_beside(path) if weights is None else weights)

    def set_weights(self, weights: Weights) -> None:
        checker = Checker(None, "invalid_weights")
        prepared = Preparation(self._path, self.manifest, weights)
        placed = [self._place(checker, *each) for each in prepared]
        with self._lock:
            self._check_open()
            self._weights = placed

    def _run(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> list[Any]:
        signature, values, out = self.signature, {**self._state, **given}, out or {}
        if missing := [name for name in signature.state if name not in values]:
            raise self._wrong_inputs(f"The input {missing[0]!r} is missing")
        tensors = self._place_inputs(values)
        try:
            if key := self._key or self._keys.advance():
                self._entry.set_key(key)
            results = self._entry.run([*tensors, *self._weights])
        except (RuntimeError, ValueError, TypeError) as error:
            raise run_failed(error) from error
        self._bound_memory([*tensors, *results])
        by_name = dict(zip((each.name for each in signature.outputs), results, strict=True))
        for name, array in out.items():
            _copy_out(name, by_name[name], array)
        if out:
            self.device.sync()
        self._state = {name: by_name[output] for name, output in signature.state.items()}
        on_device = any(map(is_dlpack, given.values()))
        return [
            out[name] if name in out else self._as_returned(name, by_name[name], on_device)
            for name in self._output_names
        ]

    def _stepper(self, sampling: Sampling, texts: int) -> Step:
        logits = logits_of(self.signature)
        assert logits is not None
        place = self._output_names.index(logits.name)

        def step(inputs: Sequence[np.ndarray], uniforms: Sequence[float]) -> list[int]:
            scores = self._run(dict(zip(self._input_names, inputs, strict=True)), None)[place]
            rows = scores.reshape(texts, -1, scores.shape[-1])[:, -1]
            return list(map(sampling.pick, rows, uniforms))

        return step

    def _bound_memory(self, tensors: Sequence[Any]) -> None:
        if not self.manifest.target.is_cpu:
            self._shapes.add(tuple(tuple(each.shape) for each in tensors))
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes, self._entry = set(), self._start()
            import_tvm().get_global_func("vm.builtin.memory_manager.clear")()

    def _place_inputs(self, values: Mapping[str, Any]) -> list[Any]:
        signature = self.signature
        checker = Checker(signature, "invalid_input")
        placed = {
            each.name: self._place(checker, signature.as_called(each), values[each.name])
            for each in signature.inputs
            if each.name not in signature.optional or values.get(each.name) is not None
        }
        for each in signature.inputs:
            if each.name not in placed:
                shape = signature.absent_shape(each, checker.sizes)
                placed[each.name] = import_tvm().runtime.empty(shape, each.dtype, self.device)
            elif each.name in signature.optional:
                placed[each.name] = _view(placed[each.name], [1, *placed[each.name].shape])
        return [placed[each.name] for each in signature.inputs]

    def _place(self, checker: Checker, info: TensorInfo, value: Any) -> Any:
        """The value as a TVM tensor on the device; a suitable DLPack tensor is not copied."""
        value, runtime = checker.accept(info, value, _import), import_tvm().runtime
        if isinstance(value, np.ndarray):
            return runtime.tensor(value, self.device)
        if value.device != self.device or value.data_ptr() % _ALIGNMENT:
            return runtime.empty(value.shape, value.dtype, self.device).copyfrom(value)
        return value

    def _as_returned(self, name: str, tensor: Any, on_device: bool) -> Any:
        if name in self._reshaped:
            if (shape := self.signature.returned_shape(name, tensor.shape)) is None:
                return None
            tensor = _view(tensor, shape)
        return tensor if on_device else tensor.numpy()

    def _read_state(self) -> dict[str, Any]:
        return {name: x.numpy() if is_dlpack(x) else x.copy() for name, x in self._state.items()}

    def _reset(self) -> None:
        self._keys.reset()
        self._state = self.manifest.read_initial_state()

    def _close(self) -> None:
        del self._entry, self._state, self._weights


def _import(value: Any) -> Any:
    import tvm_ffi

    tensor = value
    if not isinstance(value, tvm_ffi.Tensor):
        # TVM works on the default stream, which the producer is thus asked to make wait.
        on_cuda = value.__dlpack_device__()[0] == CUDA
        tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=1) if on_cuda else value)
    return tensor if tensor.is_contiguous() else np.from_dlpack(value)


def _view(tensor: Any, shape: Sequence[int]) -> Any:
    return import_tvm().runtime.Tensor._create_view(tensor, tuple(shape))


def _copy_out(name: str, result: Any, target: Any) -> None:
    try:
        target = _import(target) if is_dlpack(target) else target
        if (str(target.dtype), tuple(target.shape)) != (str(result.dtype), tuple(result.shape)):
            raise ValueError(f"it is {target.dtype} {list(target.shape)}")
        if isinstance(target, np.ndarray):
            np.copyto(target, result.numpy())
        else:
            result.copyto(target)
    except (AttributeError, BufferError, RuntimeError, ValueError) as error:
        raise KilnError(
            "invalid_output",
            f"{name!r} is {result.dtype} {list(result.shape)}, and the array for it does not take "
            f"that: {error}.",
            "Give a writable, contiguous array of the output's type and shape.",
        ) from error


def _open(path: Path) -> Any:
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_mtime_ns)
    if identity not in _modules:
        _modules[identity] = open_library(path)
    return _modules[identity]
