import numpy as np
import pytest

from tests.compiler.building import save_model
from tests.compiler.frontends.models import verified
from tests.compiler.schedules.cpu.building import BASELINE, sample


@pytest.mark.parametrize(
    ("kind", "length", "target"),
    [
        ("float", "m", "native"),
        ("int64", "m", "native"),
        ("double", 31, "native"),
        ("int32", 9001, BASELINE.name),
        ("float", 3, BASELINE.name),
    ],
)
def test_running_sums_of_any_length(tmp_path, kind, length, target):
    text = f"({kind}[n, {length}] x) => ({kind}[n, {length}] y) {{ y = CumSum(x, axis) }}"
    report, run = verified(save_model(tmp_path, text, axis=1), target=target)
    assert [kernel.source for kernel in report.kernels] == ["cpu.scan"]
    dtype = {"float": "float32"}.get(kind, kind)
    for size in (1, 15, 31, 4096, 4097, 20_000) if length == "m" else (length,):
        # Whole numbers, so that no order of adding them rounds.
        x = (100 * sample(3, size)).round().astype(dtype)
        np.testing.assert_array_equal(run(x)[0], x.cumsum(1))


def test_what_is_not_finite_reaches_only_later_sums(tmp_path):
    text = "(T[2, 9000] x) => (T[2, 9000] y) { y = CumSum(x, axis) }"
    x = np.ones((2, 9000), "float32")
    x[0, 21], x[1, 5000], x[1, 8200] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        wanted = x.cumsum(1)
    np.testing.assert_array_equal(verified(save_model(tmp_path, text, axis=1))[1](x)[0], wanted)
