"""Turns what a caller has in hand into a file to upload. Imports neither ONNX nor PyTorch."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.spec import KvCache, Spec
from tensorkiln.files.arrays import write_arrays
from tensorkiln.files.external_data import data_files
from tensorkiln.files.model_archive import open_archive
from tensorkiln.files.reading import Source, name_of, open_source
from tensorkiln.sdk.causal_lm import export_step, is_of_transformers, stop_tokens_of
from tensorkiln.sdk.exporting import export, saved


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://", "s3://"))


def files_of(model: object) -> list[Path]:
    """The files of this machine that a model is read from: its own, then its weights'."""
    if not isinstance(model, str | os.PathLike) or is_url(model):
        return []
    path = Path(model)
    if not path.is_fifo():
        open_source(path).close()  # Says why, if it cannot be read.
    return [path, *data_files(path).values()]


def completed(spec: Spec, model: Any) -> Spec:
    """With what a module knows of itself, and its export will not."""
    if not spec.kv_cache or spec.kv_cache.stop_tokens is not None or not is_of_transformers(model):
        return spec
    cache = spec.kv_cache.model_copy(update={"stop_tokens": stop_tokens_of(model)})
    return spec.model_copy(update={"kv_cache": cache})


def open_model(
    model: Any, example_inputs: Any = None, dynamic_shapes: Any = None, cache: KvCache | None = None
) -> tuple[BinaryIO, str]:
    """The file and its name, for a path, bytes, an ONNX model, an ExportedProgram or a module."""
    torch = sys.modules.get("torch")  # Whoever has one of its objects has imported it.
    name = "model"
    if cache and is_of_transformers(model):
        if example_inputs is not None or dynamic_shapes is not None:
            detail = "With `kv_cache`, a model of transformers is exported without examples."
            raise KilnError("invalid_request", detail, "Leave out `example_inputs` and its shapes.")
        name, model = type(model).__name__, export_step(torch, model, cache.max_length, cache.batch)
    elif torch and isinstance(model, torch.nn.Module):
        name, model = type(model).__name__, export(torch, model, example_inputs, dynamic_shapes)
    elif example_inputs is not None or dynamic_shapes is not None:
        detail = "`example_inputs` and `dynamic_shapes` are for exporting a torch.nn.Module."
        raise KilnError("invalid_request", detail, "For this model, use `inputs` and `shapes`.")
    if torch and isinstance(model, torch.export.ExportedProgram):
        return saved(torch, model), f"{name}.pt2"
    if hasattr(model, "SerializeToString") and hasattr(model, "graph"):
        return io.BytesIO(model.SerializeToString()), "model.onnx"
    if isinstance(model, bytes):
        return open_source(model), name
    if isinstance(model, str | os.PathLike):
        file = open_source(model)
        if data := data_files(Path(model)):
            file.close()
            file = open_archive(Path(model), data)
        return file, name_of(model)
    fix = "Give a path, bytes, an onnx.ModelProto, an ExportedProgram or a torch.nn.Module."
    raise KilnError("invalid_request", f"A {type(model).__name__} is not a model.", fix)


def open_inputs(inputs: Source | Mapping[str, Any]) -> BinaryIO:
    if not isinstance(inputs, Mapping):
        return open_source(inputs)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    write_arrays(file, {name: _as_array(value) for name, value in inputs.items()})
    return file


def _as_array(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    # NumPy has no bfloat16. The compiler narrows it again, which loses nothing.
    wide = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return wide.detach().cpu().numpy()
