"""Compiles a table of PyTorch functions as one model, and names those that differ from PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import tensorkiln
from tensorkiln_compiler.pipeline import compile_model
from tests.compiler.building import request_for
from tests.compiler.frontends.models import save_program
from tests.servers import program


def build_table(folder, table, inputs, target, dynamic=None, **spec):
    """Returns the library. Each function of the table takes all the inputs."""

    def model(*tensors):
        return [function(*tensors) for function in table.values()]

    path = save_program(folder, model, *inputs, dynamic=dynamic)
    request = request_for(path, target, verify="off", **spec)
    report = compile_model(request)
    assert report.error is None, report.error.detail
    return request.folder / "model.so"


def run(library, target, inputs):
    arrays = [np.asarray(each) for each in inputs]
    if target != "webgpu":
        model = tensorkiln.load(library)
        names = (each.name for each in model.inputs)
        return list(model.run(dict(zip(names, arrays, strict=True))).values())
    program("lavapipe", "mesa-vulkan-drivers", "/usr/share/vulkan/icd.d/lvp_icd*.json")
    folder = library.parent
    np.savez(folder / "inputs.npz", *arrays)
    done = subprocess.run(
        [sys.executable, "-m", "tests.compiler.codegen.emulated_runtime", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"XDG_CACHE_HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(np.load(folder / "outputs.npz").values())


def differences(table, inputs, outputs, tolerance=0.0):
    found, outputs = {}, iter(outputs)
    for name, function in table.items():
        for want in torch.utils._pytree.tree_leaves(function(*inputs)):
            want = (torch.view_as_real(want) if want.is_complex() else want).double().numpy()
            got = np.asarray(next(outputs)).astype("float64")
            if got.shape != want.shape:
                found[name] = f"the shape {got.shape} for {want.shape}"
            elif (wrong := ~np.isclose(got, want, tolerance, tolerance, equal_nan=True)).any():
                found[name] = f"{got[wrong][:3]} for {want[wrong][:3]} at {np.argwhere(wrong)[0]}"
    assert next(outputs, None) is None
    return found


def check_table(folder, table, inputs, target, tolerance=0.0, **options):
    library = build_table(folder, table, inputs, target, **options)
    found = differences(table, inputs, run(library, target, inputs), tolerance)
    assert not found, "\n".join(f"{name}: {text}" for name, text in found.items())
