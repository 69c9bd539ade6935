"""Runs the commands of the docs, and checks the flags and links of those that cannot run here."""

import re
import shlex
import shutil
import sys

import pytest

from tensorkiln.cli import build_parser
from tensorkiln.contract.manifest_file import HEADER
from tests.end_to_end.pages import MANUAL, blocks
from tests.workspace import REPOSITORY, Workspace

PAGES = [*MANUAL, REPOSITORY / "CONTRIBUTING.md"]
# A block with one of these needs a GPU, Docker, Triton, another machine or a new environment.
ELSEWHERE = re.compile(
    r"--target cuda |make bench|-m benchmarks|docker compose|tensorkiln worker|pip install"
    r"|tritonserver |/v2/models/"
)
# What a page takes the reader to have already.
GIVEN = {
    "README": "import numpy; inputs = [numpy.ones((2, 8), 'float32')]\n",
    "models": """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()
model, x = Model(), torch.ones(2, 8)
""",
    "deploying": """
import numpy, tvm, tensorkiln, safetensors.numpy as files, types
from tvm import relax
x, device = numpy.ones((2, 8), "float32"), tvm.cpu()
numpy.savez("x.npz", x=x)
state = {"weight": numpy.ones((8, 16), "float32"), "bias": numpy.ones(16, "float32")}
files.save_file(state, "retrained.safetensors")
module = types.SimpleNamespace(state_dict=lambda: state)
stored = files.load_file("weights.safetensors")
names = [each.name for each in tensorkiln.load("model.so").signature.weights]
inputs, separate_weights = [tvm.runtime.tensor(x)], [tvm.runtime.tensor(stored[n]) for n in names]
""",
}


def runs_here(language, text):
    return language in ("sh", "python") and not ELSEWHERE.search(text)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * (page.stem == "generation"))
        for page in MANUAL
        if any(runs_here(kind, text) for kind, _, text in blocks(page))
    ],
    ids=lambda page: page.name,
)
def test_a_page_works_from_top_to_bottom(service, tmp_path, page):
    user = Workspace(tmp_path, service)
    user.variables["TENSORKILN_DATA_DIR"] = str(tmp_path / "data")  # For the tokens made here.
    user.write_model(840, rows="batch")
    if page.stem in ("README", "deploying"):
        user.run("tensorkiln", "compile", "model.onnx", "--target=native", "--weights=separate")
    shutil.copy(HEADER, tmp_path)  # As in a bundle.
    printed = None
    for language, file, text in blocks(page):
        text = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", service.url, text)
        if file:
            (tmp_path / file).write_text(text)
        elif runs_here(language, text):
            runner = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable]
            given = GIVEN.get(page.stem, "") * (language == "python")
            printed = user.run(*runner, "-c", given + text)
        elif language == "output":
            assert printed == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_such_flags_and_every_link_a_file(page):
    for language, _, text in blocks(page):
        lines = text.replace("\\\n", " ") if language == "sh" else ""
        for line in re.findall(r"^(?:\S*/)?tensorkiln (.*)", lines, re.M):
            words = shlex.split(re.split(r" [|>&]", re.sub(r" \[(\S+)\]", r" \1", line))[0], True)
            assert build_parser().parse_args([w.replace("records.jsonl", "-") for w in words]).run
    for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_that_a_page_names_exists(page, source_paths):
    """A page may leave out the folders that a path starts with."""
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    named = re.findall(r"`(\w[\w./-]*(?:/|\.(?:py|c|h|cu|cuh)))`", text)
    unknown = {name for name in named if not any(p.endswith(f"/{name}") for p in source_paths)}
    assert unknown <= {"example.py", "example.c", "check.h"}  # They are files of the bundle.


@pytest.fixture(scope="module")
def source_paths():
    folders = ("benchmarks", "client", "examples", "scripts", "service", "tests", "worker")
    files = [path for name in folders for path in (REPOSITORY / name).rglob("*.*")]
    files = [path for path in files if "__pycache__" not in path.parts]
    return {*map(str, files), *(f"{folder}/" for path in files for folder in path.parents)}
