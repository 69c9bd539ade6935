"""Gives a library with separate weights its tensors, from its own file or from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.manifest import Manifest, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.recipe import RecipeStep, digest
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.weights_file import (
    Stamp,
    digest_of_tensors,
    is_prepared_name,
    read_stamp,
    write_stamped,
)
from tensorkiln.files.destinations import check_apart, check_writable
from tensorkiln.files.replacing import replacing
from tensorkiln.loading import stamps
from tensorkiln.loading.dlpack import as_array, is_dlpack
from tensorkiln.loading.model import Weights
from tensorkiln.loading.stamps import file_beside
from tensorkiln.loading.tensors import Checker, Initializers, files_of, read_arrays

_CODE = "invalid_weights"
_EXPORTER_FOLDS = (
    "An ONNX exporter folds batch norms and small weights into tensors of its own. To keep every "
    "weight under its name, compile a .pt2, or a file from `torch.onnx.export(optimize=False)`."
)


def write_weights(library: Path, checkpoint: Path, output: Path) -> int:
    """The file that plain TVM and C++ read. Returns the number of its tensors."""
    check_writable(output)
    manifest, checker, arrays = read_manifest(library), Checker(None, _CODE), {}
    preparation = Preparation(library, manifest, checkpoint)
    check_apart([output], [library, *files_of(checkpoint)])
    for info, array in preparation:
        checker.check(info, array)
        arrays[info.name] = np.asarray(array, order="C")
    owner = stamps.library_id(library, manifest)
    stamp = Stamp(library=owner, sha256=digest_of_tensors(arrays.values()))
    with replacing(output) as draft:
        write_stamped(arrays, stamp, Path(draft.name))
    return len(arrays)


class Preparation:
    """Yields each tensor of `signature.weights` with its value, one at a time.

    Use it up before keeping any of them: what needs the whole file is checked at the end.
    """

    def __init__(self, library: Path, manifest: Manifest, weights: Weights) -> None:
        self._library, self._recipe = library, manifest.recipe
        self._wanted = manifest.signature.weights if manifest.signature else []
        if not self._wanted:
            raise KilnError(
                _CODE,
                "This library holds its own weights.",
                "Compile it with `weights: separate` to change them without compiling again.",
            )
        path = None if isinstance(weights, Mapping) else Path(weights)
        self._given = weights if isinstance(weights, Mapping) else read_arrays(Path(weights), _CODE)
        if isinstance(self._given, Initializers) and self._recipe.graph:
            self._given.restore_parameters()
        self._names = set(self._given)
        self._prepared = path if path and read_stamp(path) else None
        # Tensors that are laid out for kernels are no checkpoint, so their file must be our own.
        laid_out = any(map(is_prepared_name, self._names - set(self._recipe.names)))
        if path and (self._prepared or laid_out) and not stamps.is_for(library, manifest, path):
            raise stamps.not_for(library, path)
        if not self._prepared:
            self._check_checkpoint()

    def _check_checkpoint(self) -> None:
        self._check_fixed()
        if not any(each.name in self._names for each in self._wanted) and not self._recipe.results:
            raise _missing([each.name for each in self._wanted], len(self._wanted))
        if any(name not in self._names for name in self._recipe.results):
            steps = [step for step in self._recipe.steps if step.weight]
            lacking = [_names(step)[0] for step in steps if self._name(step) is None]
            if absent := [name for name in lacking if not self._has_stand_in(name)]:
                raise _missing(absent, len(steps), self._export_advice)
        self._check_strangers()
        self._check_ties()

    def __iter__(self) -> Iterator[tuple[TensorInfo, Any]]:
        if self._prepared:
            yield from stamps.read_prepared(self._prepared, self._wanted)
            return
        for info in self._wanted:
            if info.name in self._names:
                yield info, self._given[info.name]
            elif info.name in self._recipe.results:
                yield info, self._compute(info.name)
            elif info.name in self._constants:
                yield info, self._constants[info.name]
            else:
                raise _missing([info.name], len(self._wanted))
        # Last, as a weight of another shape changes the graph too, and has a better message.
        self._check_graph()

    @cached_property
    def _constants(self) -> dict[str, np.ndarray]:
        """The large ones, such as masks, that no checkpoint holds."""
        stored = stamps.read_prepared(file_beside(self._library), self._wanted)
        return {info.name: array for info, array in stored if info.name.startswith("constant@")}

    def _check_graph(self) -> None:
        # A library from before stamps does not know its graph.
        if not isinstance(self._given, Initializers) or not self._recipe.library_id:
            return
        if not self._recipe.graph:
            raise KilnError(
                _CODE,
                "The library was not compiled from ONNX, so this file's graph cannot be compared "
                "with its own.",
                "Give the model's `state_dict`, as a mapping, a .safetensors or an .npz file.",
            )
        if self._given.graph_digest() != self._recipe.graph:
            raise KilnError(
                _CODE,
                "The graph of this ONNX file is not the one that was compiled: an operator, an "
                "attribute, a Constant node, a connection or the opset differs.",
                "Compile the new model. If only its weights changed, export it as the first was. "
                + _EXPORTER_FOLDS,
            )

    @property
    def _export_advice(self) -> str:
        return _EXPORTER_FOLDS if self._recipe.graph else ""

    def _has_stand_in(self, name: str) -> bool:
        found = self._recipe.stand_ins.get(name)
        return found is not None and (not found.name or found.name in self._names)

    def _read(self, name: str, weight: TensorInfo) -> np.ndarray:
        if name in self._names:
            return _on_host(self._given[name])
        found = self._recipe.stand_ins[name]
        if not found.name:
            return np.zeros(weight.shape or (), weight.dtype)  # type: ignore[arg-type]
        array = _on_host(self._given[found.name])
        return array.T if found.transposed else array

    def _name(self, step: RecipeStep) -> str | None:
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
        known = {*self._recipe.names, *(each.name for each in self._wanted)}
        known |= {each.name for each in self._recipe.stand_ins.values()}
        for name in sorted(self._names - known):
            if "float" in _on_host(self._given[name]).dtype.name:
                raise KilnError(
                    _CODE,
                    f"The model that was compiled has no weight called {name!r}.",
                    "Compile the new model, or leave that tensor out if nothing reads it. "
                    f"{self._export_advice}".strip(),
                )

    def _check_ties(self) -> None:
        for step in self._recipe.steps:
            names = [name for name in _names(step) if name in self._names] if step.aliases else []
            if len(names) > 1 and len({digest(_on_host(self._given[name])) for name in names}) > 1:
                raise KilnError(
                    _CODE,
                    f"{' and '.join(map(repr, names))} differ, but were one tied weight in the "
                    "model that was compiled.",
                    "Compile the new model.",
                )

    def _compute(self, result: str) -> np.ndarray:
        finite: dict[str, bool] = {}

        def read(step: RecipeStep) -> np.ndarray:
            assert step.weight is not None
            name = self._name(step) or step.weight.name
            array = self._read(name, step.weight)
            Checker(None, _CODE).check(step.weight, array)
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


def _names(step: RecipeStep) -> list[str]:
    assert step.weight is not None
    return [step.weight.name, *step.aliases]


def _on_host(value: Any) -> np.ndarray:
    if not is_dlpack(value):
        return np.asarray(value)
    if hasattr(value, "detach"):  # PyTorch shares no parameter through DLPack.
        value = value.detach().cpu().contiguous()
    return as_array(value)


def _missing(names: list[str], count: int, advice: str = "") -> KilnError:
    return KilnError(
        _CODE,
        f"{len(names)} of {count} weights are missing: {', '.join(names[:5])}.",
        "Give every weight under its name in the model that was compiled. `tensorkiln inspect "
        f"--json` lists them under `checkpoint`. {advice}".strip(),
    )
