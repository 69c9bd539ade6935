"""Constants reach the program file as TVM itself would write them."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import vm_build

from tensorkiln_compiler.ir.arrays import as_array, as_tensor
from tensorkiln_compiler.packaging.program_file import write_program


def returning(arrays):
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        constants = [relax.const(as_tensor(array)) for array in arrays]
        builder.emit_func_output(builder.emit(relax.Tuple(constants)))
    return relax.transform.AttachGlobalSymbol()(builder.get())


def test_the_file_equals_the_one_that_tvm_writes(tmp_path):
    matrix = np.arange(6000, dtype="float32").reshape(60, 100)
    differs_at_the_end = matrix.copy()
    differs_at_the_end[-1, -1] = -1
    module = returning(
        [
            matrix,
            np.array(1, "int64"),
            np.array(0, "int64"),
            matrix.copy(),
            differs_at_the_end,
            matrix.view("int32"),
            matrix.reshape(100, 60),
            np.array([True, False, True]),
            np.zeros((0, 3), "float16"),
            np.linspace(-1, 1, 7).astype(ml_dtypes.bfloat16),
            np.linspace(-1, 1, 5).astype(ml_dtypes.float8_e4m3fn),
        ]
    )
    target, builder = tvm.target.Target("llvm"), relax.ExecBuilder()
    vm_build._vmcodegen(builder, module)
    linked = tvm.get_global_func("relax.VMLink")(builder, target, None, [], {})
    linked.write_to_file(str(tmp_path / "theirs"))

    write_program(module, target, tmp_path / "ours")

    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("view", [np.transpose, lambda a: a[:, 1:], lambda a: a[::-1, ::-1]])
def test_a_large_view_is_copied_in_row_major_order(dtype, view):
    array = view(np.random.default_rng(0).integers(250, size=(2051, 2307)).astype(dtype))

    assert np.array_equal(as_array(as_tensor(array)), array)
