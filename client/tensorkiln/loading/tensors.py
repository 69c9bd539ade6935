"""Checks what a caller passes against a signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln.contract.weights_file import is_prepared_name
from tensorkiln.files.external_data import data_files
from tensorkiln.loading.dlpack import as_array, dtype_named, is_dlpack

# Teaches NumPy bfloat16. A program that has no such tensor need not install it.
with suppress(ImportError):
    import ml_dtypes  # noqa: F401

_LAID_OUT = (
    "It is laid out for the kernels of another build, such as one for another target. Give the "
    "model's own checkpoint, or the weights file that was saved with this library."
)
_OTHER_MODEL = "Give a checkpoint of the model that was compiled, or compile the new model."


class Checker:
    """For one call: a symbol must have the same size in every tensor."""

    def __init__(self, signature: Signature | None, code: str) -> None:
        """Weights are checked without a `signature`."""
        self._signature, self._code = signature, code
        self._sizes: dict[str, tuple[int, str]] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """Of the symbols that it has met."""
        return {symbol: size for symbol, (size, _) in self._sizes.items()}

    def on_host(self, info: TensorInfo, value: Any) -> np.ndarray:
        array: np.ndarray = self.accept(info, value, as_array)
        return array

    def accept(self, info: TensorInfo, value: Any, take: Callable[[Any], Any]) -> Any:
        """The value as an array or, for a DLPack tensor, as what `take` makes of it."""
        try:
            value = take(value) if is_dlpack(value) else self._as_array(info, value)
        except (BufferError, RuntimeError, ValueError) as error:
            raise self._refuse(
                info,
                f"cannot be read through DLPack ({error})",
                "Pass a contiguous tensor with no gradient: `tensor.detach().contiguous()`.",
            ) from error
        self.check(info, value)
        return value

    def check(self, info: TensorInfo, value: Any) -> None:
        if str(value.dtype) != info.dtype:
            raise self._refuse(info, f"has the type {value.dtype}", f"Convert it to {info.dtype}.")
        self._check_shape(info, tuple(value.shape))

    def _as_array(self, info: TensorInfo, value: Any) -> np.ndarray:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        # Python's numbers have no width of their own, so they take the input's.
        try:
            kind = np.asarray(value).dtype.kind
            if kind in "biu" or (kind == "f" and "float" in info.dtype):
                return np.asarray(value, dtype=dtype_named(info.dtype))
        except (ValueError, OverflowError):
            pass
        raise self._refuse(
            info, f"is a {type(value).__name__} that does not fit", "Pass a NumPy array."
        )

    def _check_shape(self, info: TensorInfo, shape: tuple[int, ...]) -> None:
        if info.shape is None:
            return
        if len(shape) != len(info.shape) or any(
            isinstance(wanted, int) and wanted != size
            for wanted, size in zip(info.shape, shape, strict=True)
        ):
            fix = "Reshape it, or compile the model again with other `shapes`."
            if self._signature is None:
                fix = _LAID_OUT if is_prepared_name(info.name) else _OTHER_MODEL
            raise self._refuse(info, f"has the shape {list(shape)}", fix)
        for symbol, size in zip(info.shape, shape, strict=True):
            if isinstance(symbol, str):
                self._check_symbol(info, symbol, size)

    def _check_symbol(self, info: TensorInfo, symbol: str, size: int) -> None:
        first, owner = self._sizes.setdefault(symbol, (size, info.name))
        if size != first:
            problem = f"has {symbol} = {size}, but {owner!r} has {symbol} = {first}"
            raise self._refuse(info, problem, "Give them the same size.")
        assert self._signature is not None
        bounds = self._signature.dims.get(symbol, DimRange())
        # Kernels are compiled for sizes of at least 1, unless `min` says 0.
        least = 1 if bounds.min is None else bounds.min
        if size < least or size > (bounds.max or size):
            raise self._refuse(
                info,
                f"has {symbol} = {size}, outside {least} to {bounds.max or 'any'}",
                f"Stay in that range, or {self._signature.way_to(symbol, size)}.",
            )

    def _refuse(self, info: TensorInfo, problem: str, fix: str) -> KilnError:
        return KilnError(
            self._code, f"{info.name!r} is {info.spell()}, but the value {problem}.", fix
        )


def read_arrays(path: Path, code: str) -> Mapping[str, np.ndarray]:
    """A .npz or safetensors file, or the initializers of an ONNX one, told by its content."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[:4] in (b"PK\3\4", b"PK\5\6"):
            return _read_npz(path)
        return Initializers(path) if _is_onnx(start) else _Safetensors(path)
    except Exception as error:  # Each reader has errors of its own for a damaged file.
        raise KilnError(
            code, f"{path} cannot be read: {error}.", "Give a .npz or .safetensors file."
        ) from error


def files_of(path: Path) -> list[Path]:
    """A file that `read_arrays` has read, and those in which it keeps its weights."""
    return [path, *data_files(path).values()]


def _is_onnx(start: bytes) -> bool:
    return start.startswith(b"\x08") and not start.endswith(b"{")


def _read_npz(path: Path) -> Mapping[str, np.ndarray]:
    arrays = np.load(path)
    if not all(name.endswith(".npy") for name in arrays.zip.namelist()):
        raise ValueError("it is a zip archive of other things than arrays, such as PyTorch writes")
    return arrays


class Initializers(dict[str, np.ndarray]):
    """The weights of an ONNX file, which can also be asked about the rest of it."""

    def __init__(self, path: Path) -> None:
        import onnx

        self._model = onnx.load(path, format="protobuf")
        tensors = self._model.graph.initializer
        super().__init__({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors})

    def restore_parameters(self) -> None:
        """As the compiler did with the file that a library is from."""
        import onnx

        from tensorkiln.loading.onnx_parameters import restore_parameters

        restore_parameters(self._model)
        added = (tensor for tensor in self._model.graph.initializer if tensor.name not in self)
        self.update({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in added})

    def graph_digest(self) -> str:
        import onnx

        from tensorkiln.loading.onnx_graph import graph_digest

        try:
            return graph_digest(self._model, onnx.numpy_helper.to_array)
        except (ValueError, TypeError, KeyError) as error:
            detail = f"A constant of the ONNX file cannot be read: {error}."
            raise KilnError("invalid_weights", detail, "Export it again.") from error


class _Safetensors(Mapping[str, np.ndarray]):
    def __init__(self, path: Path) -> None:
        from safetensors import safe_open

        self._file = safe_open(path, framework="np")

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._file.keys():  # noqa: SIM118  It is no dict.
            raise KeyError(name)
        return np.asarray(self._file.get_tensor(name))

    def __iter__(self) -> Any:
        return iter(self._file.keys())

    def __len__(self) -> int:
        return len(self._file.keys())
