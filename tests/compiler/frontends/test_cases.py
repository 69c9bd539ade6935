"""Small models of the kinds that people report, each with its inputs and the right outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.compiler.frontends.models import TARGETS, verified

CASES = sorted((Path(__file__).parents[2] / "cases").iterdir())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_library_gives_the_expected_outputs(case, target, tmp_path):
    model = Path(shutil.copy(next(case.glob("model.*")), tmp_path))
    inputs = list(np.load(case / "inputs.npz").values())
    _, run = verified(model, inputs, target)
    tolerance = (2e-2, 2e-2) if "fp16" in case.name or "int8" in case.name else (1e-3, 1e-4)
    for got, want in zip(run(*inputs), np.load(case / "expected.npz").values(), strict=True):
        np.testing.assert_allclose(got, want, *tolerance, strict=True)
    for other in sorted(case.glob("other_*.npz")):
        settings, arrays = (
            json.loads((case / "case.json").read_text()),
            list(np.load(other).values()),
        )
        given, wanted = arrays[: len(inputs)], arrays[len(inputs) :]
        if other.stem in settings.get("must_raise", []):
            with pytest.raises(RuntimeError, match=settings["message"]):
                run(*given)
            continue
        for got, want in zip(run(*given), wanted, strict=True):
            np.testing.assert_allclose(got, want, *tolerance, strict=True)
