"""From scheduled kernels to a linked library, for any target, on a machine without it."""
