"""Prints pip constraints that hold each dependency at its lower bound, and PyTorch as tested."""

import re
import tomllib
from pathlib import Path

root = Path(__file__).parents[1]
for requirement in tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]:
    # NVIDIA's packages are held within one release, whose first build has no round number.
    if found := re.fullmatch(r"([\w.-]+)(\[\w+\])?>=([\d.]+)", requirement):
        print(f"{found[1]}=={found[3]}")
print(*re.findall(r"^torch==.*", (root / "constraints.txt").read_text(), re.MULTILINE))
