"""One precision for each kind of model. `make detector` tries them all."""

import pytest

from tests.compiler.frontends.models import TARGETS
from tests.detector.planting import Planted


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "precision"),
    [("cnn", "float16"), ("encoder", "bf16"), ("decoder", "fp16"), ("quantized", "float32")],
)
def test_each_planted_fault_is_caught_and_none_is_found_without(tmp_path, name, precision, target):
    planted = Planted(tmp_path, name, precision, target)
    honest = planted.verify({})
    assert honest.status == "passed", honest.reason
    statuses = {name: planted.verify(fault).status for name, fault in planted.faults.items()}
    assert statuses == dict.fromkeys(statuses, "failed")
    assert len(statuses) == (7 if name.endswith("coder") else 6)
