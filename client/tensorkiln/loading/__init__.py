"""Runs a compiled library, after checking that this machine and the inputs suit it."""

from tensorkiln.loading.model import Model, load

__all__ = ["Model", "load"]
