"""Each promise of tensorkiln.h, through the functions themselves."""

import ctypes
import json
import os
import shutil
import weakref
from ctypes import byref

import numpy as np
import pytest

from tensorkiln.contract.element_types import DLPACK_TYPES
from tensorkiln.contract.manifest import read_manifest
from tensorkiln.loading.c_entry import CEntry, EntryError, Library, Options, Status
from tensorkiln.loading.c_tensors import Result
from tensorkiln.loading.dlpack import DLTensor
from tensorkiln.loading.host_memory import aligned_empty
from tests.compiler.codegen.models import build, parse
from tests.compiler.entry.programs import call_from_c

IDS, FIRST = np.int64([1, 3]), np.float32([10, 20, 30, 40])
ROWS = np.float32([[4, 5, 6, 7], [12, 13, 14, 15]])
X = np.arange(32, dtype="float32").reshape(4, 8)


def tensor(array, **changes):
    sizes = ctypes.c_int64 * array.ndim
    strides = sizes(*(stride // array.itemsize for stride in array.strides))
    dtype = *DLPACK_TYPES[array.dtype.name], 1
    made = DLTensor(array.ctypes.data, 1, 0, array.ndim, *dtype, sizes(*array.shape), strides)
    made.array = array
    for name, value in changes.items():
        setattr(made, name, value)
    return made


def values(filled):
    return Result(filled, {}).take()


def destroy(library, model):
    library.functions.tk_destroy(model)


class Handle:
    def __init__(self, path, **options):
        self.library, self.model = Library(path), ctypes.c_void_p()
        options = Options(**{"size": ctypes.sizeof(Options)} | options)
        self.library.check(self.library.functions.tk_create(byref(options), byref(self.model)))
        weakref.finalize(self, destroy, self.library, self.model)

    def call(self, name, *arguments):
        self.library.check(getattr(self.library.functions, name)(self.model, *arguments))

    def run(self, inputs, outputs):
        given, results = ((DLTensor * len(x))(*x) for x in (inputs, outputs))
        self.call("tk_run", given, len(given), results, len(results), None)
        return list(results)

    def get(self, name):
        self.call("tk_get", name, byref(value := DLTensor()))
        return values(value)


def refusal(call, *arguments, **options):
    with pytest.raises(EntryError) as caught:
        call(*arguments, **options)
    return caught.value.status, str(caught.value)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its outputs are computed, an input, a view of an output, and a constant."""
    text = """mixed (float[n, 8] x, float[n, 8] w)
        => (float[n, 8] y, float[n, 8] same, float[m] flat, float[2] fixed) {
        y = Sub(x, w)  same = Identity(x)  flat = Reshape(y, all)  fixed = Identity(two) }"""
    model = parse(text, all=np.int64([-1]), two=np.float32([1, 2]))
    return build(tmp_path_factory.mktemp("mixed") / "out", model, "native", dims={"n": {"max": 9}})


def aligned(array, shift=0):
    memory = aligned_empty([array.size + shift], array.dtype)[shift:].reshape(array.shape)
    memory[...] = array
    return memory


def test_the_version_and_the_manifest(mixed):
    functions = (library := Library(mixed)).functions
    assert functions.tk_abi_version() == library.fields["entry"] == 1
    assert json.loads(functions.tk_manifest()) == read_manifest(mixed).model_dump(mode="json")


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor(aligned(X), strides=None),
        lambda: tensor(aligned(X, 1)),
        lambda: tensor(X.T.copy().T),
        lambda: tensor(X[::-1].copy()[::-1]),
        lambda: tensor(np.tile(X, 2)[:, :8]),
        lambda: tensor(x := aligned(X, 16), data=x.ctypes.data - 64, byte_offset=64),
    ],
    ids=["aligned", "unaligned", "transposed", "reversed", "with_gaps", "offset"],
)
def test_an_input_of_any_layout_and_outputs_that_outlast_it(mixed, make):
    model, x, ones = Handle(mixed), make(), np.broadcast_to(np.float32(1), X.shape)
    results = model.run([x, tensor(ones)], [DLTensor()] * 4)
    x.array[...] = -1
    for result, wanted in zip(results, [X - 1, X, (X - 1).ravel(), [1, 2]], strict=True):
        np.testing.assert_array_equal(values(result), wanted)
    ctypes.memset(results[3].data, 0, 8)  # The caller's to change, though it is a constant.
    assert values(model.run([tensor(X)] * 2, results)[3]).tolist() == [1, 2]


@pytest.mark.parametrize("shift", [0, 1])
def test_outputs_go_into_the_callers_memory_even_over_the_inputs(mixed, shift):
    x, w = aligned(X, shift), aligned(3 * X, shift)
    flat, fixed = aligned(np.zeros(32, "float32"), shift), np.zeros(2, "float32")
    Handle(mixed).run([tensor(x), tensor(w)], list(map(tensor, (x, w, flat, fixed))))
    for array, wanted in zip((x, w, flat, fixed), (-2 * X, X, -2 * X.ravel(), [1, 2]), strict=True):
        np.testing.assert_array_equal(array, wanted)


def test_the_last_calls_outputs_serve_as_inputs_and_as_outputs_again(mixed):
    model, (x, w) = Handle(mixed), (X, 0 * X + 1)
    results = model.run([tensor(x), tensor(w)], [DLTensor()] * 4)
    for _ in range(4):
        x, w = x - w, x
        results = model.run(results[:2], results)
        np.testing.assert_array_equal(values(results[0]), x - w)
    assert values(model.run([tensor(X[:2])] * 2, results)[0]).shape == (2, 8)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (tensor(X.astype("float64")), "'w' is float32 [n, 8], but the value is float64 [4, 8]."),
        (tensor(X[0]), "'w' is float32 [n, 8], but the value is float32 [8]."),
        (tensor(X[:, :7]), "the value is float32 [4, 7]."),
        (tensor(X[:3]), "the value has n = 3, and 'x' has n = 4."),
        (tensor(X, device_type=2), "'w' must be on the CPU"),
        (tensor(X, lanes=4), "the value is float32x4"),
        (tensor(X, data=None), "'w' has no data"),
        (tensor(X, shape=None), "'w' has a rank of 2 and no shape"),
        (tensor(X, shape=(ctypes.c_int64 * 2)(-4, 8)), "'w' has a negative size"),
        (tensor(X, shape=(ctypes.c_int64 * 2)(2**62, 8)), "'w' is larger than any memory"),
        (None, "takes 2 inputs, but 1 were given"),
    ],
)
def test_a_wrong_input_is_named_with_what_was_expected(mixed, second, words):
    model = Handle(mixed)
    status, message = refusal(model.run, [tensor(X), *filter(None, [second])], [DLTensor()] * 4)
    assert status == Status.BAD_INPUT and words in message
    assert not values(model.run([tensor(X)] * 2, [DLTensor()] * 4)[0]).any()


@pytest.mark.parametrize(("rows", "words"), [(10, "n = 10, outside 1 to 9"), (0, "n = 0, outside")])
def test_a_size_outside_its_bounds(mixed, rows, words):
    status, message = call_from_c(mixed, [np.zeros((rows, 8), "float32")] * 2)
    assert status == Status.BAD_INPUT and words in message


def test_a_wrong_output_is_refused_and_nothing_is_written_past_it(mixed):
    model, rest, memory = Handle(mixed), [DLTensor()] * 3, aligned(np.full((8, 8), 7, "float32"))
    for outputs, words in [
        ([tensor(memory[:2]), *rest], "'y' is float32 [4, 8], but the tensor for it is float32 [2"),
        ([tensor(memory[::2]), *rest], "'y' must be row-major"),
        ([tensor(memory[:4]), tensor(memory[3:7]), *rest[1:]], "'y' and 'same' overlap"),
        (rest, "has 4 outputs, but there is room for 3"),
    ]:
        status, message = refusal(model.run, [tensor(X)] * 2, outputs)
        assert status == Status.BAD_OUTPUT and words in message
    assert (memory == 7).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "sizeof(TkOptions)"),
        ({"threads": -1}, "`threads` is -1"),
        ({"device": 1}, "runs on the CPU"),
        ({"weights_file": b"weights.safetensors"}, "holds its own weights"),
    ],
)
def test_a_wrong_option(mixed, options, words):
    assert words in refusal(Handle, mixed, **options)[1]


def test_options_of_an_older_or_a_newer_header(mixed):
    assert Handle(mixed, size=8, threads=-1).model
    library, model, longer = Library(mixed), ctypes.c_void_p(), (ctypes.c_uint64 * 32)(256)
    assert library.functions.tk_create(longer, byref(model)) == 0
    library.functions.tk_destroy(model)
    longer[31] = 1
    assert library.functions.tk_create(longer, byref(model)) == Status.BAD_ARGUMENT and not model


def test_null_pointers_are_errors(mixed):
    model = Handle(mixed)
    functions = model.library.functions
    assert functions.tk_create(None, None) == functions.tk_reset(None) == Status.BAD_ARGUMENT
    assert functions.tk_run(None, None, 0, None, 0, None) == functions.tk_wait(None) != 0
    assert refusal(model.call, "tk_run", None, 2, None, 4, None)[0] == Status.BAD_INPUT
    assert refusal(model.call, "tk_set", None, None)[0] == Status.BAD_ARGUMENT


def test_each_kernel_is_reported_and_a_second_caller_is_refused(layers):
    seen = []

    def on_kernel(name, seconds):
        seen.append((name, seconds, refusal(entry.reset)[1]))

    entry = CEntry(Library(layers), on_kernel=on_kernel)
    entry.run([np.ones((4, 256), "float32")])
    assert sum("dense" in name for name, _, _ in seen) == 2
    assert all(0 < seconds < 60 and "in another call" in message for _, seconds, message in seen)


def test_state_is_kept_set_read_and_reset(stateful):
    model, none = Handle(stateful), [DLTensor()] * 2
    for start in (FIRST, FIRST + ROWS.sum(0)):
        y, old = map(values, model.run([tensor(IDS)], none))
        assert (y == ROWS + start).all() and (old == start).all()
    model.call("tk_set", b"total", byref(tensor(FIRST[::-1])))
    model.call("tk_get", b"total", byref(tensor(copy := np.zeros(4, "float32"))))
    assert (copy == FIRST[::-1]).all()
    model.call("tk_reset")
    assert (model.get(b"total") == FIRST).all()
    assert "is float32 [4], but" in refusal(model.call, "tk_set", b"total", byref(tensor(X)))[1]
    assert "no state or separate weight called 'ids'" in refusal(model.get, b"ids")[1]


def test_a_failed_call_leaves_the_state(stateful):
    model = Handle(stateful)
    status, message = refusal(model.run, [tensor(np.int64([1, 5000]))], [DLTensor()] * 2)
    assert status == Status.FAULT and "5000" in message
    assert refusal(model.run, [tensor(IDS)], [tensor(X), DLTensor()])[0] == Status.BAD_OUTPUT
    assert (model.get(b"total") == FIRST).all()


def weight_of(model):
    (weight,) = model.library.fields["signature"]["weights"]
    model.call("tk_get", name := weight["name"].encode(), byref(value := DLTensor()))
    return name, value


def test_models_share_a_weights_file_until_one_sets_its_own(stateful):
    first, second = Handle(stateful), Handle(stateful)
    name, value = weight_of(first)
    assert value.data == weight_of(second)[1].data
    second.call("tk_set", name, byref(tensor(2 * values(value))))
    for model, scale in ((first, 1), (second, 2)):
        assert (values(model.run([tensor(IDS)], [DLTensor()] * 2)[0]) == scale * ROWS + FIRST).all()
    status, message = refusal(
        Handle(stateful, weights_file=b"").run, [tensor(IDS)], [DLTensor()] * 2
    )
    assert status == Status.BAD_WEIGHTS and "has no value" in message


def test_the_weights_beside_a_renamed_or_linked_library(stateful, tmp_path):
    (tmp_path / "lib").mkdir()
    shutil.copy(stateful, tmp_path / "lib/net.so")
    (tmp_path / "link.so").symlink_to(tmp_path / "lib/net.so")
    assert "weights.safetensors cannot be read" in refusal(Handle, tmp_path / "link.so")[1]
    shutil.copy(stateful.with_name("weights.safetensors"), tmp_path / "lib/net.weights.safetensors")
    for path in ("link.so", "lib/net.so"):
        model = Handle(tmp_path / path)
        assert values(weight_of(model)[1]).max() == 4095
        del model


def test_weights_that_are_damaged_or_foreign_are_refused(stateful, tmp_path):
    data, path = stateful.with_name("weights.safetensors").read_bytes(), tmp_path / "weights"
    owner = read_manifest(stateful).recipe.library_id.encode()
    for content, words in [
        (data[:-1] + b"?", "is damaged"),
        (data[:-100], "is damaged"),
        (data.replace(b"data_offsets", b"data_offset_"), "is damaged"),
        (data.replace(owner, b"0" * 32), "prepared for another library"),
        (data[:20], "is not a weights file"),
        (b"\xff" * 64, "is not a weights file"),
        (b"", "is not a weights file"),
    ]:
        path.write_bytes(content)
        status, message = refusal(Handle, stateful, weights_file=os.fsencode(path))
        assert status == Status.BAD_WEIGHTS and words in message


def test_names_stay_text_in_the_tables(tmp_path):
    model = parse("named (float[n] x) => (float[n] y) { y = Neg(x) }")
    name = 'a"; \\ ??/\n%s%n é */'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    status, message = call_from_c(build(tmp_path / "out", model, "native"), [X])
    assert status == Status.BAD_INPUT and f"'{name}' is float32 [n]" in message
