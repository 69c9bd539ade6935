import json
import struct

import pytest

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.cuda.source_kernel import attached
from tensorkiln_compiler.packaging.library import build_kernel
from tests.compiler.codegen.source_kernels import SOURCE, scale_function

H100 = resolve("h100", [])


def test_the_driver_gets_the_arguments_and_attributes_of_the_launch(tmp_path, with_driver):
    build_kernel(scale_function(), H100, tmp_path / "scale.so")
    script = """
import sys, tvm
x, out = (tvm.runtime.empty((20, 16), "float32", tvm.cuda()) for _ in range(2))
tvm.runtime.load_module(sys.argv[1])["main"](x, out)
print([x.data_ptr(), out.data_ptr()])
"""
    hide_torch = "import sys; sys.modules['torch'] = None"
    printed, calls = with_driver(hide_torch + script, tmp_path / "scale.so", DRIVER_ARGUMENTS="4")
    x, out = json.loads(printed)
    by_kind = {call.pop("call"): call for call in calls}
    float32, max_dynamic_shared, cluster, dependent = 7, 8, "4", "6"
    assert by_kind["tensor_map"] == {
        "type": float32,
        "shape": [16, 20],
        "stride": 64,
        "box": [16, 8],
        "swizzle": 0,
        "misaligned": 0,
    }
    assert by_kind["attribute"] == {"which": max_dynamic_shared, "value": 98816}
    launch = by_kind["launch"]
    assert (launch["grid"], launch["block"], launch["shared"]) == ([4, 1, 1], [128, 1, 1], 98816)
    assert launch["attributes"] == {cluster: 2, dependent: 1}
    pointer, rows, factor, tensor_map = launch["arguments"]
    assert (pointer, rows, tensor_map) == (out, 20, ~x)
    assert struct.pack("<q", factor)[:4] == struct.pack("<f", 1.5)


def test_kernels_of_one_name_do_not_collide():
    variants = [{}, {"shared_bytes": 99000}, {"source": SOURCE + "// Another."}]
    assert len({attached(scale_function(**each))[0].name for each in variants}) == 3


def test_only_the_kernel_itself_is_renamed(tmp_path):
    source = "struct Sizes { int scale(int by) { return by; } };" + SOURCE.replace(
        "rows * 16", "Sizes().scale(rows) * 16"
    )
    build_kernel(scale_function(source=source), H100, tmp_path / "scale.so")
    assert attached(scale_function(source=source))[0].source.count("scale(") == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOURCE.replace("int rows,", "float rows,"), "but is passed"),
        (SOURCE.replace("int rows,", "int rows, int more,"), "but is passed"),
        (SOURCE.replace('extern "C" ', ""), "defines no extern"),
        (SOURCE.replace("__syncthreads", "sink_threads"), "sink_threads"),
    ],
    ids=["type", "count", "mangled", "syntax"],
)
def test_a_kernel_that_does_not_fit_its_launch_fails_the_build(tmp_path, source, message):
    with pytest.raises(KilnError, match=message) as caught:
        build_kernel(scale_function(source=source), H100, tmp_path / "scale.so")
    assert caught.value.problem.code == "codegen_failed"
    assert not list(tmp_path.iterdir())
