"""Puts a library into a model repository of Triton Inference Server, configured by its manifest."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tensorkiln.contract.manifest import WEIGHTS_FILE, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.loading.opening import load
from tensorkiln.loading.stamps import file_beside

# Python would import a model.so in place of the model.py beside it.
LIBRARY = "library.so"
_ADAPTER = "from tensorkiln.loading.triton_model import TritonPythonModel  # noqa: F401\n"
_USUAL_BATCH, _TRIED_ROWS, _ROUNDING = 32, 3, 1e-4


def write_model(library: Path, folder: Path, max_batch: int | None) -> str:
    """Makes `folder`, which names the model, and says how its requests are batched."""
    signature = read_manifest(library).signature
    if signature is None or (obstacle := _obstacle(signature)):
        detail = (
            f"Triton cannot serve {library}: {obstacle if signature else 'it has no signature'}."
        )
        raise KilnError("not_servable", detail, "Export the model without that.")
    if os.path.lexists(folder):
        fix = "Remove it, or give another name."
        raise KilnError("file_unwritable", f"{folder} is there already.", fix)
    max_batch, reason = _batching(library, signature, max_batch)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # A server that polls the repository must not see half a model.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            (version := Path(scratch, "model", "1")).mkdir(parents=True)
            shutil.copyfile(library, version / LIBRARY)
            if signature.weights:
                shutil.copyfile(file_beside(library), version / WEIGHTS_FILE)
            (version / "model.py").write_text(_ADAPTER)
            (version.parent / "config.pbtxt").write_text(_config(signature, max_batch))
            version.parent.rename(folder)
    except OSError as error:
        detail = f"{folder} cannot be written: {error.strerror}."
        raise KilnError("file_unwritable", detail, "Check the path.") from None
    return reason


def _obstacle(signature: Signature) -> str | None:
    if signature.state:
        return "it has state, which all clients would share"
    for each in (*signature.inputs, *signature.outputs):
        if each.dtype == "bfloat16":
            return f"{each.name!r} is bfloat16, which its Python backend does not pass"
    for each in signature.outputs:
        if each.shape is None or each.name in (*signature.squeezed, *signature.optional):
            return f"the output {each.name!r} may be absent or change its rank"
    return None


def _batching(library: Path, signature: Signature, asked: int | None) -> tuple[int, str]:
    if asked == 0:
        return 0, "Requests are not batched."
    shapes = [each.shape or [] for each in (*signature.inputs, *signature.outputs)]
    symbol = shapes[0][0] if shapes[0] else 0
    shared = all(shape[:1] == [symbol] and symbol not in shape[1:] for shape in shapes)
    if not shared or not isinstance(symbol, str) or symbol not in signature.dims:
        reason = "the inputs and outputs do not all start with one symbolic size"
    elif (asked or 0) > (most := signature.dims[symbol].max or asked or _USUAL_BATCH):
        reason = f"the library takes {symbol} only up to {most}"
    elif asked or not (reason := _why_rows_may_mix(library, signature, symbol)):
        return asked or most, f"Requests are batched along {symbol}, up to {asked or most} rows."
    if asked:
        detail = f"Requests cannot be batched so, as {reason}."
        raise KilnError("not_servable", detail, "Leave out --max-batch.")
    return 0, f"Requests are not batched, as {reason}."


def _why_rows_may_mix(library: Path, signature: Signature, symbol: str) -> str:
    """A first axis may be time, or be normalized over. Clients would then get each other's data."""
    sizes, random = signature.model_copy(deep=True), np.random.default_rng(0)
    rows = sizes.dims[symbol].typical = min(_TRIED_ROWS, sizes.dims[symbol].max or _TRIED_ROWS)
    inputs = {}
    for each in signature.inputs:
        shape = sizes.typical_shape(each)
        # Each of 0 and 1 is a token, a type and a mask. Rows of one value must differ too.
        bits = random.random(shape) < 0.5 if len(shape) > 1 else np.arange(rows) % 2
        inputs[each.name] = (random.random(shape) if "float" in each.dtype else bits).astype(
            each.dtype
        )
    try:
        with load(library) as model:
            together = model.run(inputs)
            apart = [model.run({x: inputs[x][[row]] for x in inputs}) for row in range(rows)]
    except KilnError as error:
        return f"it could not be tried here ({error.problem.detail.rstrip('.')})"
    for name, whole in together.items():
        if not _is_close(whole, [each[name] for each in apart]):
            return f"a row of {name!r} changes with the rows beside it"
    return ""


def _is_close(whole: np.ndarray, rows: list[np.ndarray]) -> bool:
    if any(row.shape[1:] != whole.shape[1:] for row in rows):
        return False
    joined = np.concatenate(rows)
    if whole.dtype.kind != "f":
        return np.array_equal(whole, joined)
    share = max(_ROUNDING, 4 * float(np.finfo(whole.dtype).eps))
    bound = share * np.abs(whole).max(initial=0, where=np.isfinite(whole))
    return np.allclose(whole, joined, 0, bound, equal_nan=True)


def _config(signature: Signature, max_batch: int) -> str:
    def describe(side: str, tensor: TensorInfo) -> str:
        shape = (signature.as_called(tensor).shape or [])[bool(max_batch) :]
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        # In octal, a name stays text whatever its characters.
        name = "".join(
            chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:03o}"
            for x in tensor.name.encode()
        )
        kind = tensor.dtype.upper().replace("FLOAT", "FP")
        fields = [f'name: "{name}"', f"data_type: TYPE_{kind}", f"dims: {sizes or [1]}"]
        fields += ["optional: true"] * (tensor.name in signature.optional)
        return f"{side} {{ {' '.join(fields)} }}"

    lines = ['backend: "python"', f"max_batch_size: {max_batch}"]
    lines += [describe("input", each) for each in signature.inputs]
    lines += [describe("output", each) for each in signature.outputs]
    lines += ["dynamic_batching {}"] * bool(max_batch)
    # The library chooses its device. Triton would start an instance for each GPU.
    lines.append("instance_group { kind: KIND_CPU count: 1 }")
    return "".join(f"{line}\n" for line in lines)
