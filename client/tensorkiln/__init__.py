"""Compile ONNX and torch.export models into fast, verified libraries."""

__version__ = "0.1.0"
