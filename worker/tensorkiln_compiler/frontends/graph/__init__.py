"""Tensor operations that both front ends are written in.

Each works on `Value`s. What is known at compile time, be it a weight or an expression in the
symbolic sizes, is computed at once; the rest is emitted as Relax into the active `GraphBuilder`.
"""
