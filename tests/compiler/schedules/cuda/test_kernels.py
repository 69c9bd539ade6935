"""Each CUDA kernel family against its TIR definition: emulated here, and for real on a GPU."""

import numpy as np
import pytest
import tvm
from tvm import tirx

from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Choice, Option, apply_option
from tests.compiler.building import compile_ok, hardware, legalized, save_model
from tests.compiler.schedules.cuda.emulator import emulate_all
from tests.compiler.schedules.cuda.families import COMMON, FAMILIES
from tests.compiler.schedules.cuda.fused_families import FUSED_FAMILIES

FAMILIES = FAMILIES | FUSED_FAMILIES
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
# The largest error, over the largest value: a rounding or two of the narrowest type.
TOLERANCES = {"float32": 2e-6, "tf32": 1e-3, "float16": 2e-3, "bf16": 1e-2}


def model_of(family, folder):
    return save_model(folder, family.text, family.dtype, **family.weights)


def kernel_of(family, folder, target):
    """The costliest kernel of the family's kind, with its untuned settings."""
    build = legalized(model_of(family, folder), target, **family.spec)
    choices = [Choice(kernel, backend_for(build.request.target)) for kernel in build.kernels]
    own = [choice for choice in choices if choice.option.source == family.source]
    assert own, [(choice.kernel.name, choice.option, choice.rejected) for choice in choices]
    choice = max(own, key=lambda choice: choice.kernel.flops)
    return choice.kernel, build.request.target, choice.option.settings


def operands_of(kernel):
    rng, arrays = np.random.default_rng(1), []
    for buffer in kernel.buffers:
        shape, dtype = [kernel.size(size) for size in buffer.shape], str(buffer.dtype)
        values = rng.standard_normal(shape) if "float" in dtype else rng.integers(0, 2, shape)
        values = rng.integers(0, 2**32, shape) if dtype == "uint32" else values
        arrays.append(np.asarray(values).astype(dtype))
    arrays[-1][...] = np.nan if "float" in dtype else np.array(-1)
    return arrays


def run(kernel, func, target, arrays, path):
    build_kernel(func, target, path, None)
    device = tvm.device("cpu" if target.kind == "llvm" else "cuda")
    tensors = iter([tvm.runtime.tensor(array, device) for array in arrays])
    arguments = [
        next(tensors) if tirx.is_buffer_var(p) else kernel.size(p) for p in kernel.func.params
    ]
    tvm.runtime.load_module(str(path))["main"](*arguments)
    return arguments[-1].numpy()


def spoil(array):
    """Puts in NaNs of either sign with every bit of the payload set, as CUDA's arithmetic does."""
    bits = array.reshape(-1).view(f"int{8 * array.itemsize}")
    bits[0], bits[len(bits) // 3] = np.iinfo(bits.dtype).max, -1


def check(family, folder, target_name, result_of, with_nans=False):
    kernel, target, default = kernel_of(family, folder, target_name)
    arrays = operands_of(kernel)
    family.prepare(kernel, arrays)
    if with_nans:
        spoil(arrays[0])
    cpu = resolve("native", [hardware()])
    want = run(kernel, kernel.func, cpu, arrays, folder / "reference.so").astype("float64")
    tolerance = TOLERANCES[family.spec.get("precision", family.dtype)] * np.nanmax(np.abs(want))
    assert np.isnan(want).any() == with_nans
    for number, change in enumerate(family.settings):
        got = result_of(kernel, target, default | change, arrays, number).astype("float64")
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=str(change))


def check_emulated(family, folder, **options):
    def emulated(kernel, target, settings, arrays, _):
        rule = next(item for item in backend_for(target).candidates if item.source == family.source)
        launches = rule.launches(kernel, find_anchor(kernel), target, settings)
        return emulate_all(kernel, launches, arrays, folder)[-1]

    check(family, folder, family.target, emulated, **options)


@each_family
def test_emulated_kernel_matches_its_definition(family, tmp_path):
    check_emulated(family, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("dense tf32", "conv", "max pool", "softmax", "symbolic softmax", "safe attention"),
        *("minimum of rows", "attention fp32"),
    ],
)
def test_emulated_kernel_passes_nan_on(name, tmp_path):
    check_emulated(FAMILIES[name]._replace(settings=({},)), tmp_path, with_nans=True)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("name", COMMON)
def test_kernel_compiles_for_each_generation(name, architecture, tmp_path):
    family = FAMILIES[name]
    if (name, architecture) == ("attention", "sm_75"):  # It becomes products and a softmax there.
        family = family._replace(source="cuda.gemm")
    kernel, target, settings = kernel_of(family, tmp_path, architecture)
    func = apply_option(kernel, backend_for(target), Option(family.source, settings))
    build_kernel(func, target, tmp_path / "kernel.so", None)
    assert architecture.encode() in (tmp_path / "kernel.so").read_bytes()


def skip_unless_for_this_card(family):
    is_hopper = hardware().gpus[0].arch == "sm_90"
    if (family.target != "h100") if is_hopper else "span" in family.source:
        pytest.skip("this card has another kernel for it")


@pytest.mark.gpu
@each_family
def test_kernel_matches_its_definition_on_a_gpu(family, tmp_path):
    skip_unless_for_this_card(family)

    def launched(kernel, target, settings, arrays, number):
        func = apply_option(kernel, backend_for(target), Option(family.source, settings))
        return run(kernel, func, target, arrays, tmp_path / f"{number}.so")

    if hardware().gpus[0].arch != "sm_90":
        family = family._replace(settings=({},))
    check(family, tmp_path, "cuda", launched)


@pytest.mark.gpu
@each_family
def test_model_verifies_on_a_gpu(family, tmp_path):
    skip_unless_for_this_card(family)
    report = compile_ok(model_of(family, tmp_path), "cuda", **family.spec)
    assert report.verification.status == "passed"
    assert family.source in {kernel.source for kernel in report.kernels}
    said = {item.code for item in report.diagnostics if item.severity != "info"}
    assert said <= ({"precision_cost"} if "weight_precision" in family.spec else set())
