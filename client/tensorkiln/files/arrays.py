"""Writes arrays as an .npz file."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

from tensorkiln.contract.problem import KilnError


def write_arrays(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    """As numpy.savez does, which would take an array called "file" for its own argument."""
    import numpy as np  # The client works without it until it is given arrays.

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                try:
                    np.save(member, array, allow_pickle=False)
                except ValueError:
                    detail = f"The value for {name!r} is not an array of numbers."
                    raise KilnError("inputs_unreadable", detail, "Give a NumPy array.") from None
