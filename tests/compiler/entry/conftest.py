import shutil

import numpy as np
import pytest

from tests.compiler.codegen.models import build, parse
from tests.compiler.entry.models import LAYERS, running_total


@pytest.fixture(scope="session")
def layers(tmp_path_factory):
    """Two products that use threads, of any number of rows of 256."""
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((256, 256), "float32") / 16 for name in ("a", "b")}
    return build(tmp_path_factory.mktemp("layers") / "out", parse(LAYERS, **weights), "native")


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    library = running_total(folder)
    shutil.copy(next(library.parent.glob("*/weights.safetensors")), library.parent)
    return library
