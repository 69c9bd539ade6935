"""Turns a model file into Relax."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkiln_compiler.frontends.importer import import_model, inspect_model

__all__ = ["import_model", "inspect_model", "preload", "preload_pytorch"]


def preload() -> None:
    """Imports all that an ONNX job needs. Starts no thread, so a process may fork after it."""
    import_module("tensorkiln_compiler.frontends.importer")
    import_module("scipy.special")


def preload_pytorch() -> None:
    """The same for a .pt2 job, if PyTorch is installed."""
    if find_spec("torch") is not None:
        import_module("tensorkiln_compiler.frontends.pytorch.source")
        # PyTorch imports these on first use, in loading or in decomposing a graph.
        for module in ("_dynamo", "_functorch.aot_autograd", "export._trace", "export._unlift"):
            import_module(f"torch.{module}")
        import_module("torch.export").default_decompositions()


def __getattr__(name: str) -> Any:
    # On demand, so that `frontends.model` can be imported without ONNX and its runtime.
    if name in __all__:
        return getattr(import_module("tensorkiln_compiler.frontends.importer"), name)
    raise AttributeError(name)
