"""Runs the commands of the docs, and checks the flags and links of those that cannot run here."""

import re
import shlex
import sys

import pytest

from tensorkiln.cli import build_parser
from tests.workspace import REPOSITORY, Workspace

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# The others need a GPU, Docker, another machine or a model of the reader's own.
RUNNABLE = ["api", "build-systems", "cli", "pipelines", "python"]


def blocks(page):
    """A block with a file name after its language is that file."""
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_page_works_from_top_to_bottom(service, tmp_path, name):
    user, ran = Workspace(tmp_path, service), 0
    user.write_model(840, rows="batch")
    for language, file, text in blocks(REPOSITORY / f"docs/{name}.md"):
        text = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", service.url, text)
        if file:
            (tmp_path / file).write_text(text)
        elif language in ("sh", "python"):
            runner = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable]
            user.run(*runner, "-c", text)
            ran += 1
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_such_flags_and_every_link_a_file(page):
    for language, _, text in blocks(page):
        lines = text.replace("\\\n", " ") if language == "sh" else ""
        for line in re.findall(r"^(?:\S*/)?tensorkiln (.*)", lines, re.M):
            words = shlex.split(re.split(r" [|>&]", re.sub(r" \[(\S+)\]", r" \1", line))[0], True)
            assert build_parser().parse_args([w.replace("records.jsonl", "-") for w in words]).run
    for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
        assert (page.parent / link).exists(), link
