"""The manual's pages, and the blocks of code in them."""

import re
from typing import NamedTuple

from tests.workspace import REPOSITORY

MANUAL = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


class Block(NamedTuple):
    language: str
    # A block with a file name after its language is that file.
    file: str
    text: str


def blocks(page):
    found = re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [Block(*each) for each in found]
