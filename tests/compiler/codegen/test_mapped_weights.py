import numpy as np
import psutil
from tvm.relax import op

from tests.compiler.schedules.cpu.building import (
    NATIVE,
    assert_close,
    build,
    choose,
    constant,
    sample,
    write_library,
)


def test_a_table_takes_memory_only_where_it_is_read(tmp_path):
    import tvm

    table = np.arange(16 << 20, dtype="int32").reshape(-1, 256)
    module, choices = choose(lambda rows: op.take(constant(table), rows, 0), [(2,)], "int64")
    write_library(tmp_path / "model.so", module, choices, NATIVE)
    before = psutil.Process().memory_info().rss
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "model.so"), tvm.cpu())
    rows = machine["main"](tvm.runtime.tensor(np.array([65535, 3]))).numpy()
    assert psutil.Process().memory_info().rss - before < table.nbytes / 4
    np.testing.assert_array_equal(rows, table[[65535, 3]])


def test_equal_weights_are_stored_once_and_others_are_told_apart(tmp_path):
    first, x = sample(256, 256) / 16, sample(3, 256)
    second = first.copy()
    second[-1, -1] += 1

    def make(x):
        for weights in (first, second, first, first):
            x = op.matmul(x, constant(weights))
        return x

    write_library(tmp_path / "model.so", *choose(make, [x.shape]), NATIVE)
    assert 2 * first.nbytes < (tmp_path / "model.so").stat().st_size < 3 * first.nbytes
    assert_close(build(make, x.shape)(x), x.astype("float64") @ first @ second @ first @ first)
