"""What a CUDA library asks of the driver, as a stand-in sees it. See also test_on_cuda.py."""

import shutil
import textwrap

import numpy as np
import pytest

from tensorkiln.contract.manifest import read_manifest
from tensorkiln.loading.c_entry import Status
from tensorkiln.targets import toolchain
from tests.compiler.codegen.binaries import elf
from tests.compiler.codegen.models import build, parse
from tests.compiler.entry.models import deep, running_total
from tests.compiler.entry.programs import (
    compile_program,
    run_script,
    sanitized_runtime,
    serve_under,
    write_tensors,
)

PRELUDE = """
import ctypes
from tensorkiln import KilnError
from tensorkiln.loading.gpu_tensors import GpuMemory, GpuTensor
driver = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
count = lambda name: ctypes.c_long.in_dll(driver, name).value
def change(name, value, kind=ctypes.c_int): kind.in_dll(driver, name).value = value
rows = lambda number: np.ones((number, 256), "float16")
def during(call, *names):
    before = list(map(count, names))
    call()
    return [count(name) - old for name, old in zip(names, before)]
def error_of(call):
    try:
        call()
    except KilnError as error:
        return f"{error.problem.code}: {error}"
"""


def compile_driver(folder, *options):
    headers = [f"-isystem{each}" for each in toolchain.cuda_headers(13)]
    shared = ["-shared", "-fPIC", "-std=c2x", "-Wl,-soname,libcuda.so.1"]
    return compile_program("cuda_stand_in.c", folder / "libcuda.so.1", *shared, *headers, *options)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return deep(tmp_path_factory.mktemp("deep"), "h100")


def script(driver, library, text):
    return run_script(PRELUDE + textwrap.dedent(text), driver, library)


def test_a_library_needs_glibc_alone(library):
    file = elf(library.read_bytes())
    needed = {tag.needed for tag in file.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
    assert needed == {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"}
    assert not any("TVM" in need for need in read_manifest(library).needs)


def test_a_repeated_call_is_one_graph_and_allocates_nothing(driver, library):
    text = """
    model = tensorkiln.load(sys.argv[2])
    names = "kernels_run", "kernel_launches", "graph_launches", "allocations"
    first, _, third, *_, last = (during(lambda: model(rows(64)), *names) for _ in range(8))
    assert last == [6, 0, 1, 0], last
    assert first[:3] == [6, 6, 0] and third == [6, 1, 1, 0], (first, third)
    """
    script(driver, library, text)


@pytest.mark.parametrize("has_pools", [0, 1])
def test_memory_and_graphs_are_bounded_and_given_back(driver, library, has_pools):
    text = f"""
    change("has_pools", {has_pools})
    model = tensorkiln.load(sys.argv[2])
    weights = count("bytes")
    other = model.sibling()
    assert count("bytes") == weights
    model(rows(2000)), model(rows(2000))
    largest = count("bytes")
    for number in [*range(1, 2000)] + [size for size in range(1, 100) for _ in range(10)]:
        model(rows(number))
    assert count("bytes") == largest < weights + 5 * 2000 * 512 and 32 <= count("graphs") <= 3 * 32
    model.close(), other.close()
    assert count("alive") == 0
    """
    script(driver, library, text)


def test_a_callers_capture_gets_every_kernel_and_keeps_its_memory(driver, library):
    text = """
    model = tensorkiln.load(sys.argv[2])
    memory = model._own_memory
    x, y = memory.copy_of(rows(8)), memory.empty((8, 256), np.dtype("float16"))
    call = lambda: model.run({"h0": x}, out={"h6": y})
    stream, graph = ctypes.c_void_p(memory.stream), ctypes.POINTER(ctypes.c_int)()
    driver.cuStreamBeginCapture_v2(stream, 0)
    assert during(call, "kernels_run") == [0]
    assert "captured" in error_of(lambda: model.run({"h0": rows(8)}, out={"h6": y}))
    driver.cuStreamEndCapture(stream, ctypes.byref(graph))
    assert graph[0] == 6
    held = count("alive")
    model(rows(5000)), model(rows(5000))
    assert count("alive") > held
    """
    script(driver, library, text)


def test_an_output_of_a_late_size_is_written_where_the_caller_keeps_it(driver, tmp_path):
    """No kernel runs here, so the script writes the count."""
    graph = """late (float[70] x) => (int64[1, n] y, float[70] same) {
        y = NonZero(x)  same = Identity(x) }"""
    library = build(tmp_path / "out", parse(graph), "h100", verify="off")
    text = """
    from ctypes import POINTER, c_char_p, c_long, c_uint, c_void_p
    launches, found = [], 5
    @ctypes.CFUNCTYPE(None, c_char_p, c_uint, c_uint, c_uint, POINTER(POINTER(c_void_p)))
    def on_launch(name, blocks, threads, shared, arguments):
        if name.startswith(b"true_positions"):
            c_long.from_address(arguments[2][0]).value = found
        launches.append(arguments[1][0])
    change("on_launch", ctypes.cast(on_launch, c_void_p).value, c_void_p)
    model = tensorkiln.load(sys.argv[2])
    memory = model._own_memory
    x = memory.copy_of(np.arange(70, dtype="float32"))
    first, same = model(x)
    assert first.shape == (1, 5) and first.data in launches and same.numpy()[69] == 69
    second, _ = model(x)
    assert second.data in launches and second.data != first.data
    found = 0
    assert model(x)[0].shape == (1, 0)
    found = 9
    assert model(np.ones(70, "float32"))[0].shape == (1, 9)
    given = memory.empty((1, 9), np.dtype("int64"))
    assert model.run({"x": x}, out={"y": given})["y"] is given and given.data in launches
    change("most_bytes", count("bytes") + 300, c_long)
    try:
        model(x)
    except RuntimeError as error:
        print(error)
    """
    assert "cuMemAlloc" in script(driver, library, text)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('"cards", 0', "gpu_mismatch: .*none is visible"),
        ('"architecture", 89', "gpu_mismatch: .*sm_90"),
        ('"most_bytes", 1000, ctypes.c_long', "out_of_memory: The GPU refused"),
    ],
)
def test_a_machine_that_does_not_suit_gets_a_message(driver, library, setting, message):
    text = f"""
    import re
    change({setting})
    found = error_of(lambda: tensorkiln.load(sys.argv[2]))
    assert re.match({message!r}, found) and count("alive") == 0, found
    """
    script(driver, library, text)


def test_the_next_call_works_after_too_little_memory(driver, library):
    text = """
    model = tensorkiln.load(sys.argv[2])
    change("most_bytes", count("bytes") + (3 << 20), ctypes.c_long)
    assert error_of(lambda: model(rows(4000))).startswith("out_of_memory")
    assert model(rows(3)).shape == (3, 256)
    """
    script(driver, library, text)


def test_tensors_on_the_wrong_device_are_refused_by_name(driver, library):
    text = """
    from tensorkiln.loading.c_entry import CEntry, EntryError, Library
    library = Library(__import__("pathlib").Path(sys.argv[2]))
    library.kind = "llvm"  # So that the option `host_tensors` is not set.
    for x in (rows(1), GpuTensor(4096, (1, 256), np.dtype("float16"), 1, None)):
        try:
            CEntry(library).run([x])
        except EntryError as error:
            print(int(error.status), error)
    """
    on_host, elsewhere = script(driver, library, text).splitlines()
    assert on_host.startswith(f"{Status.BAD_INPUT} 'h0' must be on GPU 0")
    assert "host_tensors" in on_host and "but is on 1" in elsewhere


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
@pytest.mark.long
def test_the_sanitizers_find_nothing(tmp_path, monkeypatch, sanitizer):
    checks = sanitized_runtime(tmp_path, monkeypatch, sanitizer, "cuda")
    compile_driver(tmp_path, *checks)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (tmp_path / "total").mkdir()
    total = running_total(tmp_path / "total", target="h100", verify="off")
    shutil.copy(next(total.parent.glob("*/weights.safetensors")), total.parent)
    ids = [write_tensors(tmp_path / f"ids{n}", [np.arange(n)]) for n in (3, 64, 65)]
    sizes = (300, 0, 7)
    rows = [write_tensors(tmp_path / f"x{n}", [np.ones((n, 256), "float16")]) for n in sizes]
    for library, calls in ((total, ids), (deep(tmp_path / "deep", "h100"), rows)):
        assert serve_under(checks, library, calls) == {0, Status.BAD_INPUT}
