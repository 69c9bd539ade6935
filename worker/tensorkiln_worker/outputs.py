"""Opens the files that a child has left, and follows no link. None is ever loaded."""

from __future__ import annotations

import os
import re
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import FILE_NAME_PATTERN, LIBRARY, REPORT
from tensorkiln_compiler.request import FILES_FOLDER, LIBRARY_NAME

_MAX_FILES = 200
_RESERVED = (LIBRARY, REPORT, "report.html", "log.txt")


def bad_output(what: str) -> KilnError:
    fix = "Report it as a bug, with the job's log. If you do not trust the model, discard it."
    return KilnError("bad_output", f"The compiler gave {what}.", fix, status=500)


def open_outputs(folder: Path, cleanup: ExitStack, *, library: bool) -> dict[str, BinaryIO]:
    """Call it only once the child and its descendants have ended."""
    paths = {LIBRARY: folder / LIBRARY_NAME} if library else {}
    others = folder / FILES_FOLDER
    if others.is_dir() and not others.is_symlink():
        for path in others.iterdir():
            if not re.fullmatch(FILE_NAME_PATTERN, path.name) or path.name in _RESERVED:
                raise bad_output(f"a file named {path.name[:100]!r}")
            paths[path.name] = path
            if len(paths) > _MAX_FILES:
                raise bad_output(f"more than {_MAX_FILES} files")
    return {name: cleanup.enter_context(_open_plain(path)) for name, path in paths.items()}


def _open_plain(path: Path) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        raise bad_output(f"no readable {path.name}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise bad_output(f"a {path.name} that is not a plain file")
    return open(descriptor, "rb")
