"""Runs a compiled library, after checking that this machine and the inputs suit it.

A library with the C entry needs NumPy alone. What is slow to import, such as pydantic, is imported
where it is first needed.
"""

from tensorkiln.loading.model import Model
from tensorkiln.loading.opening import load

__all__ = ["Model", "load"]
