"""Builds a library: compiles each kernel, packs the device code and the weights, and links."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import Manifest, Origin
from tensorkiln.contract.manifest_file import ENTRY_VERSION, TEXT_OFFSET, frame
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import Signature
from tensorkiln.contract.stored_array import StoredArray
from tensorkiln.targets import cpus
from tensorkiln.targets.levels import older_levels
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler import versions
from tensorkiln_compiler.backends import host_source, serialization
from tensorkiln_compiler.backends.base import Backend
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.relax_code import returned_types
from tensorkiln_compiler.packaging import linker, needs
from tensorkiln_compiler.packaging.entry import runtime
from tensorkiln_compiler.packaging.entry.bytecode import read_program
from tensorkiln_compiler.packaging.entry.code import Code, translate
from tensorkiln_compiler.packaging.entry.device_tables import device_tables
from tensorkiln_compiler.packaging.entry.tables import Tables, symbol_at
from tensorkiln_compiler.packaging.kernels import CompiledKernels, compile_kernels
from tensorkiln_compiler.packaging.mapped_weights import MappedWeights
from tensorkiln_compiler.packaging.program_file import write_program
from tensorkiln_compiler.request import FILES_FOLDER
from tensorkiln_compiler.targets import to_tvm


def build_library(
    module: tvm.IRModule,
    target: Target,
    path: Path,
    cache: Path | None = None,
    *,
    signature: Signature,
    examples: Mapping[str, np.ndarray] | None = None,
    recipe: Recipe | None = None,
    origin: Origin | None = None,
    older: Sequence[Mapping[str, tirx.PrimFunc]] = (),
) -> list[str]:
    """Write the library of a lowered and scheduled module. Returns what it needs at run time.

    `tensorkiln.load` checks and names its inputs by `signature`, and starts an input that is state
    from its value in `examples`. `older` has the kernels as scheduled for each older level.
    """
    backend, weights = backend_for(target), MappedWeights()
    if backend.has_c_entry:
        _check_signature(module["main"], signature)
    called = host_source.runtime_sources(module)
    if backend.has_c_entry and target.is_cpu:
        module = weights.take_from(module)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder, steps = Path(scratch), Code()
        program = folder / "program"
        module = write_program(module, to_tvm(target), program)
        if backend.has_c_entry:
            kernels = {name.name_hint for name in module.get_global_vars()}
            steps = translate(read_program(program), kernels)
        if older:
            code = _compile_levels(module, older, target, folder)
        else:
            code = compile_kernels(
                module,
                target,
                folder,
                cache,
                checks_tables=steps.checks_tables,
                picks_tokens=signature.kv_cache is not None,
            )
        libraries = host_source.libraries(module)
        manifest = Manifest(
            entry=ENTRY_VERSION if backend.has_c_entry else 0,
            signature=signature,
            origin=origin,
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
                if name in signature.state
            },
        )
        tree = serialization.pack_tree(program, code.modules)
        payload, objects = tree.pieces, list(code.objects)
        if backend.has_c_entry:
            tables = Tables(steps, manifest, weights, tree.program_start)
            offsets = weights.append_to(payload, folder)
            source = tables.source(offsets, serialization.size(payload) + TEXT_OFFSET)
            objects += _own_runtime(
                runtime.MODEL, source, code, tree, backend, folder, tables.largest_weight
            )
            called = [file for file in called if file not in runtime.MODEL.files]
        objects += host_source.compile_runtime(called, target, folder)
        payload.append(frame(manifest.model_dump_json().encode()))
        linker.link(target, objects, payload, folder, path)
    if backend.source_file:
        listing = path.parent / FILES_FOLDER / backend.source_file
        listing.parent.mkdir(exist_ok=True)
        listing.write_text("\n".join(map(backend.source_of, code.modules)))
    return manifest.needs


def _compile_levels(
    module: tvm.IRModule, older: Sequence[Mapping[str, tirx.PrimFunc]], target: Target, folder: Path
) -> CompiledKernels:
    """The oldest first, since the linker keeps the first copy of a helper that all of them hold."""
    newest = {name.name_hint: func for name, func in module.functions_items()}
    objects: list[Path] = []
    levels = zip([*older_levels(target), target], [*older, newest], strict=True)
    for number, (level, kernels) in enumerate(levels):
        functions = {symbol_at(name, number): kernels.get(name, newest[name]) for name in newest}
        unit = tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in functions.items()})
        objects += compile_kernels(unit, level, folder, None, first_number=len(objects)).objects
    return CompiledKernels(objects, [], None)


def _check_signature(main: relax.Function, signature: Signature) -> None:
    """The C entry takes the signature's word for these."""
    found = len(main.params), len(returned_types(main))
    stated = len(signature.inputs) + len(signature.weights), len(signature.outputs)
    assert found == stated, f"`main` has {found} parameters and results, and not {stated}."


def _own_runtime(
    part: runtime.Part,
    tables: str,
    code: CompiledKernels,
    tree: serialization.Tree,
    backend: Backend,
    folder: Path,
    largest_weight: int = 0,
) -> list[Path]:
    arch = cpus.architecture(host_of(backend.target))
    if backend.driver:
        tables += device_tables(
            code.modules, tree.module_ends, backend.target, code.cuda, largest_weight
        )
    objects = [host_source.compile_c("tables", tables, arch, folder)] if tables else []
    return objects + runtime.write_runtime(part, backend.driver, arch, folder)


def build_kernel(
    func: tvm.tirx.PrimFunc, target: Target, path: Path, cache: Path | None = None
) -> None:
    """Write a library that holds one scheduled kernel, as `main`, for timing."""
    module = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch)
        code = compile_kernels(module, target, folder, cache, for_newer_devices=False)
        tree, backend = serialization.pack_tree(None, code.modules), backend_for(target)
        if backend.has_c_entry:
            code.objects += _own_runtime(runtime.TRIAL, "", code, tree, backend, folder)
        linker.link(target, code.objects, tree.pieces, folder, path)
