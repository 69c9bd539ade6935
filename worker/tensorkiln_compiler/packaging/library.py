"""Builds a library: compiles each kernel, packs the device code and the weights, and links."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tvm
from tvm import relax
from tvm.relax import vm_build

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import Manifest
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import Signature
from tensorkiln.contract.stored_array import StoredArray
from tensorkiln_compiler import versions
from tensorkiln_compiler.backends import host_source, serialization
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.packaging import linker, needs
from tensorkiln_compiler.packaging.kernels import compile_kernels
from tensorkiln_compiler.packaging.mapped_weights import MappedWeights
from tensorkiln_compiler.request import FILES_FOLDER
from tensorkiln_compiler.targets import to_tvm


def build_library(
    module: tvm.IRModule,
    target: Target,
    path: Path,
    cache: Path | None = None,
    *,
    signature: Signature | None = None,
    examples: Mapping[str, np.ndarray] | None = None,
    recipe: Recipe | None = None,
) -> list[str]:
    """Write the library of a lowered and scheduled module. Returns what it needs at run time.

    `tensorkiln.load` checks and names its inputs by `signature`, and starts an input that is state
    from its value in `examples`.
    """
    builder, weights = relax.ExecBuilder(), MappedWeights(target)
    backend = backend_for(target)
    runtime = host_source.runtime_sources(module)
    module = vm_build._vmcodegen(
        builder, weights.take_from(module) if backend.maps_weights else module
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch)
        code = compile_kernels(module, target, folder, cache)
        program = folder / "program"
        link_program = tvm.get_global_func("relax.VMLink")
        link_program(builder, to_tvm(target), None, [], {}).write_to_file(str(program))
        libraries = host_source.libraries(module)
        manifest = Manifest(
            signature=signature,
            # How the target was spelled must not change the bytes.
            target=target.model_copy(update={"given": target.name, "repairs": []}),
            toolchain=versions.packages(),
            needs=needs.describe(backend, code.cuda, libraries),
            libraries=libraries,
            cuda=code.cuda,
            recipe=recipe or Recipe(),
            initial_state={
                name: StoredArray.pack(value)
                for name, value in (examples or {}).items()
                if signature and name in signature.state
            },
        )
        payload = serialization.pack_tree(program, code.modules)
        objects = [*code.objects, *host_source.compile_runtime(runtime, target, folder)]
        objects += weights.append_to(payload, folder)
        linker.link(target, objects, [*payload, manifest.framed()], folder, path)
    if backend.source_file:
        listing = path.parent / FILES_FOLDER / backend.source_file
        listing.parent.mkdir(exist_ok=True)
        listing.write_text("\n".join(map(backend.source_of, code.modules)))
    return manifest.needs


def build_kernel(
    func: tvm.tirx.PrimFunc, target: Target, path: Path, cache: Path | None = None
) -> None:
    """Write a library that holds one scheduled kernel, as `main`, for timing."""
    module = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch)
        code = compile_kernels(module, target, folder, cache, for_newer_devices=False)
        linker.link(target, code.objects, serialization.pack_tree(None, code.modules), folder, path)
