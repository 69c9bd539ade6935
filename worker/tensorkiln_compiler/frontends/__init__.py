"""Turns a model file into Relax."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkiln_compiler.frontends.importer import import_model, inspect_model

__all__ = ["import_model", "inspect_model", "preload"]


def preload() -> None:
    """Imports all that an ONNX job needs. Starts no thread, so a process may fork after it."""
    import_module("tensorkiln_compiler.frontends.importer")
    import_module("scipy.special")


def __getattr__(name: str) -> Any:
    # On demand, so that `frontends.model` can be imported without ONNX and its runtime.
    if name in __all__:
        return getattr(import_module("tensorkiln_compiler.frontends.importer"), name)
    raise AttributeError(name)
