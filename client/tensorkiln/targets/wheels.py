"""Finds what pip installed beside the Python modules."""

import sys
from pathlib import Path


def wheel_files(pattern: str) -> list[Path]:
    """Files of installed wheels that are no Python modules, such as NVIDIA's libraries."""
    return [path for folder in sys.path for path in sorted(Path(folder).absolute().glob(pattern))]
