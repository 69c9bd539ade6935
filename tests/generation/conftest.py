import pytest

import tensorkiln
from tests.generation.models import built, causal_lm, exported


@pytest.fixture(scope="session")
def llama():
    return causal_lm("llama")


@pytest.fixture(scope="session")
def llama_file(llama, tmp_path_factory):
    return exported(llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama_library(llama_file):
    return built(llama_file)[1]


@pytest.fixture
def model(llama_library):
    with tensorkiln.load(llama_library) as loaded:
        yield loaded
