"""C programs that are linked with nothing of ours but a library."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensorkiln.contract.manifest import read_manifest
from tensorkiln.loading.c_entry import Status
from tensorkiln_compiler.packaging.entry import runtime
from tests.compiler.codegen.binaries import elf
from tests.compiler.codegen.models import WEIGHTS, build, case, parse
from tests.compiler.entry.models import LAYERS, running_total
from tests.compiler.entry.programs import (
    call_from_c,
    compile_program,
    linked_to,
    sanitized_runtime,
    serve_under,
    write_tensors,
)

CASES = Path(__file__).parents[2] / "cases"
LOOP = CASES / "onnx-loop-append-stack"


@pytest.mark.parametrize("name", WEIGHTS)
def test_an_aarch64_library_under_qemu(tmp_path, name):
    library = build(tmp_path / "out", case(name).model, "raspberry-pi-4")
    status, outputs = call_from_c(library, case(name).inputs, "cortex-a72")
    assert not status, outputs
    case(name).check(outputs)


@pytest.mark.parametrize(("target", "cpu"), [("aarch64", "cortex-a53"), ("x86-64", "qemu64")])
def test_threads_and_separate_weights_on_the_oldest_cpus(tmp_path, target, cpu):
    random = np.random.default_rng(0)
    x, a, b = (random.standard_normal((256, 256), "float32") / 16 for _ in range(3))
    library = build(tmp_path / "out", parse(LAYERS, a=a, b=b), target, weights="separate")
    shutil.copy(next(library.parent.glob("*/weights.safetensors")), library.parent)
    status, outputs = call_from_c(library, [x], cpu)
    assert not status, outputs
    np.testing.assert_allclose(outputs[0], np.maximum(x @ a, 0) @ b, atol=1e-6)


@pytest.mark.parametrize(
    ("target", "cpu", "lacking"),
    [
        ("x86-64-v3", "Nehalem", "avx2"),
        ("x86-64-v4", "Haswell", "avx512f"),
        ("llvm -mcpu=x86-64-v3 -mattr=+avxifma", "Haswell", "avxifma"),
        ("llvm -mcpu=x86-64 -mattr=+avx2", "qemu64", "sse4.1"),
        ("diamondrapids", "max", "egpr"),
        ("ampere1b", "neoverse-n1", "cssc"),
        ("graviton3", "cortex-a72", "sve"),
    ],
)
def test_a_cpu_that_lacks_a_feature_gets_a_message(tmp_path, target, cpu, lacking):
    library = build(tmp_path / "out", case("sum").model, target)
    status, message = call_from_c(library, case("sum").inputs, cpu)
    assert status == Status.WRONG_HARDWARE and f" {lacking}, " in message
    assert lacking in read_manifest(library).needs[-1]


def test_no_cast_or_function_needs_more_than_the_c_library(tmp_path):
    """On the oldest CPU, where LLVM calls most. Some such calls would be of libgcc."""
    types = {1: "float", 10: "float16", 11: "double", 16: "bfloat16", 7: "int64", 13: "uint64"}
    nodes = {f"y{a}_{b}": (b, f"Cast<to = {b}>(x{a})") for a in types for b in types if a != b}
    for a in (1, 10, 11):
        nodes |= {f"{name}{a}": (a, f"{name}(x{a})") for name in ("Round", "Erf", "Tan", "Asinh")}
        nodes[f"power{a}"] = a, f"Pow(x{a}, x7)"
    inputs = ", ".join(f"{kind}[n] x{number}" for number, kind in types.items())
    outputs = ", ".join(f"{types[number]}[n] {name}" for name, (number, _) in nodes.items())
    body = " ".join(f"{name} = {call}" for name, (_, call) in nodes.items())
    model = parse(f"many ({inputs}) => ({outputs}) {{ {body} }}")
    arrays = [np.full(5, 3, onnx.helper.tensor_dtype_to_np_dtype(number)) for number in types]
    status, results = call_from_c(build(tmp_path / "out", model, "x86-64"), arrays)
    assert not status, results
    assert {float(each[0]) for each in results[:30]} == {3} and results[-1][0] == 27


def test_a_library_needs_glibc_alone_and_carries_little(layers):
    file = elf(layers.read_bytes())
    needed = {tag.needed for tag in file.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
    assert needed == {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"}
    assert not any("TVM" in need for need in read_manifest(layers).needs)
    assert all(
        len(runtime.compiled(runtime.MODEL, None, x)) < 200_000 for x in ("x86_64", "aarch64")
    )


def loop_calls(folder):
    files = [LOOP / "inputs.npz", *sorted(LOOP.glob("other_*.npz"))]
    count = len(np.load(files[0]))
    return [write_tensors(folder / x.stem, list(np.load(x).values())[:count]) for x in files]


def test_a_repeated_call_allocates_nothing(tmp_path, layers, stateful):
    loop = build(tmp_path / "loop", onnx.load(LOOP / "model.onnx"), "native")
    rows = [write_tensors(tmp_path / f"x{n}", [np.ones((n, 256), "float32")]) for n in (999, 5)]
    ids = [write_tensors(tmp_path / f"ids{n}", [np.arange(n)]) for n in (64, 2)]
    counter = compile_program("counter.c", tmp_path / "counter", *linked_to(layers))
    for library, calls in ((loop, loop_calls(tmp_path)), (layers, rows), (stateful, ids)):
        signature = read_manifest(library).signature
        command = [counter, str(len(signature.outputs) - len(signature.state)), *calls * 3]
        printed = subprocess.check_output(command, env={"LD_LIBRARY_PATH": library.parent})
        counts = list(map(int, printed.split()))
        assert counts[0] > 0 and counts[len(calls) :] == [0] * 2 * len(calls)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, monkeypatch, sanitizer):
    checks = sanitized_runtime(tmp_path, monkeypatch, sanitizer)
    (stateful := tmp_path / "stateful").mkdir()
    weights = {name: np.eye(256, dtype="float32") for name in "ab"}
    rows = [write_tensors(tmp_path / f"x{n}", [np.ones((n, 256), "float32")]) for n in (300, 0, 7)]
    ids = [write_tensors(tmp_path / f"ids{n}", [np.arange(9) * n]) for n in (3, 999)]
    total = running_total(stateful, verify="off")
    loop = build(tmp_path / "loop", onnx.load(LOOP / "model.onnx"), "native")
    for library, calls, failures in [
        (build(tmp_path / "layers", parse(LAYERS, **weights), "native"), rows, {Status.BAD_INPUT}),
        (total, ids, {Status.FAULT}),
        (loop, loop_calls(tmp_path), set()),
    ]:
        for file in library.parent.glob("*/weights.safetensors"):
            shutil.copy(file, library.parent)
        assert serve_under(checks, library, calls) == {0, *failures}
