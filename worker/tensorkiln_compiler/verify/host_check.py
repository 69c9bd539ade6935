"""Keeps one of verification's comparisons, for a host to repeat: see `contract/check_file.py`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln.contract.check_file import OUTLIER, Entry, Role, pack, root_mean_square
from tensorkiln.contract.protocol import CHECK
from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln_compiler.request import FILES_FOLDER
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.verify.compare import Tolerance, is_real, least_limit, scale_of
from tensorkiln_compiler.verify.comparison import Comparison, Mismatch, Witness

# Another host sums in another order, and may be this many times as far off as this one was.
_HEADROOM = 4
# It cannot ask the original how far rounding moves it, so gets this share of what that may allow.
_UNPROVEN = 0.1


def write_check(context: Context, comparison: Comparison) -> None:
    """Writes none if no small seeded run matched, or if the bounds would let anything pass."""
    witness = comparison.witness or _seeded_witness(context, comparison)
    if witness is None:
        return
    signature, entries = comparison.model.signature, []
    # A language model's witness is its first prompt, which reads nothing that was in the cache.
    cached = signature.kv_cache.tensors if signature.kv_cache else ()
    for info, array in zip(signature.inputs, witness.inputs, strict=True):
        role = Role.STATE if info.name in signature.state else Role.INPUT
        entries += [] if info.name in cached else [Entry(role, info.name, array)]
    state = {output: name for name, output in signature.state.items()}
    for info, got, want in zip(signature.outputs, witness.got, witness.wanted, strict=True):
        if state.get(info.name) in cached:
            continue
        role = Role.NEXT_STATE if info.name in state else Role.OUTPUT
        plain = Entry(role, state.get(info.name, info.name), want.reshape(got.shape))
        if (bounded := _with_bounds(plain, got, comparison.tolerance)) is None:
            return
        entries.append(bounded)
    path = context.request.folder / FILES_FOLDER / CHECK
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(pack(REFERENCE_KEY, entries))


def _seeded_witness(context: Context, done: Comparison) -> Witness | None:
    """A user's own inputs stay out of a bundle. Made-up ones could keep a loop from ending."""
    if any(sample.origin == "seeded" for sample, _ in done.matched):
        return None
    if context.report.depends_on_data():
        return None
    comparison = Comparison(done.model, done.run, done.tolerance, done.stepwise)
    with suppress(Mismatch):
        comparison.at(done.matched[0][0].dims)
    return comparison.witness


def _with_bounds(entry: Entry, got: np.ndarray, tolerance: Tolerance) -> Entry | None:
    want, limit = entry.array, 0.0
    if is_real(want):
        entry = replace(entry, scale=scale_of(want))
        limit = max(least_limit(tolerance, want.dtype), _UNPROVEN * tolerance.ceiling)
    errors = entry.errors(got)
    far = errors > OUTLIER * tolerance.ceiling
    seen = max(root_mean_square(errors[~far]), errors[~far].max(initial=0) / OUTLIER)
    spare = 2 * int(far.sum())
    if not is_real(want) and tolerance.rounding.scope != "all":  # Half precision makes many ties.
        spare += want.size // 100
    if spare > want.size / 4 or seen > tolerance.ceiling:
        return None
    return replace(entry, spare=spare, limit=max(limit, _HEADROOM * float(seen)))
