"""The operator tests that come with the onnx package, as models to compile."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import tensorkiln

# Repeats of other tests, training, chance, and operators that are not on numeric tensors.
_SKIPPED = ("_expanded", "training", "adam", "adagrad", "momentum", "bernoulli", "random",
            "ai_onnx_ml", "image_decoder")  # fmt: skip


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list

    @property
    def operators(self):
        # Not at the top: the processes that run libraries are to have only what a user has.
        from tensorkiln_compiler.frontends.onnx.file import operator_name

        return sorted({operator_name(node) for node in self.model.graph.node})


def _is_numeric(value):
    element = value.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element) if element else np.dtype(object)
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]


def _case(test):
    """Axes, sizes and other small settings become constants, as they are in exported models."""
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    given, expected = map(_arrays, test.data_sets[0])
    inputs = dict(zip([value.name for value in model.graph.input], given, strict=False))
    for name, array in list(inputs.items())[1:]:
        is_list = array.dtype == np.int64 or name in ("scales", "roi")
        if array.size <= (8 if is_list and array.ndim == 1 else 1):
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    return Case(test.name.removeprefix("test_"), model, inputs, expected)


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    return [
        _case(test)
        for test in sorted(tests, key=lambda test: test.name)
        if not any(word in test.name for word in _SKIPPED)
        and all(map(_is_numeric, [*test.model.graph.input, *test.model.graph.output]))
    ]


def outcome_of(error):
    """A library that the verifier stopped was wrong all the same."""
    if error.code == "verification_failed":
        return "wrong"
    return "crashed" if error.status >= 500 else "refused"


def judge(case, client, folder, target="native"):
    """Gives "passed", "refused", "crashed" or "wrong", and the reason."""
    np.savez(folder / "inputs.npz", **case.inputs)
    job = client.wait(client.submit(case.model, target, inputs=folder / "inputs.npz"))
    if job.error:
        return outcome_of(job.error), f"{job.error.code}: {job.error.detail}"
    library = tensorkiln.load(client.download(job, folder / "model.so"))
    outputs = library.run(case.inputs).values()
    half = any(array.dtype == np.float16 for array in case.expected)
    for got, want in zip(outputs, case.expected, strict=True):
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
