"""Every kernel of a GPU build gets a schedule, whatever the rules make of it."""

import operator

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher
from tensorkiln_compiler.backends.lift_workspaces import lift_workspaces
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel, find_kernels
from tensorkiln_compiler.ir.tir_code import loads
from tensorkiln_compiler.packaging.assemble import Assembly
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules import gpu
from tensorkiln_compiler.schedules.choice import Choice, Option
from tensorkiln_compiler.targets import to_tvm
from tests.compiler.building import hardware

H100 = resolve("h100", [])


def mean_to_scalar(x):
    k = te.reduce_axis((0, 70), "k")
    total = te.compute((), lambda: te.sum(x[k], k), "total")
    return te.compute((), lambda: total() / 70, "mean")


def uneven_windows(x):
    def window(i):
        k = te.reduce_axis((0, i % 3 + 1), "k")
        return te.sum(x[i * 3 + k], k)

    return te.compute((20,), window, "windows")


def two_launches(x):
    k = te.reduce_axis((0, 70), "k")
    peak = te.compute((1,), lambda _: te.max(x[k], k), "peak")
    return te.compute((70,), lambda i: x[69 - i] - peak[0], "shifted")


def kernel_of(compute):
    x = te.placeholder((70,), "float32")
    return FusedKernel(compute.__name__, te.create_prim_func([x, compute(x)]))


def module_of(compute):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([70], "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(builder.call_te(compute, x))
        builder.emit_func_output(result)
    return builder.get()


def test_an_unbound_kernel_is_caught_before_code_generation():
    kernel = kernel_of(uneven_windows)
    with pytest.raises(Exception, match="Did you forget to bind"):
        tirx.transform.VerifyMemory()(
            tvm.IRModule({"f": kernel.func.with_attr("target", to_tvm(H100))})
        )
    with pytest.raises(gpu.Unsuitable, match="not bound"):
        gpu.check_bindings(kernel.func, H100)


@pytest.mark.parametrize(
    "first", [[], [Option("generic", {"threads": 64})], [Option("single_thread")]]
)
@pytest.mark.parametrize("compute", [mean_to_scalar, uneven_windows, two_launches])
def test_odd_kernels_are_bound_and_compile(compute, first, tmp_path):
    choice = Choice(kernel_of(compute), backend_for(H100), first)
    assert not first or choice.option == first[0], choice.rejected
    build_kernel(choice.func, H100, tmp_path / "kernel.so", None)


@pytest.mark.parametrize(("leading", "source"), [((), "block_reduction"), ((12,), "generic")])
def test_a_reduction_that_tvm_would_let_threads_race_on_is_not_shared(leading, source, tmp_path):
    n = tirx.Var("n", "int64")
    x, k = te.placeholder((*leading, n, n), "float64"), te.reduce_axis((0, n), "k")
    peak = te.compute((*leading, n), lambda *row: te.max(x[(*row, k)], k), "peak")
    choice = Choice(
        FusedKernel("peak", te.create_prim_func([x, n, peak]), {"n": 49}), backend_for(H100)
    )
    assert choice.option.source == source
    assert ("race" in choice.rejected[-1][1]) == (source == "generic")
    build_kernel(choice.func, H100, tmp_path / "kernel.so", None)


def test_dlight_is_kept_from_loops_of_varying_length():
    assert Choice(kernel_of(uneven_windows), backend_for(H100)).option.source == "generic"


def test_an_option_that_raises_or_exceeds_the_device_falls_to_the_next():
    broken = [Option("metaschedule", {"trace": "nonsense"}), Option("generic", {"threads": 4096})]
    choice = Choice(kernel_of(uneven_windows), backend_for(H100), broken)
    assert choice.option == Option("generic", {"threads": 256})
    assert [option for option, _ in choice.rejected] == broken


def test_a_schedule_that_does_not_compile_is_replaced(tmp_path):
    module = module_of(uneven_windows)
    (choice,) = [Choice(kernel, backend_for(H100)) for kernel in find_kernels(module, {}, {})]
    source = 'extern "C" __global__ void broken() { not C++ }'
    choice.func = launcher(choice.kernel.func, [Launch("broken", source, [], [1], [1])])
    x, y = (TensorInfo(name=name, dtype="float32", shape=[n]) for name, n in (("x", 70), ("y", 20)))
    Assembly(module, Signature(inputs=[x], outputs=[y]), H100, tmp_path / "model.so", None).build(
        [choice]
    )
    assert (tmp_path / "model.so").exists()
    assert [option.source for option, _ in choice.demoted] == ["generic"]


def test_a_buffer_between_two_launches_joins_the_memory_plan():
    module = module_of(two_launches)
    (kernel,) = find_kernels(module, {}, {})
    module[kernel.name] = Choice(
        kernel, backend_for(H100), [Option("generic", {"threads": 64})]
    ).func
    lifted = lift_workspaces(module)
    (func,) = [f for f in lifted.functions.values() if isinstance(f, tirx.PrimFunc)]
    assert (len(func.params), len(func.body.block.alloc_buffers)) == (3, 0)


@pytest.mark.parametrize("divide", [operator.mod, operator.floordiv])
def test_a_reversed_index_that_is_divided_reads_the_right_elements(divide, tmp_path):
    x, cpu = te.placeholder((5,), "float32"), resolve("native", [hardware()])
    flipped = te.compute((10,), lambda i: x[divide(19 - i, 5)])
    kernel, table = (
        FusedKernel("flip", te.create_prim_func([x, flipped])),
        np.arange(5, dtype="float32"),
    )

    def is_right(library):
        result = tvm.runtime.empty((10,), "float32")
        library["main"](tvm.runtime.tensor(table), result)
        return np.array_equal(result.numpy(), divide(19 - np.arange(10), 5))

    assert not is_right(tirx.build(kernel.func, "llvm"))
    build_kernel(
        Choice(kernel, backend_for(cpu), [Option("serial")]).func, cpu, tmp_path / "ours.so", None
    )
    assert is_right(tvm.runtime.load_module(str(tmp_path / "ours.so")))


def test_a_long_chain_of_squares_is_not_inlined_whole():
    def squares(x):
        for step in range(40):
            x = te.compute((70,), lambda i: x[i] * x[i] - 1, f"step{step}")  # noqa: B023
        return x

    choice = Choice(kernel_of(squares), backend_for(H100), [Option("generic", {"threads": 64})])
    assert len(loads(choice.func.body)) < 10_000
