"""The product kernel: each mainloop is emulated, and a broken assumption does not compile."""

import re
from dataclasses import replace

import pytest

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.backends.cuda import gemm
from tensorkiln_compiler.backends.cuda.compiler import CudaCompiler
from tensorkiln_compiler.backends.cuda.source_kernel import attached, launcher
from tensorkiln_compiler.ir.anchor import find_anchor
from tests.compiler.schedules.cuda.families import FAMILIES, tiling
from tests.compiler.schedules.cuda.test_kernels import kernel_of

FMA, MMA = tiling("fma", 32, 64, 2), tiling("mma", 32, 32, 2)
WGMMA, TMA = tiling("wgmma", 64, 48, 3), tiling("wgmma", 64, 48, 3, tma=True)


def test_the_families_run_every_mainloop():
    products = [family for family in FAMILIES.values() if family.source == "cuda.gemm"]
    tried = {(s["math"], s["tma"]) for family in products for s in family.settings if s}
    assert tried == {*gemm._MAINLOOPS, ("persistent", True)}


@pytest.mark.parametrize(
    ("family", "settings", "constant", "value", "message"),
    [
        ("dense", FMA, "K", 330, "a row of K is whole 16-byte chunks"),
        ("dense", FMA, "BUFFER_BYTES", 1024, "shared memory holds every stage that is filled"),
        ("dense", FMA, "N", 70, "a row of the result is whole vectors"),
        ("dense", FMA, "STAGES", 1, "one stage is filled while another is multiplied"),
        ("dense", FMA, "SLICES", 3, "the slices share a stage's eight chunks evenly"),
        ("dense", MMA, "SLICES", 2, "only plain FMAs share a stage between slices"),
        ("dense", MMA, "TILE_N", 16, "ldmatrix reads the columns of two fragments at once"),
        ("dense", WGMMA, "THREADS", 64, "a warpgroup has 64 rows of the tile"),
        ("dense", TMA, "GROUPS", 2, "the tensor maps describe one [M, K] and one [N, K] matrix"),
        ("conv", MMA, "CHANNELS", 20, "a 16-byte chunk lies within one pixel"),
    ],
)
def test_a_broken_assumption_is_named(family, settings, constant, value, message, tmp_path):
    kernel, target, _ = kernel_of(FAMILIES[family], tmp_path, "h100")
    launch = gemm.Gemm().launch(kernel, find_anchor(kernel), target, settings)
    source, count = re.subn(rf"(constexpr int {constant} =) [^;]+", rf"\1 {value}", launch.source)
    assert count == 1
    (broken,) = attached(launcher(kernel.func, [replace(launch, source=source)]))
    with pytest.raises(KilnError) as raised:
        CudaCompiler(target, None, for_newer_cards=False).compile_written(broken)
    assert f'static assertion failed with "{message}"' in str(raised.value.__cause__)
