"""Runs an exported library and compares it with the original model."""

from tensorkiln_compiler.verify.inputs import typical_inputs
from tensorkiln_compiler.verify.library import verify_library

__all__ = ["typical_inputs", "verify_library"]
