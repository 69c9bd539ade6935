"""The operator tests that come with the onnx package, as models to compile."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import tensorkiln

# Repeats of other tests, training, chance, and operators that are not on numeric tensors.
_SKIPPED = ("_expanded", "training", "adam", "adagrad", "momentum", "bernoulli", "random",
            "image_decoder")  # fmt: skip


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list
    # Of the sequences and optionals among the inputs, which the tests often leave out.
    shapes: dict

    @property
    def operators(self):
        # Not at the top: the processes that run libraries are to have only what a user has.
        from tensorkiln_compiler.frontends.onnx.file import operator_name

        return sorted({operator_name(node) for node in self.model.graph.node})


def _is_numeric(value):
    """A tensor of numbers, or a sequence or an optional of such."""
    kind = value.type
    while (container := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, container).elem_type
    element = kind.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element) if element else np.dtype(object)
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def _array(value):
    if isinstance(value, list):
        return list(map(_array, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _can_be_given(test):
    """A library takes a sequence as one stacked tensor."""
    sequences = [value for value in _array(list(test.data_sets[0][0])) if isinstance(value, list)]
    return all(len({item.shape for item in items}) == 1 for items in sequences)


def _case(test):
    """Axes, sizes and other small settings become constants, as they are in exported models."""
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    given, expected = (_array(list(values)) for values in test.data_sets[0])
    inputs = dict(zip([value.name for value in model.graph.input], given, strict=False))
    plain = {value.name for value in model.graph.input if value.type.HasField("tensor_type")}
    inputs = {name: np.asarray(value) for name, value in inputs.items() if value is not None}
    shapes = {name: list(array.shape) for name, array in inputs.items() if name not in plain}
    for name, array in [each for each in list(inputs.items())[1:] if each[0] in plain]:
        is_list = array.dtype == np.int64 or name in ("scales", "roi")
        if array.size <= (8 if is_list and array.ndim == 1 else 1):
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    return Case(test.name.removeprefix("test_"), model, inputs, expected, shapes)


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    return [
        _case(test)
        for test in sorted(tests, key=lambda test: test.name)
        if not any(word in test.name for word in _SKIPPED)
        and all(map(_is_numeric, [*test.model.graph.input, *test.model.graph.output]))
        and _can_be_given(test)
    ]


def outcome_of(error):
    """A library that the verifier stopped was wrong all the same."""
    if error.code == "verification_failed":
        return "wrong"
    return "crashed" if error.status >= 500 else "refused"


def judge(case, client, folder, target="native"):
    """Gives "passed", "refused", "crashed" or "wrong", and the reason."""
    np.savez(folder / "inputs.npz", **case.inputs)
    spec = {"target": target, "shapes": case.shapes}
    job = client.wait(client.submit(case.model, spec, inputs=folder / "inputs.npz"))
    if job.error:
        return outcome_of(job.error), f"{job.error.code}: {job.error.detail}"
    library = tensorkiln.load(client.download(job, folder / "model.so"))
    outputs, pairs = library.run(case.inputs), []
    for declared, want in zip(case.model.graph.output, case.expected, strict=True):
        if isinstance(want, list) and declared.name not in outputs:
            pairs += [(outputs.pop(f"{declared.name}.{i}", None), x) for i, x in enumerate(want)]
        elif want is not None or outputs.get(declared.name) is not None:
            pairs.append((outputs.pop(declared.name, None), np.asarray(want)))
    if surplus := [name for name, value in outputs.items() if value is not None]:
        return "wrong", f"outputs that the test does not have: {surplus}"
    half = any(want.dtype == np.float16 for _, want in pairs)
    for got, want in pairs:
        try:
            if want.dtype.kind == "f":
                np.testing.assert_allclose(
                    got, want, *((1e-2, 1e-3) if half else (1e-3, 1e-5)), strict=True
                )
            else:
                np.testing.assert_array_equal(got, want, strict=True)
        except AssertionError as error:
            return "wrong", " ".join(str(error).split())[:300]
    return "passed", ""
