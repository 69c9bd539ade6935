"""A target of several x86-64 levels. It is resolved as its newest, and lists them all."""

from __future__ import annotations

from tensorkiln.contract.hardware import Target
from tensorkiln.targets.resolution import complete


def older_levels(target: Target) -> list[Target]:
    """Oldest first."""
    older = target.architectures[:-1] if target.is_cpu else []
    return [complete(target.resolved | {"mcpu": name}, []) for name in older]


def oldest_level(target: Target) -> Target:
    """What a machine needs at the least."""
    return next(iter(older_levels(target)), target)


def for_weights(target: Target) -> Target:
    """A machine whose layout of weights suits every level: panels of one cache line."""
    if not older_levels(target):
        return target
    limits = {"vector_registers": 8 * 512 // int(target.limits["vector_bits"])}
    return target.model_copy(update={"limits": target.limits | limits})
