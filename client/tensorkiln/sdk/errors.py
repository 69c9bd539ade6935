"""The kinds of KilnError that a client raises. Each has a `problem` with a stable `code`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.contract.problem import KilnError, Problem

if TYPE_CHECKING:
    from tensorkiln.contract.job import Job
    from tensorkiln.contract.report import Report


class RefusedError(KilnError):
    """The service will not do as asked. The same request would be refused again."""


class AccessError(RefusedError):
    """The token is missing or unknown, or has another role."""


class NotFoundError(RefusedError):
    """There is no such job, file or blob."""


class UnavailableError(KilnError):
    """The service is away or overloaded. The same request may work later."""


class WaitTimeoutError(KilnError, TimeoutError):
    """The job did not end in time, and goes on."""


class JobError(KilnError):
    """The job failed or was cancelled."""

    job: Job
    report: Report


_BY_STATUS: dict[int, type[KilnError]] = {401: AccessError, 403: AccessError, 404: NotFoundError}
_BY_STATUS |= dict.fromkeys((429, 502, 503, 504), UnavailableError)


def error_from(problem: Problem, kind: type[KilnError] | None = None) -> KilnError:
    usual = RefusedError if problem.status < 500 else KilnError
    kind = kind or _BY_STATUS.get(problem.status, usual)
    error = kind(problem.code, problem.detail, problem.fix)
    error.problem = problem
    return error
