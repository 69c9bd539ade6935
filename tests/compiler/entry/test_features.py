from pathlib import Path

import pytest

from tensorkiln.targets import cpu_features
from tensorkiln.targets.draft import tvm_facts
from tensorkiln_compiler.packaging.entry.features import FEATURES, given_to_llvm

# Every CPU has these, or they only tune, or LLVM uses them only where source asks by name.
HARMLESS = set(Path(__file__).with_name("harmless_features.txt").read_text().split())


@pytest.mark.parametrize("arch", FEATURES)
def test_each_feature_of_each_cpu_that_llvm_knows_is_checked_or_harmless(arch):
    """It fails with a newer LLVM, until its new features are put in one list or the other."""
    family = {"kind": "llvm", "mtriple": f"{arch}-linux-gnu"}
    known = set().union(*(given_to_llvm(family | {"mcpu": name}) for name in tvm_facts()[arch]))
    assert known - HARMLESS - FEATURES[arch].keys() == set()
    assert cpu_features.FEATURES[arch].keys() <= FEATURES[arch].keys()
