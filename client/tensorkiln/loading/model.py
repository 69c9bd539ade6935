"""A loaded library, called like a function."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln.contract.manifest import Manifest, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature
from tensorkiln.loading import fit
from tensorkiln.loading.entry import Entry, open_library
from tensorkiln.loading.seeding import Keys
from tensorkiln.loading.tensors import Checker, is_dlpack, view
from tensorkiln.loading.weights import Preparation, Weights, file_beside
from tensorkiln.targets.devices import device_of
from tensorkiln.targets.tvm_import import import_tvm

# TVM never unloads a library, so each file is loaded once, with one copy of its weights.
_modules: dict[tuple[int, int, int], Any] = {}


def load(
    path: str | os.PathLike[str],
    *,
    weights: Weights | None = None,
    device: int = 0,
    seed: int | None = None,
) -> Model:
    """Load a library that TensorKiln built, or say in a `KilnError` why it cannot run here.

    `weights` is for a library built with `weights: separate`: a checkpoint as a file or a mapping,
    by default the file that was saved beside the library. `device` is the number of the GPU.
    Random operators draw new numbers in each call; with `seed`, the same sequence of them.
    """
    path = Path(path)
    manifest = read_manifest(path)
    if manifest.signature is None:
        raise KilnError("invalid_library", f"{path} has no signature.", "Load it with TVM alone.")
    fit.check_hardware(manifest, device)
    tvm = import_tvm()
    fit.check_runtime(manifest, tvm)
    entry = Entry(_open(path), device_of(manifest.target, device))
    model = Model(path.absolute(), manifest, manifest.signature, entry, seed)
    if weights is not None or manifest.signature.weights:
        model.set_weights(file_beside(path) if weights is None else weights)
    return model


class Model:
    """Call it with the inputs, by position or by name. Calls from several threads take turns.

    It returns one output, or a tuple of them: NumPy arrays, or, if any input was a DLPack tensor,
    DLPack tensors that are still on the device. State is kept from call to call. An optional input
    or output that is absent is None.
    """

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        signature: Signature,
        entry: Entry,
        seed: int | None,
    ) -> None:
        self.manifest, self.signature, self.device = manifest, signature, entry.device
        inputs, outputs = (
            map(signature.as_called, x) for x in (signature.inputs, signature.outputs)
        )
        self.inputs = [each for each in inputs if each.name not in signature.state]
        self.outputs = [each for each in outputs if each.name not in signature.state.values()]
        self._path, self._entry, self._keys = path, entry, Keys(entry.set_key, seed)
        self._weights: list[Any] = []
        self._state: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.reset()

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        names = [each.name for each in self.inputs]
        if len(positional) > len(names):
            raise self._wrong_inputs(f"{len(positional)} inputs were given")
        given = dict(zip(names, positional, strict=False))
        if twice := sorted(given.keys() & named.keys()):
            raise self._wrong_inputs(f"{twice[0]!r} was given both by position and by name")
        outputs = self._run(given | named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name. An input that is state replaces what was kept."""
        return dict(zip((each.name for each in self.outputs), self._run(inputs), strict=True))

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what the next call will start from."""
        with self._lock:
            return {
                name: value.numpy() if is_dlpack(value) else value.copy()
                for name, value in self._state.items()
            }

    def reset(self) -> None:
        """Put the state back as it was exported, and start a `seed`'s sequence again."""
        with self._lock:
            self._keys.reset()
            self._state = self.manifest.read_initial_state()

    def set_weights(self, weights: Weights) -> None:
        """Replace all separate weights, by the model's own names or by those of their file."""
        checker = Checker(None, self.device, "invalid_weights")
        placed = [checker.place(*each) for each in Preparation(self._path, self.manifest, weights)]
        with self._lock:
            self._weights = placed

    def _run(self, given: Mapping[str, Any]) -> list[Any]:
        signature = self.signature
        names = [each.name for each in signature.inputs]
        if unknown := [name for name in given if name not in names]:
            raise self._wrong_inputs(f"There is no input called {unknown[0]!r}")
        with self._lock:
            values = {**self._state, **given}
            if missing := [n for n in names if n not in values and n not in signature.optional]:
                raise self._wrong_inputs(f"The input {missing[0]!r} is missing")
            tensors = self._place(values)
            try:
                self._keys.advance()
                results = self._entry.run([*tensors, *self._weights])
            except (RuntimeError, ValueError, TypeError) as error:
                raise KilnError(
                    "run_failed",
                    f"The library stopped: {str(error).strip()[-1000:]}",
                    "Check that the original model accepts these inputs.",
                ) from error
            by_name = dict(zip((each.name for each in signature.outputs), results, strict=True))
            self._state = {name: by_name[output] for name, output in signature.state.items()}
        outputs = [self._as_returned(each.name, by_name[each.name]) for each in self.outputs]
        if any(map(is_dlpack, given.values())):
            return outputs
        return [None if each is None else each.numpy() for each in outputs]

    def _place(self, values: Mapping[str, Any]) -> list[Any]:
        signature = self.signature
        checker = Checker(signature, self.device, "invalid_input")
        placed = {
            each.name: checker.place(signature.as_called(each), values[each.name])
            for each in signature.inputs
            if each.name not in signature.optional or values.get(each.name) is not None
        }
        for each in signature.inputs:
            if each.name not in placed:
                shape = signature.absent_shape(each, checker.sizes)
                placed[each.name] = import_tvm().runtime.empty(shape, each.dtype, self.device)
            elif each.name in signature.optional:
                placed[each.name] = view(placed[each.name], [1, *placed[each.name].shape])
        return [placed[each.name] for each in signature.inputs]

    def _as_returned(self, name: str, tensor: Any) -> Any:
        if name not in self.signature.optional and name not in self.signature.squeezed:
            return tensor
        shape = self.signature.returned_shape(name, tensor.shape)
        return None if shape is None else view(tensor, shape)

    def _wrong_inputs(self, detail: str) -> KilnError:
        wanted = "; ".join(f"{each.name}: {each.spell()}" for each in self.inputs)
        return KilnError("invalid_input", f"{detail}.", f"The model takes {wanted or 'no inputs'}.")


def _open(path: Path) -> Any:
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_mtime_ns)
    if identity not in _modules:
        _modules[identity] = open_library(path)
    return _modules[identity]
