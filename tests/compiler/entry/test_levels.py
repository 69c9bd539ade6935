"""One library for several levels of x86-64."""

import numpy as np
import pytest
from tvm import tirx

import tensorkiln
from tensorkiln.contract.manifest import read_manifest
from tensorkiln.loading.c_entry import CEntry, Library, Status
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.cpu.generic import ParallelVector
from tests.compiler.codegen.models import WEIGHTS, build, case, compile_to, hardware, parse
from tests.compiler.entry.models import LAYERS
from tests.compiler.entry.programs import call_from_c


@pytest.mark.parametrize("text", ["x86-64-v3,x86-64-v4", "AVX512, avx2", "avx2+avx512+avx2"])
def test_levels_are_put_in_order_however_they_are_written(text):
    target = resolve(text, [])
    assert (target.name, target.key) == ("x86-64-v3,x86-64-v4", "llvm/x86_64/x86-64-v4")
    assert target.architectures == ["x86-64-v3", "x86-64-v4"]


@pytest.mark.parametrize("text", ["zen3,zen4", "x86-64-v3,graviton3", "avx2,avx512 -mattr=+fma"])
def test_other_lists_of_cpus_are_refused(text):
    with pytest.raises(tensorkiln.KilnError, match=r"levels of x86-64|takes no features"):
        resolve(text, [])


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_cpu_runs_its_own_kernels(tmp_path, name):
    """qemu stops at an instruction that its CPU lacks."""
    library = build(tmp_path / "out", case(name).model, "x86-64-v2,x86-64-v3,x86-64-v4")
    for cpu in ("Nehalem", "Haswell", None):
        status, outputs = call_from_c(library, case(name).inputs, cpu)
        assert not status, outputs
        case(name).check(outputs)
    status, message = call_from_c(library, case(name).inputs, "qemu64")
    assert status == Status.WRONG_HARDWARE and "sse4.2" in message and "avx" not in message
    assert "avx" not in read_manifest(library).needs[-1]


def test_the_weights_are_held_once_and_the_newest_level_is_the_default(tmp_path):
    random = np.random.default_rng(0)
    x, a, b = (random.standard_normal((256, 256), "float32") for _ in range(3))
    one, both = (
        build(tmp_path / name, parse(LAYERS, a=a, b=b), name) for name in ("avx2", "x86-64,avx2")
    )
    assert both.stat().st_size - one.stat().st_size < a.nbytes / 2
    # The oldest level has no fused multiply-add, and so rounds differently.
    default, oldest, newest = (CEntry(Library(both), level=n).run([x])[0] for n in range(3))
    assert np.array_equal(default, newest) and not np.array_equal(default, oldest)


def test_a_fault_in_an_older_level_fails_the_build(tmp_path, monkeypatch):
    assert "avx2" in hardware().cpu.features
    apply = ParallelVector.apply

    def does_nothing_without_avx(self, kernel, target, settings):
        func = apply(self, kernel, target, settings)
        return func.with_body(tirx.Evaluate(0)) if target.name == "x86-64" else func

    monkeypatch.setattr(ParallelVector, "apply", does_nothing_without_avx)
    report = compile_to(tmp_path / "out", case("sum").model, "x86-64,avx2", verify="auto")
    assert report.error.code == "verification_failed"
    assert "With the kernels for x86-64:" in report.error.detail
