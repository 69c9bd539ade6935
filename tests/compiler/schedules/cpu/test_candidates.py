"""Every kind of kernel, with each of its settings, and on the CPUs that this machine is not."""

import subprocess

import numpy as np
import pytest
from scipy import special
from tvm.relax import op

from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.schedules.choice import Choice, spaces
from tests.compiler.codegen.test_cpus import emulate  # noqa: F401
from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    NATIVE,
    assert_close,
    choose,
    constant,
    load,
    sample,
    write_library,
)
from tests.servers import program

MATRIX, FILTERS, TAPS = sample(331, 149) / 16, sample(41, 37, 3, 3), sample(19, 1, 3, 3)
STEPS = (sample(67, 43) * 40).clip(-127, 127).astype("int16")
WHOLE = (FILTERS * 20).astype("int16")
PAIRS = sample(16, 2, 3, 3)
SAME = {"padding": (1, 1, 1, 1)}
# The source that it must take, the input, the graph, and the same in NumPy.
KINDS = {
    "product": (
        "cpu.product",
        sample(71, 331),
        lambda x: op.nn.gelu(op.matmul(x, constant(MATRIX))),
        lambda x: x @ MATRIX * special.ndtr(x @ MATRIX),
    ),
    "integers": (
        "cpu.product",
        (sample(13, 67) * 60).round(),
        lambda x: op.matmul(x.astype("int16"), constant(STEPS), "int32").astype("float32"),
        lambda x: x @ STEPS,
    ),
    "integer_convolution": (
        "cpu.product",
        (sample(1, 37, 5, 7) * 60).round(),
        lambda x: op.nn.conv2d(
            x.astype("int16"), constant(WHOLE), out_dtype="int32", **SAME
        ).astype("float32"),
        lambda x: formulas.conv(x, WHOLE, **SAME),
    ),
    "winograd": (
        "cpu.winograd",
        sample(1, 37, 23, 29),
        lambda x: op.nn.conv2d(x, constant(FILTERS), **SAME),
        lambda x: formulas.conv(x, FILTERS, **SAME),
    ),
    "depthwise": (
        "cpu.window",
        sample(1, 19, 5, 23),
        lambda x: op.nn.conv2d(x, constant(TAPS), groups=19, **SAME),
        lambda x: formulas.conv(x, TAPS, groups=19, **SAME),
    ),
    "groups": (
        "cpu.window",
        sample(1, 16, 5, 23),
        lambda x: op.nn.conv2d(x, constant(PAIRS), groups=8, **SAME),
        lambda x: formulas.conv(x, PAIRS, groups=8, **SAME),
    ),
    "deep_product": (
        "cpu.deep_product",
        sample(3, 70, 4099),
        lambda x: op.matmul(x, op.permute_dims(x, [0, 2, 1])),
        lambda x: x @ x.swapaxes(1, 2),
    ),
    "transpose": ("cpu.transpose", sample(19, 37), op.permute_dims, np.transpose),
    "softmax": ("cpu.rows", sample(3, 131), op.nn.softmax, formulas.softmax),
    "attention": (
        "cpu.attention",
        sample(3, 53, 19) / 2,
        lambda x: op.matmul(op.nn.softmax(op.matmul(x, op.permute_dims(x, [0, 2, 1]))), x),
        lambda x: formulas.softmax(x @ x.swapaxes(1, 2)) @ x,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_setting_that_the_tuner_tries(kind):
    source, x, make, formula = KINDS[kind]
    module, choices = choose(make, [x.shape])
    (own,) = (choice for choice in choices if choice.option.source == source)
    for option in next(spaces(own.kernel, backend_for(NATIVE))):
        tried = [
            Choice(own.kernel, backend_for(NATIVE), [option]) if c is own else c for c in choices
        ]
        assert_close(load(module, tried)(x), formula(x.astype("float64")))


@pytest.mark.parametrize("kind", KINDS)
def test_on_aarch64(kind, tmp_path, emulate):  # noqa: F811
    (source, x, make, formula), target = KINDS[kind], resolve("graviton2", [])
    module, choices = choose(make, [x.shape], target=target)
    assert source in {choice.option.source for choice in choices}
    write_library(tmp_path / "model.so", module, choices, target)
    done = emulate(tmp_path / "model.so", "aarch64", "neoverse-n1", [x])
    assert done.returncode == 0, done.stderr.decode()
    want = formula(x.astype("float64"))
    assert_close(np.frombuffer(done.stdout, "float32").reshape(want.shape), want)


@pytest.mark.parametrize(("kind", "instruction"), [("product", "fmadd"), ("integers", "pmaddwd")])
def test_avx512_sums_in_its_widest_registers(kind, instruction, tmp_path):
    (_, x, make, _), target = KINDS[kind], resolve("skylake-avx512", [])
    write_library(tmp_path / "model.so", *choose(make, [x.shape], target=target), target)
    command = [program("objdump", "binutils"), "--disassemble", tmp_path / "model.so"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert sum(instruction in line and "zmm" in line for line in listing.splitlines()) >= 12
