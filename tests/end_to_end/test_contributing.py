"""Makes the changes that CONTRIBUTING.md walks through in a copy of the source, and tests them."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.end_to_end.pages import blocks
from tests.workspace import REPOSITORY

SOURCES = ("client", "service", "worker")


def apply_diff(path, diff):
    """Its parts have no line numbers, so the lines that each keeps must occur once."""
    text = path.read_text()
    for part in diff.split("@@\n"):
        lines = part.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, f"{path.name} does not have this once:\n{old}"
        text = text.replace(old, new)
    path.write_text(text)


@pytest.mark.long
def test_the_worked_examples_pass_their_own_tests(tmp_path):
    for folder in (*SOURCES, "tests/compiler"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    shutil.copy(REPOSITORY / "pyproject.toml", tmp_path)
    changes = [block for block in blocks(REPOSITORY / "CONTRIBUTING.md") if block.file]
    for language, file, text in changes:
        if language == "diff":
            apply_diff(tmp_path / file, text)
        else:
            (tmp_path / file).write_text(text)
    tests = [block.file for block in changes if block.file.startswith("tests/")]
    assert len(tests) == 3
    variables = {
        "PYTHONPATH": os.pathsep.join(str(tmp_path / each) for each in SOURCES),
        # The examples use no plugin, and importing them all takes seconds.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'scratch'}", *tests],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
