"""The one way to choose a kernel: a stored record, or else the first rule that works."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.candidate import Candidate, Settings

_log = logging.getLogger(__name__)


class Rules(Protocol):
    """The part of a back end that chooses kernels."""

    target: Target

    @property
    def candidates(self) -> Sequence[Candidate]: ...

    @property
    def replacements(self) -> Sequence[Candidate]: ...

    def check(self, func: tirx.PrimFunc) -> None: ...


@dataclass(frozen=True)
class Option:
    """A candidate, by its name, with its settings."""

    source: str
    settings: Settings = field(default_factory=dict)

    @property
    def is_vendor(self) -> bool:
        return self.source.startswith("vendor.")

    @property
    def is_specialized(self) -> bool:
        """Made for the kernel's operator, and not for any loop nest."""
        return self.source.startswith(("cuda.", "cpu.", "vendor."))


AS_WRITTEN = Option("as_written")


def spaces(kernel: FusedKernel, backend: Rules) -> Iterator[list[Option]]:
    """The options of each candidate that applies, in order of preference."""
    if kernel.is_scheduled:
        yield from _spaces(kernel, backend, backend.replacements)
        yield [AS_WRITTEN]
    yield from _spaces(kernel, backend, backend.candidates[-1 if kernel.is_scheduled else 0 :])


def _spaces(
    kernel: FusedKernel, backend: Rules, candidates: Sequence[Candidate]
) -> Iterator[list[Option]]:
    for candidate in candidates:
        try:
            space = candidate.space(kernel, backend.target)
        except Exception as error:  # A rule's failure on an odd kernel must not fail the build.
            _log.info("%s cannot analyse %s: %r", candidate.source, kernel.name, error)
            continue
        if space:
            yield [Option(candidate.source, settings) for settings in space]


def options_of(kernel: FusedKernel, backend: Rules, source: str) -> list[Option]:
    return next((space for space in spaces(kernel, backend) if space[0].source == source), [])


def apply_option(kernel: FusedKernel, backend: Rules, option: Option) -> tirx.PrimFunc:
    """The kernel scheduled as the option says. Raises if that fails, or leaves a loop unbound."""
    func = kernel.func
    if option != AS_WRITTEN:
        known = {item.source: item for item in (*backend.candidates, *backend.replacements)}
        func = known[option.source].apply(kernel, backend.target, option.settings)
    backend.check(func)
    return func.with_attr("tirx.is_scheduled", True)


class Choice:
    """The option in use for a kernel. `demote` moves on to the next, should it not compile."""

    def __init__(
        self, kernel: FusedKernel, backend: Rules, preferred: Sequence[Option] = ()
    ) -> None:
        self.kernel, self._backend = kernel, backend
        self.rejected: list[tuple[Option, str]] = []
        self.demoted: list[tuple[Option, str]] = []
        """The rejected options that gave a schedule, which then did not compile."""
        self._remaining = self._options(preferred)
        self.option, self.func = self._next()

    def demote(self, error: Exception) -> None:
        self._reject(self.option, error)
        self.demoted.append(self.rejected[-1])
        self.option, self.func = self._next()

    def _options(self, preferred: Sequence[Option]) -> Iterator[Option]:
        yield from preferred
        yield from (space[0] for space in spaces(self.kernel, self._backend))

    def _next(self) -> tuple[Option, tirx.PrimFunc]:
        for option in self._remaining:
            try:
                return option, apply_option(self.kernel, self._backend, option)
            except Exception as error:  # TVM's rules raise every kind, assertions too.
                self._reject(option, error)
        nodes = ", ".join(self.kernel.nodes[:8]) or "none named"
        raise KilnError(
            "kernel_not_built",
            f"No schedule of kernel {self.kernel.name} (nodes: {nodes}) compiles for "
            f"{self._backend.target.name}. The last failed with: {self.rejected[-1][1]}",
            "Rewrite those nodes with other operators or types, or build for another target.",
        )

    def _reject(self, option: Option, error: Exception) -> None:
        reason = summary(error)
        _log.info("%s rejected for %s: %s", option.source, self.kernel.name, reason)
        self.rejected.append((option, reason))


def summary(error: BaseException) -> str:
    """The line of an error that says most: a compiler's first complaint, or the last line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    complaints = [line for line in lines if "error" in line.lower()]
    return (complaints[:1] or lines[-1:] or [type(error).__name__])[0][:300]
