"""Loads an exported library as a user would, and compares every output with the original's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from safetensors import safe_open
from tvm import relax

from tensorkiln.manifest import WEIGHTS_FILE, read_manifest
from tensorkiln.report import OutputCheck, Verification, VerificationRun
from tensorkiln_compiler.frontends.model import ImportedModel, Reference, Runner
from tensorkiln_compiler.request import FILES_FOLDER, Request
from tensorkiln_compiler.verify.compare import Tolerance, compare, tolerance_for
from tensorkiln_compiler.verify.inputs import (
    Sample,
    given_sample,
    other_sizes,
    seeded_sample,
    typical_sizes,
)
from tensorkiln_compiler.verify.stepwise import Stepwise

_NEARBY_RUNS = 6


@dataclass
class Expectation:
    sample: Sample
    outputs: list[np.ndarray]
    reference: Reference


def read_weights(library: Path) -> Iterator[np.ndarray]:
    """The separate weights of a build, if it has any, one at a time in the order of `main`."""
    path = library.parent / FILES_FOLDER / WEIGHTS_FILE
    if path.exists() and (signature := read_manifest(library).signature):
        for weight in signature.weights:
            # Opened anew for each, or every page that was read would stay in memory.
            with safe_open(path, framework="np") as file:
                yield file.get_tensor(weight.name)


def load_runner(library: Path, device: tvm.runtime.Device) -> Runner:
    main = relax.VirtualMachine(tvm.runtime.load_module(str(library)), device)["main"]
    weights = [tvm.runtime.tensor(array, device) for array in read_weights(library)]

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = main(*[tvm.runtime.tensor(array, device) for array in arrays], *weights)
        return [tensor.numpy() for tensor in ([result] if hasattr(result, "numpy") else result)]

    return run


def verify_library(
    library: Path,
    device: tvm.runtime.Device,
    model: ImportedModel,
    request: Request,
    stepwise: Stepwise | None = None,
) -> Verification:
    """Compares on the given or seeded inputs, and again with other sizes of the symbols."""
    rejections: list[str] = []
    expectations = expect(model, request, rejections)
    if not expectations:
        inputs = "the given inputs" if request.inputs else "seeded inputs"
        advice = "Give sample inputs that it accepts."
        if "NOT_IMPLEMENTED" in rejections[0]:
            advice = "If it was prepared for a GPU, upload the model from before it was optimized."
        reason = f"The original model does not run on {inputs}: {rejections[0]} {advice}"
        return Verification(status="not_run", reason=reason)

    tolerance = tolerance_for(model.traits, request.spec.precision)
    run = load_runner(library, device)
    result = Verification(status="passed")
    for expectation in expectations:
        sample = expectation.sample
        record = VerificationRun(inputs=sample.origin, dims=sample.dims)
        result.runs.append(record)
        try:
            outputs = run(sample.arrays)
        except (RuntimeError, ValueError, TypeError) as error:
            failure = f"the library stopped with an error: {_last_line(error)}"
        else:
            record.outputs = _judge(outputs, expectation, model, tolerance)
            if stepwise and not all(check.passed for check in record.outputs):
                record.outputs = stepwise.judge(sample.arrays, outputs, record.outputs)
            failures = [check for check in record.outputs if not check.passed]
            failure = "; ".join(f"output {check.name!r} {check.detail}" for check in failures[:3])
        if failure:
            sizes = ", ".join(f"{name} = {size}" for name, size in sample.dims.items())
            result.status = "failed"
            result.reason = f"On {sample.origin} inputs{sizes and f' with {sizes}'}, {failure}."
            break
    else:
        result.reason = _caveats(model, expectations, bool(stepwise and stepwise.used))
    result.reference = " and ".join(dict.fromkeys(each.reference.name for each in expectations))
    return result


def expect(model: ImportedModel, request: Request, rejections: list[str]) -> list[Expectation]:
    """Runs the original, at enough sizes to see each symbol take two."""
    given = given_sample(model.signature, request)
    sizes = given.dims if given else typical_sizes(model.signature)
    if given:
        first = _run_original(model, given, rejections)
    else:
        first = _first_accepted(model, [sizes, *other_sizes(model, sizes)], rejections)
    if first is None:
        return []
    expectations = [first]
    for candidate in other_sizes(model, first.sample.dims):
        unvaried = _unvaried(expectations)
        if any(candidate[name] != first.sample.dims[name] for name in unvaried):
            found = _first_accepted(model, [candidate], rejections, first.reference)
            expectations += [found] if found else []
    return expectations


def _first_accepted(
    model: ImportedModel,
    candidates: Iterable[dict[str, int]],
    rejections: list[str],
    reference: Reference | None = None,
) -> Expectation | None:
    for dims in candidates:
        found = _run_original(model, seeded_sample(model, dims), rejections, reference)
        if found is None or any(_has_nan(output) for output in found.outputs):
            gentle = seeded_sample(model, dims, gentle=True)
            found = _run_original(model, gentle, rejections, reference) or found
        if found:
            return found
    return None


def _has_nan(array: np.ndarray) -> bool:
    return bool((array != array).any())


def _run_original(
    model: ImportedModel, sample: Sample, rejections: list[str], only: Reference | None = None
) -> Expectation | None:
    for reference in [only] if only else [model.reference, *model.second_opinions]:
        try:
            return Expectation(sample, reference.run(sample.arrays), reference)
        except Exception as error:  # Each runtime has error classes of its own.
            rejections.append(f"{_last_line(error)} ({reference.name}).")
    return None


def _judge(
    outputs: list[np.ndarray], expectation: Expectation, model: ImportedModel, tolerance: Tolerance
) -> list[OutputCheck]:
    names = [tensor.name for tensor in model.signature.outputs]

    def against(wanted: list[np.ndarray], *nearby: list[np.ndarray]) -> list[OutputCheck]:
        return [
            compare(name, got, want, tolerance, others)
            for name, got, want, *others in zip(names, outputs, wanted, *nearby, strict=True)
        ]

    checks = against(expectation.outputs)
    if all(check.passed for check in checks):
        return checks
    for reference in model.second_opinions:
        if reference is not expectation.reference:
            other = _run_original(model, expectation.sample, [], reference)
            if other and all(check.passed for check in against(other.outputs)):
                expectation.reference = reference
                return against(other.outputs)
    lenient = against(expectation.outputs, *_nearby(expectation, model, tolerance))
    return [
        retry if retry.passed and not check.passed else check
        for check, retry in zip(checks, lenient, strict=True)
    ]


def _nearby(
    expectation: Expectation, model: ImportedModel, tolerance: Tolerance
) -> list[list[np.ndarray]]:
    """The reference's results with each real input moved by a few roundings."""
    arrays = expectation.sample.arrays
    if not any("float" in array.dtype.name for array in arrays):
        return []
    rng = np.random.default_rng(0)
    results = []
    for _ in range(_NEARBY_RUNS):
        moved = [
            np.asarray(
                array * (1 + 4 * tolerance.rounding * rng.uniform(-1, 1, array.shape)), array.dtype
            )
            if "float" in array.dtype.name
            else array
            for array in arrays
        ]
        found = _run_original(model, Sample(moved, {}, "seeded"), [], expectation.reference)
        results += [found.outputs] if found else []
    return results


def _unvaried(expectations: list[Expectation]) -> list[str]:
    first = expectations[0].sample.dims
    return [name for name in first if all(e.sample.dims[name] == first[name] for e in expectations)]


def _caveats(model: ImportedModel, expectations: list[Expectation], stepwise: bool) -> str | None:
    notes = []
    if stepwise:
        notes.append(
            "On some inputs, values on the edge between two integer steps round apart, and the "
            "outputs with them. There the library was compared from each quantizer to the next."
        )
    if unvaried := _unvaried(expectations):
        notes.append(
            f"Only one size of {', '.join(unvaried)} was compared: the original model ran at no "
            "other that was tried."
        )
    if model.traits.random:
        notes.append(
            "The model draws random numbers. The original was given the library's, so everything "
            "but the generator was compared."
        )
    return " ".join(notes) or None


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(lines[-3:])[-400:].rstrip(".")
