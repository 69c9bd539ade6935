"""Takes a Relax expression through the compiler's stages, with no front end before them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.targets import import_tvm_without_cuda, to_tvm

import_tvm_without_cuda()

import tvm  # noqa: E402
from tvm import relax, tirx  # noqa: E402

from tensorkiln.contract.report import Signature, TensorInfo  # noqa: E402
from tensorkiln.contract.spec import DimRange  # noqa: E402
from tensorkiln.loading.c_entry import CEntry, Library  # noqa: E402
from tensorkiln.targets import resolve  # noqa: E402
from tensorkiln.targets.probe import probe  # noqa: E402
from tensorkiln_compiler.ir.kernel import find_kernels  # noqa: E402
from tensorkiln_compiler.packaging.assemble import Assembly  # noqa: E402
from tensorkiln_compiler.passes.fuse_kernels import fuse_kernels  # noqa: E402
from tensorkiln_compiler.passes.program import Program  # noqa: E402
from tensorkiln_compiler.passes.rows import NORMALIZE  # noqa: E402
from tensorkiln_compiler.schedules.choice import Choice  # noqa: E402

NATIVE = resolve("native", [probe()])
# LLVM splits vectors that are too wide, so any machine can run the tiles meant for AVX-512.
WIDE = NATIVE.model_copy(
    update={"limits": {"vector_bits": 512, "vector_registers": 32, "cores": 8}}
)
BASELINE = resolve("x86-64" if probe().cpu.arch == "x86_64" else "aarch64", [])
on_each_vector_width = pytest.mark.parametrize(
    "target", [NATIVE, WIDE, BASELINE], ids=["native", "wide", "baseline"]
)


def sample(*shape, dtype="float32"):
    return np.random.default_rng(list(shape)).standard_normal(shape).astype(dtype)


def constant(array):
    return relax.const(tvm.runtime.tensor(np.ascontiguousarray(array)))


def choose(make, shapes, dtype="float32", target=NATIVE):
    """The fused module and its kernels' choices. A string in a shape is a symbol."""
    symbols = {size: tirx.Var(size, "int64") for s in shapes for size in s if isinstance(size, str)}
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    inputs = [
        relax.Var(f"x{i}", relax.TensorType([symbols.get(size, size) for size in shape], kind))
        for i, (shape, kind) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(make(*inputs))
        builder.emit_func_output(result)
    program = Program(builder.get())
    for row in (*NORMALIZE, *backend_for(target).passes("model")):
        program.rewrite(*row)
    module, nodes = fuse_kernels(program.to_module(), to_tvm(target), program.origins)
    return module, [
        Choice(kernel, backend_for(target)) for kernel in find_kernels(module, {}, nodes)
    ]


@dataclass
class Built:
    entry: CEntry
    choices: list

    @property
    def sources(self):
        return {choice.option.source for choice in self.choices}

    def __call__(self, *arrays):
        (result,) = self.entry.run(list(map(np.asarray, arrays)))
        return result


def signature_of(main):
    def described(name, tensor):
        sizes = [n.value if isinstance(n, tirx.IntImm) else str(n) for n in tensor.shape.values]
        return TensorInfo(name=name, dtype=str(tensor.dtype), shape=sizes)

    inputs = [described(f"x{place}", each.ty) for place, each in enumerate(main.params)]
    dims = {n: DimRange(min=0) for each in inputs for n in each.shape if isinstance(n, str)}
    return Signature(inputs=inputs, outputs=[described("y", main.ret_ty)], dims=dims)


def write_library(path, module, choices, target):
    Assembly(module, signature_of(module["main"]), target, path, None).build(choices)
    rejected = [item for choice in choices for item in choice.rejected]
    assert not rejected, rejected


def load(module, choices, target=NATIVE):
    with tempfile.TemporaryDirectory() as folder:
        write_library(path := Path(folder, "model.so"), module, choices, target)
        return Built(CEntry(Library(path)), choices)


def build(make, *shapes, dtype="float32", target=NATIVE):
    return load(*choose(make, shapes, dtype, target), target)


def assert_close(got, want):
    """To within the rounding of the result's type, relative to the largest value."""
    share = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}[got.dtype.name]
    assert got.shape == want.shape
    bound = share * np.abs(np.nan_to_num(want)).max(initial=0)
    np.testing.assert_allclose(got.astype("float64"), want, rtol=0, atol=bound)
