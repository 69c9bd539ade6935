"""Whether a stored record's settings suit the kernel that it names."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.record_settings import TRACE, fault_in
from tensorkiln_compiler.backends.cuda.gemm import Gemm, GemmOperands
from tensorkiln_compiler.backends.cuda.gemm_space import Tiling, tilings
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import Kernel
from tensorkiln_compiler.schedules.choice import Option, spaces

# A record may come from another card of the architecture. These two list what any card would.
_MULTIPROCESSORS = (1, 2**40)


def why_unusable(kernel: Kernel, target: Target, option: Option) -> str | None:
    if (fault := fault_in(option.source, option.settings)) or option.source == TRACE:
        return fault
    listed = _listed(kernel, target, option.source)
    if not listed:
        return f"{option.source} does not apply to this kernel"
    # Only the CUDA templates assume anything of their settings, such as a vector that divides.
    if option in listed or not option.source.startswith("cuda."):
        return None
    for count in _MULTIPROCESSORS:
        card = target.model_copy(update={"limits": target.limits | {"multiprocessors": count}})
        if option in _listed(kernel, card, option.source) or _is_tiling(kernel, card, option):
            return None
    return f"{option.source} does not take {option.settings} for this kernel"


def _listed(kernel: Kernel, target: Target, source: str) -> list[Option]:
    return next((space for space in spaces(kernel, target) if space[0].source == source), [])


def _is_tiling(kernel: Kernel, target: Target, option: Option) -> bool:
    """A product lists only its likeliest tilings, and any number of stages that fits will do."""
    anchor = find_anchor(kernel) if option.source == Gemm.source else None
    product = GemmOperands.of(anchor) if anchor else None
    if product is None:
        return False
    problem, tiling = product.problem(kernel, target), Tiling(**option.settings)
    return tiling.shared_bytes(problem) <= problem.shared_limit and any(
        replace(each, stages=tiling.stages) == tiling for each in tilings(problem)
    )
