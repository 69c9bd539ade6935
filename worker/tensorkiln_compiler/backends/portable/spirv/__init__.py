"""Writes SPIR-V for Vulkan from lowered TIR. PyPI's TVM has no generator for it.

It needs no optional feature of a device, but for float64 where a model has that: all memory is
32-bit words, float16 is computed in float32, and 64-bit integers are pairs of words.
"""
