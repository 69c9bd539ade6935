"""Our templates take any formula that a model brings, so they are tried on many."""

import contextlib
import re
import shutil

import numpy as np
import onnx
import pytest

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import hardware, legalized
from tests.compiler.frontends.test_cases import CASES
from tests.compiler.schedules.cuda.emulator import emulate_all
from tests.compiler.schedules.cuda.test_kernels import operands_of, run
from tests.conformance.cases import all_cases

pytestmark = pytest.mark.long
_REDUCING = "cuda.reduction", "cuda.long_rows"
_MOST_BYTES = 1 << 20


def check_kernels(model, sources, seen):
    """Each that is not in `seen` yet compiles, and in emulation matches its definition."""
    build = legalized(model, "h100")
    target, cpu, folder = build.request.target, resolve("native", [hardware()]), model.parent
    rules = {rule.source: rule for rule in backend_for(target).candidates}
    for kernel in build.kernels:
        choice = Choice(kernel, backend_for(target))
        if choice.option.source not in sources or kernel.key in seen or kernel.bytes > _MOST_BYTES:
            continue
        seen.add(kernel.key)
        build_kernel(choice.func, target, folder / "kernel.so", None)
        arrays = operands_of(kernel)
        for array in arrays if "mod" in kernel.name else ():
            array[array == 0] = 3
        wanted = run(kernel, kernel.func, cpu, arrays, folder / f"{kernel.key}.so")
        launches = rules[choice.option.source].launches(
            kernel, find_anchor(kernel), target, choice.option.settings
        )
        got = emulate_all(kernel, launches, arrays, folder)[-1]
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, kernel.name)
            continue
        share = 1e-4 if wanted.itemsize == 4 else 2e-2
        got, wanted = got.astype("float64"), wanted.astype("float64")
        bound = share * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, 0, bound, err_msg=kernel.name)


@pytest.mark.timeout(1800)
def test_the_reductions_of_reported_models(tmp_path):
    seen = set()
    for case in CASES:
        (folder := tmp_path / case.name).mkdir()
        check_kernels(folder / shutil.copy(next(case.glob("model.*")), folder), _REDUCING, seen)
    assert len(seen) > 20


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("names", "sources"),
    [
        ("reduce|argm|pool|norm|loss|lrn|mvn|hardmax|nonzero|einsum", _REDUCING),
        ("bit|mod|pow|tan|sinh|cosh|asin|acos|gridsample|mish", ("cuda.elementwise",)),
    ],
)
def test_the_kernels_of_onnx_operator_tests(tmp_path, names, sources):
    seen = set()
    for case in (each for each in all_cases() if re.search(names, each.name)):
        (folder := tmp_path / case.name).mkdir()
        onnx.save(case.model, folder / "model.onnx")
        with contextlib.suppress(KilnError):
            check_kernels(folder / "model.onnx", sources, seen)
    assert len(seen) > 20
