"""Gives a library with separate weights its tensors, from its own file or from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.loading.tensors import Checker, is_dlpack, read_arrays
from tensorkiln.manifest import WEIGHTS_FILE, Manifest, read_manifest
from tensorkiln.problem import KilnError
from tensorkiln.recipe import Step, digest
from tensorkiln.replacing import replacing
from tensorkiln.report import TensorInfo
from tensorkiln.tvm_import import import_tvm

Weights = str | os.PathLike[str] | Mapping[str, Any]
_CODE = "invalid_weights"


def file_beside(library: Path) -> Path:
    own = library.with_name(f"{library.stem}.{WEIGHTS_FILE}")
    return own if own.exists() else library.with_name(WEIGHTS_FILE)


def write_weights(library: Path, checkpoint: Path, output: Path) -> int:
    """The file that plain TVM and C++ read. Returns the number of its tensors."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    checker, arrays = Checker({}, None, _CODE), {}
    for info, array in Preparation(library, read_manifest(library), checkpoint):
        checker.check(info, array)
        arrays[info.name] = np.asarray(array, order="C")
    with replacing(output) as draft:
        try:
            save_file(arrays, draft.name)  # By path: its other form first copies every tensor.
        except SafetensorError as error:
            raise OSError(None, str(error)) from error
    return len(arrays)


class Preparation:
    """Yields each tensor of `signature.weights` with its value, one at a time."""

    def __init__(self, library: Path, manifest: Manifest, weights: Weights) -> None:
        self._library, self._recipe = library, manifest.recipe
        self._wanted = manifest.signature.weights if manifest.signature else []
        if not self._wanted:
            raise KilnError(
                _CODE,
                "This library holds its own weights.",
                "Compile it with `weights: separate` to change them without compiling again.",
            )
        self._given = weights if isinstance(weights, Mapping) else read_arrays(Path(weights), _CODE)
        self._names = set(self._given)
        self._check_fixed()
        if not any(each.name in self._names for each in self._wanted) and not self._recipe.results:
            raise _missing([each.name for each in self._wanted], len(self._wanted))
        if any(name not in self._names for name in self._recipe.results):
            steps = [step for step in self._recipe.steps if step.weight]
            if absent := [_names(step)[0] for step in steps if self._name(step) is None]:
                raise _missing(absent, len(steps))
        self._check_strangers()

    def __iter__(self) -> Iterator[tuple[TensorInfo, Any]]:
        for info in self._wanted:
            if info.name in self._names:
                yield info, self._given[info.name]
            elif info.name in self._recipe.results:
                yield info, self._compute(info.name)
            elif info.name in self._original:
                yield info, self._original[info.name]
            else:
                raise _missing([info.name], len(self._wanted))

    @cached_property
    def _original(self) -> Mapping[str, np.ndarray]:
        """For large constants, such as masks, that no checkpoint holds."""
        return read_arrays(file_beside(self._library), _CODE)

    def _name(self, step: Step) -> str | None:
        return next((name for name in _names(step) if name in self._names), None)

    def _check_fixed(self) -> None:
        for name in sorted(self._recipe.fixed.keys() & self._names):
            if digest(_on_host(self._given[name])) != self._recipe.fixed[name]:
                raise KilnError(
                    _CODE,
                    f"{name!r} differs from the value that is compiled into the library.",
                    "Compile the new model: integers, the scalars of an ONNX file and the weights "
                    "of a quantized model cannot be replaced.",
                )

    def _check_strangers(self) -> None:
        """Exporters merge equal weights and drop zero ones, so a later export may have more."""
        known = {*self._recipe.names, *(each.name for each in self._wanted)}
        for name in sorted(self._names - known):
            if "float" in _on_host(self._given[name]).dtype.name:
                raise KilnError(
                    _CODE,
                    f"The model that was compiled has no weight called {name!r}.",
                    "Compile the new model, or leave that tensor out if nothing reads it.",
                )

    def _compute(self, result: str) -> np.ndarray:
        finite: dict[str, bool] = {}

        def read(step: Step) -> np.ndarray:
            assert step.weight is not None
            name = self._name(step) or step.weight.name
            array = _on_host(self._given[name])
            Checker({}, None, _CODE).check(step.weight, array)
            finite[name] = bool(np.isfinite(array).all())
            return array

        array: np.ndarray = self._recipe.follow(result, read)
        if all(finite.values()) and not np.isfinite(array).all():
            raise KilnError(
                _CODE,
                f"{', '.join(map(repr, finite))} do not stay finite when folded into one "
                f"{array.dtype} tensor.",
                "Compile the new model, so that the compiler can see its values.",
            )
        return np.asarray(array, order="C")


def _names(step: Step) -> list[str]:
    assert step.weight is not None
    return [step.weight.name, *step.aliases]


def _on_host(value: Any) -> np.ndarray:
    if not is_dlpack(value):
        return np.asarray(value)
    if hasattr(value, "detach"):  # PyTorch shares no parameter through DLPack.
        value = value.detach().cpu().contiguous()
    return np.asarray(import_tvm().runtime.from_dlpack(value).numpy())


def _missing(names: list[str], count: int) -> KilnError:
    return KilnError(
        _CODE,
        f"{len(names)} of {count} weights are missing: {', '.join(names[:5])}.",
        "Give every weight under its name in the model that was compiled. `tensorkiln inspect "
        "--json` lists them under `checkpoint`.",
    )
