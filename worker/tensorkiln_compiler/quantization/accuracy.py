"""How far a build is from the float original, on the samples that are held out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorkiln.contract.report import OutputAccuracy
from tensorkiln.contract.spec import Accuracy
from tensorkiln_compiler.frontends.model import ImportedModel, Runner
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.quantization.network import run_original
from tensorkiln_compiler.quantization.samples import Call, Samples

# Beyond this, the original's outputs are computed again for each comparison.
_KEPT_BYTES = 1 << 30
# A report cannot hold infinity. This stands for outputs that are not finite, or of other shapes.
_FARTHEST = 1e30


class HeldOut:
    def __init__(self, model: ImportedModel, samples: Samples) -> None:
        self._model, self._samples = model, samples
        self._wanted: list[list[np.ndarray]] = []
        self._bytes = 0

    def measure(self, run: Runner, most_calls: int | None = None) -> list[OutputAccuracy]:
        tallies = [_Tally(tensor.name) for tensor in self._model.signature.outputs]
        for call, wanted in self._calls(most_calls):
            for tally, got, want in zip(tallies, run(call.arrays), wanted, strict=True):
                tally.add(got, want, call)
        state = self._model.signature.state.values()
        return [tally.result() for tally in tallies if tally.name not in state]

    def _calls(self, most: int | None) -> Iterator[tuple[Call, list[np.ndarray]]]:
        for number, call in enumerate(self._samples.held_out()):
            if number == most:
                return
            if number < len(self._wanted):
                yield call, self._wanted[number]
                continue
            wanted = run_original(self._model.float_reference.run, call)
            self._bytes += sum(array.nbytes for array in wanted)
            if self._bytes <= _KEPT_BYTES:
                self._wanted.append(wanted)
            yield call, wanted


def achieved(outputs: list[OutputAccuracy], guard: Accuracy) -> float:
    """`top1` is of the first output. The others are of the worst real one, or else of any."""
    if not outputs:
        return float(guard.metric != "relative_l2")
    if guard.metric == "top1":
        return outputs[0].top1
    judged = [each for each in outputs if each.is_real] or outputs
    return float(max((getattr(each, guard.metric) for each in judged), key=guard.error))


@dataclass
class _Tally:
    name: str
    is_real: bool = True
    error: float = 0
    energy: float = 0
    cosines: float = 0
    samples: int = 0
    same: int = 0
    rows: int = 0

    def add(self, got: np.ndarray, want: np.ndarray, call: Call) -> None:
        self.is_real = is_float(want.dtype)
        if got.size != want.size:
            self.error, self.samples, self.rows = np.inf, self.samples + 1, self.rows + 1
            return
        if not want.size:
            return
        ours, theirs = (np.atleast_1d(x.reshape(want.shape)).astype(float) for x in (got, want))
        count = call.samples if len(theirs) == call.batch else 1
        if len(theirs) == call.batch:
            ours, theirs = ours[:count], theirs[:count]
        if self.is_real:
            same = (ours.argmax(-1) == theirs.argmax(-1)) & ~np.isnan(ours).any(-1)
        else:
            same = ours == theirs
        self.same, self.rows = self.same + int(np.sum(same)), self.rows + np.size(same)
        # Where the original itself has no number, there is nothing to be near to.
        known = np.isfinite(theirs)
        ours, theirs = (np.where(known, x, 0).reshape(count, -1) for x in (ours, theirs))
        with np.errstate(all="ignore"):
            self.error += np.square(ours - theirs).sum()
            self.energy += np.square(theirs).sum()
            norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            cosines = np.where((ours == theirs).all(1), 1, (ours * theirs).sum(1) / norms)
        self.cosines += np.nan_to_num(cosines, posinf=0, neginf=0).sum()
        self.samples += count

    def result(self) -> OutputAccuracy:
        distance = float(np.sqrt(self.error / (self.energy or 1)))
        return OutputAccuracy(
            name=self.name,
            is_real=self.is_real,
            cosine=min(self.cosines / self.samples, 1) if self.samples else 1,
            top1=self.same / self.rows if self.rows else 1,
            relative_l2=distance if distance < _FARTHEST else _FARTHEST,
        )
