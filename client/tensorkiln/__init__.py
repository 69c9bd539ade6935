"""Compile ONNX and torch.export models into fast, verified libraries."""

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`load` is imported on first use, so that commands which do not need NumPy start quickly."""
    if name == "load":
        from tensorkiln.loading import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
