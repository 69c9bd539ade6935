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
from tensorkiln.files.reading import Source, open_source


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://", "s3://"))


def open_model(
    model: Any, example_inputs: Any = None, dynamic_shapes: Any = None
) -> tuple[BinaryIO, str]:
    """The file and its name, for a path, bytes, an ONNX model, an ExportedProgram or a module."""
    torch = sys.modules.get("torch")  # Whoever has one of its objects has imported it.
    name = "model"
    if torch and isinstance(model, torch.nn.Module):
        name, model = type(model).__name__, _export(torch, model, example_inputs, dynamic_shapes)
    elif example_inputs is not None or dynamic_shapes is not None:
        detail = "`example_inputs` and `dynamic_shapes` are for exporting a torch.nn.Module."
        raise KilnError("invalid_request", detail, "For this model, use `inputs` and `shapes`.")
    if torch and isinstance(model, torch.export.ExportedProgram):
        archive = io.BytesIO()
        torch.export.save(model, archive)
        return archive, f"{name}.pt2"
    if hasattr(model, "SerializeToString") and hasattr(model, "graph"):
        return io.BytesIO(model.SerializeToString()), "model.onnx"
    if isinstance(model, str | os.PathLike | bytes):
        return open_source(model), name if isinstance(model, bytes) else Path(model).name
    fix = "Give a path, bytes, an onnx.ModelProto, an ExportedProgram or a torch.nn.Module."
    raise KilnError("invalid_request", f"A {type(model).__name__} is not a model.", fix)


def open_inputs(inputs: Source | Mapping[str, Any]) -> BinaryIO:
    if not isinstance(inputs, Mapping):
        return open_source(inputs)
    import numpy as np

    file = tempfile.TemporaryFile()  # noqa: SIM115
    arrays: dict[str, Any] = {
        name: value.detach().cpu().numpy() if hasattr(value, "detach") else value
        for name, value in inputs.items()
    }
    np.savez(file, **arrays)
    return file


def _export(torch: Any, module: Any, examples: Any, dynamic_shapes: Any) -> Any:
    if examples is None:
        fix = "Give `example_inputs`: a tensor, a tuple of them, or a dict by argument name."
        raise KilnError("invalid_request", "A module is exported by running it on examples.", fix)
    if isinstance(examples, Mapping):
        arguments, named = (), dict(examples)
    else:
        arguments, named = (
            tuple(examples) if isinstance(examples, tuple | list) else (examples,),
            {},
        )
    try:
        return torch.export.export(module, arguments, named, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        detail = f"torch.export cannot export {type(module).__name__}: {cause}"
        fix = "Change the module until torch.export.export takes it with these inputs."
        raise KilnError("export_failed", detail, fix) from error
