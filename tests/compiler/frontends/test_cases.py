"""Small models of the kinds that people report, each with its inputs and the right outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tensorkiln import KilnError
from tests.compiler.entry.comparing import OtherEntries
from tests.compiler.frontends.models import TARGETS, loaded

CASES = sorted((Path(__file__).parents[2] / "cases").iterdir())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_library_gives_the_expected_outputs(case, target, tmp_path):
    model = Path(shutil.copy(next(case.glob("model.*")), tmp_path))
    inputs = list(np.load(case / "inputs.npz").values())
    path = case / "case.json"
    settings = json.loads(path.read_text()) if path.exists() else {}
    _, library = loaded(model, inputs, target, **settings.get("spec", {}))
    entries = OtherEntries(next(tmp_path.glob("*/model.so")), library)
    rtol, atol = (2e-2, 2e-2) if "fp16" in case.name or "int8" in case.name else (1e-3, 1e-4)
    calls = {"sample": [*inputs, *np.load(case / "expected.npz").values()]}
    calls |= {path.stem: list(np.load(path).values()) for path in sorted(case.glob("other_*.npz"))}
    for name, arrays in calls.items():
        given = dict(zip([each.name for each in library.signature.inputs], arrays, strict=False))
        if name in settings.get("must_raise", []):
            with pytest.raises(KilnError, match=settings["message"]):
                library.run(given)
            entries.check_refuse(given, settings["message"])
            continue
        results = list(library.run(given).values())
        entries.check_agree(given, results)
        for got, want in zip(results, arrays[len(inputs) :], strict=True):
            np.testing.assert_allclose(
                got, want, settings.get("rtol", rtol), settings.get("atol", atol), strict=True
            )
