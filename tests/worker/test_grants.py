"""What a child may read of the folders on its search paths."""

import json
import os
import subprocess
import sys

import pytest

from tensorkiln_worker.sandbox import LEVELS
from tensorkiln_worker.sandbox.grants import Grants

CHILD = """
import json, os, subprocess, sys
from contextlib import suppress
from pathlib import Path
from tensorkiln_worker.sandbox import Confinement

level, home = sys.argv[1], Path(sys.argv[2])
paths = list(home.rglob("*")) + [home / "alias/data/tensorkiln.db"]
confinement = Confinement(
    level=level, root=home / "root", readable=[home / "shelf"], writable=[],
    private=[home / "data", home / "alias/data"],
)
confinement.enter()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
confinement.furnish()
confinement.restrict()
os.chdir("/")
import installed.part, single
subprocess.run([sys.executable, "-c", "import installed.part, single, tensorkiln"], check=True)
from importlib import metadata
assert metadata.version("installed") == "1"
seen = []
for path in paths:
    with suppress(OSError):
        if os.listdir(path) if path.is_dir() else path.read_bytes():
            seen.append(str(path.relative_to(home)))
print(json.dumps(seen))
"""
NEEDED = {
    "installed/__init__.py": "#",
    "installed/part.py": "#",
    "single.py": "#",
    "installed-1.dist-info/METADATA": "Name: installed\nVersion: 1\n",
    "installed-1.dist-info/RECORD": "installed/part.py,,\nsingle.py,,\n../../bin/tool,,\n"
    "installed-1.dist-info/RECORD,,\n",
    "libdriver.so.1": "#",
    "ld.lld": "#",
    "shelf/notes": "#",
}
PRIVATE = ["data/tensorkiln.db", "data/blobs/a", "shelf/data/tensorkiln.db", "shelf/data/blobs/a"]
UNNEEDED = [".env", "train.py", "project/__init__.py", "onnx/net.onnx", "model.so", "deploy"]


@pytest.mark.parametrize("level", LEVELS[:-1])
def test_only_packages_libraries_and_tools_are_read_from_a_search_path(tmp_path, level):
    for name, text in (NEEDED | dict.fromkeys(PRIVATE + UNNEEDED, "#")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "root").mkdir()
    (tmp_path / "alias").symlink_to("shelf")
    variables = os.environ | {"CUDA_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = [tmp_path, tmp_path / "data", tmp_path / "data/blobs", os.environ.get(name)]
        variables[name] = ":".join(map(str, filter(None, entries)))
    command = [sys.executable, "-P", "-c", CHILD, level, tmp_path]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if "Errno" in done.stderr and "sandbox/linux.py" in done.stderr and not os.environ.get("CI"):
        pytest.skip(f"this kernel has no {level}")
    assert done.returncode == 0, done.stderr
    seen = set(json.loads(done.stdout))
    assert {name for name in seen if (tmp_path / name).is_file()} == NEEDED.keys()
    assert not any("data" in name for name in seen)


def test_links_are_followed_to_what_is_named_but_not_out_of_a_divided_folder(tmp_path):
    for name in ("opt/python-3/bin", "opt/data/job", "home"):
        (tmp_path / name).mkdir(parents=True)
    links = {"python": "opt/current/bin", "opt/current": "python-3", "opt/shortcut": "../home"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    grants = Grants([tmp_path / "python"])
    assert grants.paths == [tmp_path / "opt/python-3/bin"]
    assert grants.links.keys() == {str(tmp_path / name) for name in ("python", "opt/current")}
    grants = Grants([tmp_path / "opt", tmp_path / "opt/data/job"], [tmp_path / "opt/data"])
    assert grants.paths == [tmp_path / "opt/data/job", tmp_path / "opt/python-3"]
