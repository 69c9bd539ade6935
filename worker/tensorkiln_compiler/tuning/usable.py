"""Whether a stored record's settings suit the kernel that it names."""

from __future__ import annotations

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.record_settings import TRACE, fault_in
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.choice import Option, options_of


def why_unusable(kernel: FusedKernel, target: Target, option: Option) -> str | None:
    if (fault := fault_in(option.source, option.settings)) or option.source == TRACE:
        return fault
    backend = backend_for(target)
    listed = options_of(kernel, backend, option.source)
    if not listed:
        return f"{option.source} does not apply to this kernel"
    if option in listed or backend.takes(kernel, option):
        return None
    return f"{option.source} does not take {option.settings} for this kernel"
