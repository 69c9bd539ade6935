"""What is done with one architecture. Each step gives an outcome and a few words on it."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import ModelInfo
from tensorkiln.sdk.model_files import open_model
from tensorkiln_compiler import frontends, pipeline
from tests.compiler.building import request_for, runner_of

# Of an output's norm. That of int8 only tells a fault from rounding.
TOLERANCES = {"model": 1e-4, "int8": 0.25}


def randomize(model):
    """Many models start with biases and whole branches at zero, which would hide a fault there."""
    for tensor in model.parameters():
        if tensor.is_floating_point() and tensor.squeeze().ndim > 1:
            inputs = tensor[0].numel() if tensor.ndim != 3 else max(tensor.shape[1:])
            tensor.normal_(0, inputs**-0.5)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)


def _tensors(result):
    """Without the cache, which the client leaves out."""
    leaves = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor | int | float))
    return [torch.as_tensor(np.asarray(x) if isinstance(x, float) else x) for x in leaves]


def _first_that_runs(attempts):
    errors = []
    for attempt in attempts:
        try:
            torch.manual_seed(0)
            model, inputs = attempt()
            randomize(model)
            named = isinstance(inputs, dict)
            runs = [_tensors(model(**inputs) if named else model(*inputs)) for _ in range(2)]
            if not runs[0] or not all(map(torch.equal, *runs)):
                raise ValueError("its outputs are random, or not numbers")
            return model, inputs, runs[0]
        except Exception as error:
            errors.append(error)
    raise errors[0]


def export(library, name, folder):
    """Saves the model as the client exports it, its inputs, and what eager PyTorch gives."""
    try:
        with torch.no_grad():
            model, inputs, outputs = _first_that_runs(library.attempts(name))
    except Exception as error:
        return "not made", f"{type(error).__name__}: {error}"
    try:
        file, _ = open_model(model, inputs)
    except KilnError as error:
        return "not exportable", error.problem.detail
    np.savez(folder / "inputs.npz", *tree_leaves(inputs))
    np.savez(folder / "expected.npz", *[output.detach() for output in outputs])
    file.seek(0)
    (folder / "model.pt2").write_bytes(file.read())
    return "exported", ""


def _request(folder, scratch, target, precision):
    model = Path(shutil.copy(folder / "model.pt2", scratch))
    request = request_for(model, target, precision=precision)
    request.inputs = folder / "inputs.npz"
    if precision == "int8":
        request.calibration = Path(scratch, "samples.npz")
        np.savez(
            request.calibration, *(np.stack([x] * 4) for x in np.load(request.inputs).values())
        )
    return request


def convert(folder, target, precision):
    """The import stage alone, which is where nearly all refusals come from."""
    with tempfile.TemporaryDirectory() as scratch:
        info = ModelInfo(name="model.pt2", sha256="", size=0)
        try:
            frontends.import_model(_request(folder, scratch, target, precision), info)
        except KilnError as error:
            return "refused", f"{error.problem.code}: {error.problem.detail}"
    return "imported", ""


def build(folder, target, precision):
    inputs, expected = (list(np.load(folder / f"{n}.npz").values()) for n in ("inputs", "expected"))
    with tempfile.TemporaryDirectory() as scratch:
        request = _request(folder, scratch, target, precision)
        if error := pipeline.compile_model(request).error:
            return "refused", f"{error.code}: {error.detail}"
        outputs = runner_of(request)(inputs)
    if len(outputs) != len(expected):
        return "wrong", f"{len(outputs)} outputs for {len(expected)}"
    worst = max(map(_error, outputs, expected))
    return "passed" if worst <= TOLERANCES[precision] else "wrong", f"relative L2 {worst:.1e}"


def _error(got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else np.inf
    # A mask's huge numbers must not drown the rest.
    ordinary = np.abs(want) < 1e30
    if not np.allclose(got[~ordinary], want[~ordinary]) or not np.isfinite(got[ordinary]).all():
        return np.inf
    got, want = (array[ordinary].astype("float64") for array in (got, want))
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)
