"""From scheduled kernels to a linked library, for any target, on a machine without it."""

from tensorkiln_compiler.codegen.library import build_kernel, build_library

__all__ = ["build_kernel", "build_library"]
