"""A name from a model or a file stays text, in the terminal and in the bundle."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from tensorkiln.cli import main
from tests.client.bundles import run_example
from tests.service.driver import record
from tests.tiny_models import linear, unsupported

NAME = 'a\x1b[2J\x9b31m\u202e\x7f"\\\nForged line <b>*x*</b>'
FILE = "<img src=x onerror=alert(1)> ![a](b) `c` &amp;.onnx"


def is_plain(text):
    lines = text.split("\n")
    return all(line.isprintable() and not line.startswith("Forged") for line in lines)


@pytest.fixture(scope="module")
def build(service, tmp_path_factory):
    model = onnx.load_from_string(linear(seed=1202, rows=f"n{NAME}").model)
    node = model.graph.node[0]
    model.graph.input[0].name = node.input[0] = f"x{NAME}"
    model.graph.output[0].name = node.output[0] = node.name = f"y{NAME}"
    model.graph.initializer[0].name = node.input[1] = f"w{NAME}"
    output = tmp_path_factory.mktemp("text") / "model.so"
    spec, labels = {"target": "native", "weights": "separate"}, {"note": "\x9b31m"}
    return service.compile(model, spec, output=output, name=FILE, labels=labels)


def test_no_command_prints_a_control_character(service, build, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_SERVER", service.url)
    np.savez("other.npz", other=np.ones(1))
    Path("bad.onnx").write_bytes(unsupported(NAME))
    stored = record(target="text/only", name=NAME)
    service.http.post("/v1/tuning", json=[stored.model_dump()]).raise_for_status()
    library, job = str(build.library), build.job.id
    commands = [
        ["inspect", library],
        ["inspect", library, "--json"],
        ["run", library],
        ["run", library, "--inputs", "other.npz"],
        ["run", library, "--dim", "absent=1"],
        ["run", library, "--weights", "other.npz"],
        ["run", library, NAME],
        ["weights", library, str(build.library.with_name("weights.safetensors")), "-o", NAME],
        ["report", job, "--json"],
        ["jobs"],
        ["tuning", "list", "--target", stored.target],
        ["tuning", "export", "--target", stored.target],
        ["compile", "bad.onnx", "--target", "native", "--sarif", "bad.sarif"],
    ]
    for command in commands:
        try:
            main(command)
        except SystemExit as refusal:
            assert refusal.code == 2
        printed = "".join(capsys.readouterr())
        assert is_plain(printed) and "31m" in printed, command
    service.http.delete("/v1/tuning", params={"target": stored.target}).raise_for_status()
    assert main(["report", job, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["signature"]["inputs"][0]["name"] == f"x{NAME}"


def test_the_bundle_shows_names_as_they_are_written(service, build, tmp_path):
    bundle = zipfile.ZipFile(
        io.BytesIO(service.http.get(f"/v1/jobs/{build.job.id}/bundle").content)
    )
    for name in ("README.md", "example.py", "example.cc"):
        assert is_plain(bundle.read(name).decode()), name
    blocks = MarkdownIt().parse(bundle.read("README.md").decode())
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    assert not kinds & {"html_block", "html_inline", "image", "link_open", "em_open"}
    assert [token.content for token in blocks[1].children] == [
        f"{FILE}, compiled for {build.report.target.name}"
    ]
    bundle.extractall(tmp_path)
    printed = run_example(tmp_path)
    assert is_plain(printed) and "31m" in printed
