"""Runs a library and the original model on one set of inputs after another."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensorkiln.contract.report import OutputCheck, VerificationRun
from tensorkiln_compiler.frontends.model import ImportedModel, Reference, Runner, TracedModel
from tensorkiln_compiler.frontends.samples import Sample
from tensorkiln_compiler.verify.compare import Tolerance, compare, is_real
from tensorkiln_compiler.verify.evidence import Judge
from tensorkiln_compiler.verify.inputs import example_sample, seeded_sample
from tensorkiln_compiler.verify.rounded_weights import Loss, measure_loss
from tensorkiln_compiler.verify.stepwise import Stepwise

_log = logging.getLogger(__name__)
_MOST_WITNESS_BYTES = 16 << 20


@dataclass
class Expectation:
    sample: Sample
    outputs: list[np.ndarray]
    reference: Reference

    def holds(self, test: Callable[[np.ndarray], np.ndarray]) -> set[int]:
        """The places of the real outputs that have such a value."""
        with np.errstate(invalid="ignore"):
            return {i for i, out in enumerate(self.outputs) if is_real(out) and test(out).any()}


@dataclass
class Witness:
    """A run on seeded inputs that matched, and is small enough for a bundle."""

    inputs: list[np.ndarray]
    got: list[np.ndarray]
    wanted: list[np.ndarray]


@dataclass
class Mismatch(Exception):
    sample: Sample
    record: VerificationRun
    finding: str


@dataclass
class Comparison:
    """Its methods raise `Mismatch`."""

    model: ImportedModel
    run: Runner
    tolerance: Tolerance
    stepwise: Stepwise | None = None
    matched: list[tuple[Sample, VerificationRun]] = field(default_factory=list)
    # Mismatches on seeded inputs that make some of the original's values, named here, not finite.
    doubtful: list[tuple[Mismatch, set[str]]] = field(default_factory=list)
    # Why the original did not run, and the sizes at which only the library did not.
    rejections: list[str] = field(default_factory=list)
    refusals: list[Mismatch] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)
    # By their places: the outputs that had a NaN, and the one value of those that had no other.
    with_nan: set[int] = field(default_factory=set)
    constants: dict[int, object] = field(default_factory=dict)
    witness: Witness | None = None
    # With rounded weights, what they cost: on the first given inputs, or else on the first of all.
    loss: Loss | None = None

    def on(self, sample: Sample) -> bool:
        """Compares on these very inputs. False if the original rejects them."""
        expectation = self._expect(sample)
        return expectation is not None and self.against(expectation)

    def at(self, sizes: dict[str, int], edge: bool = False) -> bool:
        """Compares on made-up inputs of these sizes. False if none suit the original."""
        for expectation in self.expectations(sizes):
            if not expectation.holds(np.isnan) <= self.with_nan:
                continue
            # A window that does not fit leaves some runtimes with no result, and no error.
            if edge and all(sizes.values()) and not any(o.size for o in expectation.outputs):
                return False
            refused = len(self.refusals)
            if self.against(expectation, edge) or len(self.refusals) > refused:
                return len(self.refusals) == refused
        return False

    def expectations(self, sizes: dict[str, int]) -> Iterator[Expectation]:
        """For each kind of made-up inputs that the original runs on. Finite results come first."""
        later = []
        for sample in self._samples(sizes):
            if expectation := self._expect(sample):
                if expectation.holds(_is_undefined):
                    later.append(expectation)
                else:
                    yield expectation
        yield from later

    def _samples(self, sizes: dict[str, int]) -> Iterator[Sample]:
        yield seeded_sample(self.model, sizes)
        yield seeded_sample(self.model, sizes, gentle=True)
        if example := example_sample(self.model, sizes):
            yield Sample(example.arrays, example.dims, "seeded")

    def _expect(self, sample: Sample, only: Sequence[Reference] = ()) -> Expectation | None:
        # A runtime that has run the model is trusted when it rejects other inputs.
        everyone = [self.model.reference, *self.model.second_opinions]
        for reference in only or self.references[:1] or everyone:
            try:
                return Expectation(sample, reference.run(sample.arrays), reference)
            except Exception as error:  # Each runtime has error classes of its own.
                self.rejections.append(f"{_last_line(error)} ({reference.name}).")
        return None

    def against(self, expectation: Expectation, edge: bool = False) -> bool:
        """False if the inputs turn out to prove nothing."""
        sample = expectation.sample
        self._note(expectation.reference)
        record = VerificationRun(
            inputs="seeded" if sample.origin == "seeded" else "given",
            example=sample.origin == "example",
            dims=sample.dims,
        )
        try:
            outputs = returned = self.run(sample.arrays)
        except (RuntimeError, ValueError, TypeError) as error:
            finding = f"the library stopped with an error: {_last_line(error)}"
            if edge:
                self.refusals.append(Mismatch(sample, record, finding))
                return False
        else:
            outputs = list(map(self._as_returned, self._names, outputs, expectation.outputs))
            if edge:
                outputs = list(map(_squeezed_like, outputs, expectation.outputs))
            if holds_nan(sample):
                outputs = list(map(_without_further_nan, outputs, expectation.outputs))
            record.outputs = self._judge(outputs, expectation)
            failures = [check for check in record.outputs if not check.passed]
            finding = "; ".join(f"output {check.name!r} {check.detail}" for check in failures[:3])
        if not finding:
            self._keep(expectation, record)
            self._keep_witness(expectation, returned)
            if self.model.unrounded and not (self.loss and self.loss.outranks(sample)):
                self.loss = measure_loss(self.model, sample, outputs) or self.loss
            return True
        mismatch = Mismatch(sample, record, finding)
        if sample.origin != "seeded" or not (nodes := self._not_finite(sample)):
            raise mismatch
        self.doubtful.append((mismatch, nodes))
        if self.matched:
            self.settle()
        return False

    @property
    def _names(self) -> list[str]:
        return [tensor.name for tensor in self.model.signature.outputs]

    def _as_returned(self, name: str, got: np.ndarray, want: np.ndarray) -> np.ndarray:
        """An absent output, and a sequence of no items, is an empty vector in the original's."""
        shape = self.model.signature.returned_shape(name, got.shape)
        is_nothing = shape is None or (want.shape == (0,) and not got.size)
        return got.reshape(0 if is_nothing else shape)

    def settle(self) -> None:
        """A doubtful mismatch stands, unless the library matched where those values were finite."""
        if self.doubtful:
            usual = {node for sample, _ in self.matched for node in self._not_finite(sample)}
            for mismatch, nodes in self.doubtful:
                if not self.matched or nodes <= usual:
                    raise mismatch

    def _note(self, reference: Reference) -> None:
        if not any(reference is known for known in self.references):
            self.references.append(reference)

    def _keep(self, expectation: Expectation, record: VerificationRun) -> None:
        values = {i: out.flat[0] for i, out in enumerate(expectation.outputs) if out.size}
        self.constants = {
            place: value
            for place, value in (self.constants if self.matched else values).items()
            if (expectation.outputs[place] == value).all()
        }
        self.with_nan |= expectation.holds(np.isnan)
        self.matched.append((expectation.sample, record))

    def _keep_witness(self, expectation: Expectation, got: list[np.ndarray]) -> None:
        inputs, wanted = expectation.sample.arrays, expectation.outputs
        signature = self.model.signature
        cached = signature.kv_cache.tensors if signature.kv_cache else ()
        pairs = zip(signature.inputs, inputs, strict=True)
        stored = [array for tensor, array in pairs if tensor.name not in cached]
        is_small = sum(array.nbytes for array in (*stored, *got)) <= _MOST_WITNESS_BYTES
        is_plain = [(x.size, x.dtype) for x in got] == [(x.size, x.dtype) for x in wanted]
        is_made_up = expectation.sample.origin == "seeded"
        if cached and len(self.matched) > 1:  # A later step depends on the cache.
            return
        if not self.witness and is_made_up and is_small and is_plain and any(x.size for x in got):
            self.witness = Witness(inputs, got, wanted)

    def _judge(self, outputs: list[np.ndarray], expectation: Expectation) -> list[OutputCheck]:
        names = self._names
        inputs, wanted = expectation.sample.arrays, expectation.outputs
        if self.stepwise:
            triples = zip(names, outputs, wanted, strict=True)
            checks = [compare(*triple, self.tolerance) for triple in triples]
            if _all_passed(checks):
                return checks
            # Whole steps move the original so far that its movement would excuse a real fault.
            if stepped := self.stepwise.judge(inputs, outputs, checks):
                if _all_passed(stepped):
                    return stepped
                return self._second_opinion(outputs, expectation, None) or stepped
        judge = Judge(expectation.reference, inputs, wanted, self.tolerance)
        pairs = enumerate(zip(names, outputs, strict=True))
        checks = [judge.check(place, name, got) for place, (name, got) in pairs]
        if _all_passed(checks):
            return checks
        return self._second_opinion(outputs, expectation, judge) or checks

    def _second_opinion(
        self, outputs: list[np.ndarray], expectation: Expectation, judge: Judge | None
    ) -> list[OutputCheck] | None:
        names = self._names
        for reference in self.model.second_opinions:
            if reference is expectation.reference:
                continue
            if other := self._expect(expectation.sample, [reference]):
                checks = [
                    judge.check(place, *triple) if judge else compare(*triple, self.tolerance)
                    for place, triple in enumerate(zip(names, outputs, other.outputs, strict=True))
                ]
                if _all_passed(checks):
                    self._note(reference)
                    return checks
        return None

    @cached_property
    def _trace(self) -> TracedModel:
        assert self.model.trace is not None
        return self.model.trace(True)

    def _not_finite(self, sample: Sample) -> set[str]:
        """The original's nodes with NaN or plus infinity. Minus infinity is how masks are spelt."""
        if self.model.trace is None:
            return set()
        try:
            _, values = traced_reference(self._trace, sample)
        except Exception:
            _log.exception("The values of the original's nodes could not be read")
            return set()
        pairs = zip(self._trace.nodes, values, strict=True)
        return {node for node, value in pairs if is_real(value) and _is_undefined(value).any()}


def traced_reference(trace: TracedModel, sample: Sample) -> tuple[Reference, list[np.ndarray]]:
    """The first runtime that can give the values of the nodes, and those values."""
    *preferred, last = trace.references
    for reference in preferred:
        try:
            return reference, reference.run(sample.arrays)
        except Exception as error:
            _log.info("%s cannot give the nodes' values: %s", reference.name, error)
    return last, last.run(sample.arrays)


def _is_undefined(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return ~(array < np.inf)


def _all_passed(checks: Sequence[OutputCheck]) -> bool:
    return all(check.passed for check in checks)


def holds_nan(sample: Sample) -> bool:
    return any(is_real(array) and np.isnan(array).any() for array in sample.arrays)


def _without_further_nan(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """ONNX Runtime's maxima may drop a NaN of the inputs, which a library passes on."""
    is_alike = (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.where(got == got, got, want) if is_alike else got


def _squeezed_like(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """PyTorch's `squeeze` drops any axis of size 1, but an export's ranks are fixed."""
    is_same = got.ndim > want.ndim and got.squeeze().shape == want.squeeze().shape
    return got.reshape(want.shape) if is_same else got


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(lines[-3:])[-400:].rstrip(".")
