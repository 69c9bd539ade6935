"""A model that runs through its library's C entry."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.c_entry import Allocate, CEntry, EntryError, Library, Status
from tensorkiln.loading.c_step import CStep
from tensorkiln.loading.c_tensors import Tensor
from tensorkiln.loading.dlpack import CPU, HostTensor, as_array, dtype_named, is_dlpack
from tensorkiln.loading.model import Model, Opening, Weights, run_failed
from tensorkiln.loading.sampling import WIDER_TYPE, Sampling, Step
from tensorkiln.loading.seeding import whole_seed

_ERRORS = {
    Status.BAD_INPUT: ("invalid_input", "See `tensorkiln inspect` for what the model takes."),
    Status.BAD_OUTPUT: ("invalid_output", "Give an array of the output's type and shape."),
    Status.BAD_WEIGHTS: (
        "invalid_weights",
        "Download the weights again, or write them again with `tensorkiln weights`.",
    ),
    Status.WRONG_HARDWARE: ("gpu_mismatch", "See docs/targets.md for the limits of devices."),
    Status.NO_MEMORY: ("out_of_memory", "Give smaller inputs, or give the process more memory."),
    Status.BAD_ARGUMENT: ("invalid_option", "See docs/deploying.md for what a call can do."),
    Status.BAD_LOGITS: ("run_failed", WIDER_TYPE),
    Status.DEVICE_ERROR: ("device_failed", "Start the process again, and check the GPU's driver."),
}


class CModel(Model):
    def __init__(
        self, path: Path, library: Library, opening: Opening, allocate: Allocate | None = None
    ) -> None:
        super().__init__(path, library.fields)
        self._library, self._opening = library, opening._replace(weights=None)
        kind = library.kind
        self.device = "cpu:0" if kind == "llvm" else f"{kind}:{opening.device}"
        file, weights = None, opening.weights
        if weights is None and library.fields["signature"]["weights"]:
            from tensorkiln.loading.stamps import file_beside

            file = file_beside(path)
            # The library reads a file that is stamped for it, and its models then share the copy.
            if not library.fields["recipe"]["library_id"]:
                file, weights = None, file
        try:
            self._entry = CEntry(
                library,
                weights_file=file,
                device=opening.device * (kind != "llvm"),
                threads=opening.threads,
                seed=whole_seed(opening.seed),
                key=opening.key,
                on_kernel=opening.on_kernel,
                allocate=allocate,
            )
        except EntryError as error:
            if error.status == Status.WRONG_HARDWARE:
                from tensorkiln.loading.fit import wrong_hardware

                raise wrong_hardware(self.manifest, opening.device, str(error)) from None
            raise _as_kiln_error(error) from None
        if weights is not None:
            self.set_weights(weights)

    def sibling(self) -> CModel:
        """A new model of the loaded file, also if another has taken its name since."""
        opening = Opening(device=self._opening.device, threads=self._opening.threads)
        return type(self)(self._path, self._library, opening)

    def set_weights(self, weights: Weights) -> None:
        from tensorkiln.loading.tensors import Checker
        from tensorkiln.loading.weights import Preparation

        checker = Checker(None, "invalid_weights")
        prepared = Preparation(self._path, self.manifest, weights)
        arrays = {info.name: checker.on_host(info, value) for info, value in prepared}
        with self._lock:
            self._check_open()
            try:
                while arrays:
                    explained(self._entry.set, *arrays.popitem())
            except BaseException:
                self.close()  # It must not answer with some old weights and some new.
                raise

    def _run(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> list[Any]:
        if not (self._reshaped or out) and len(given) == len(self._input_names):
            arrays = [given[name] for name in self._input_names]
            for array in arrays:
                if type(array) is not np.ndarray:
                    break
            else:
                try:
                    return self._entry.run(arrays)
                except EntryError as error:
                    raise self._explain(error, given) from None
        return self._run_any(given, out or {})

    def _stepper(self, sampling: Sampling, texts: int) -> Step:
        return partial(explained, CStep(self._entry, sampling, texts))

    def _run_any(self, given: Mapping[str, Any], out: Mapping[str, Any]) -> list[Any]:
        """With inputs of any kind, and with all that a signature may have."""
        plain = not self._optional and all(isinstance(x, Tensor) for x in given.values())
        arrays = given if plain else self._checked(given)
        targets = [self._target(x, out[x]) if x in out else None for x in self._output_names]
        replaced = [name for name in self._state_names if name in given]
        before = self._read_state(replaced)
        try:
            for name in replaced:
                self._replace_state(name, arrays[name])
            results = self._compute(
                [arrays[x] for x in self._input_names], targets if out else None
            )
        except EntryError as error:
            for name, array in before.items():
                self._entry.set(name, array)
            raise self._explain(error, given) from None
        wrap = HostTensor if any(map(is_dlpack, given.values())) else None
        return [
            out[name] if name in out else self._as_returned(name, result, wrap)
            for name, result in zip(self._output_names, results, strict=True)
        ]

    def _target(self, name: str, value: Any) -> Any:
        return writable(name, value)

    def _replace_state(self, name: str, value: Any) -> None:
        self._entry.set(name, value)

    def _compute(self, tensors: Sequence[Any], targets: Sequence[Any] | None) -> list[Any]:
        return self._entry.run(tensors, targets)

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        from tensorkiln.loading.tensors import Checker

        signature, checker = self.signature, Checker(self.signature, "invalid_input")
        arrays = {
            each.name: checker.accept(signature.as_called(each), given[each.name], _as_tensor)
            for each in signature.inputs
            if each.name in given
            and (given[each.name] is not None or each.name not in self._optional)
        }
        for each in signature.inputs:
            if each.name in self._optional and each.name in arrays:
                arrays[each.name] = arrays[each.name].reshape((1, *arrays[each.name].shape))
            elif each.name in self._optional:
                arrays[each.name] = np.empty(
                    signature.absent_shape(each, checker.sizes), dtype_named(each.dtype)
                )
        return arrays

    def _as_returned(self, name: str, array: Tensor, wrap: type[HostTensor] | None) -> Any:
        if name in self._reshaped:
            if (shape := self.signature.returned_shape(name, array.shape)) is None:
                return None
            array = array.reshape(shape)
        return wrap(array) if wrap and isinstance(array, np.ndarray) else array

    def _explain(self, error: EntryError, given: Mapping[str, Any]) -> Exception:
        if error.status == Status.BAD_INPUT:
            self._checked(given)  # Raises with advice that the library has not.
        return _as_kiln_error(error)

    def _read_state(self, names: list[str] | None = None) -> dict[str, Any]:
        state = {}
        for name in self._state_names if names is None else names:
            with suppress(EntryError):  # State that was exported with no value has none yet.
                state[name] = self._entry.get(name)
        return state

    def _reset(self) -> None:
        explained(self._entry.reset)

    def _close(self) -> None:
        self._entry.close()
        del self._library


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else as_array(value)


def writable(name: str, value: Any) -> np.ndarray:
    from_host = is_dlpack(value) and value.__dlpack_device__()[0] == CPU
    with suppress(BufferError, RuntimeError):
        array = as_array(value) if from_host else value
        if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable:
            return array
    detail = f"The array for {name!r} cannot be written in place."
    raise kiln_error(
        "invalid_output",
        detail,
        "Give a writable, contiguous array on the CPU or on the model's GPU.",
    )


def explained(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except EntryError as error:
        raise _as_kiln_error(error) from None


def _as_kiln_error(error: EntryError) -> Exception:
    if error.status not in _ERRORS:
        return run_failed(error)
    code, fix = _ERRORS[error.status]
    return kiln_error(code, str(error), fix)
