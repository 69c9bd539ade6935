"""Names the tuning records behind a build that failed with them and not without."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tensorkiln.contract.problem import Diagnostic, Problem
from tensorkiln.targets import can_run
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.schedules.choice import Choice
from tensorkiln_compiler.tuning import trial
from tensorkiln_compiler.tuning.remote import Remote, RemoteError

_log = logging.getLogger(__name__)

_SECONDS, _MOST_NAMED = 120, 8


def tuned_choices(choices: Sequence[Choice], request: Request) -> list[Choice]:
    """Those that the rules alone would not have made, once for each kernel."""
    if request.spec.tuning.mode != "tune":
        keys = {record.kernel for record in request.records}
        choices = [each for each in choices if keys & {each.kernel.key, each.kernel.digest}]
    backend = backend_for(request.target)
    distinct = {choice.kernel.key: choice for choice in choices}.values()
    return [each for each in distinct if each.option != Choice(each.kernel, backend).option]


def records_dropped(suspects: Sequence[Choice], request: Request, failure: Problem) -> Diagnostic:
    if len(suspects) > 1 and can_run(request.target, request.hardware):
        with tempfile.TemporaryDirectory(dir=request.folder) as folder, closing(Remote()) as remote:
            wrong = [each for each in suspects if not _matches(each, request, Path(folder), remote)]
        suspects = wrong or suspects
    named = [
        f"{each.kernel.key} ({each.option.source} for {each.kernel.name})"
        for each in suspects[:_MOST_NAMED]
    ]
    more = f", or one of {len(suspects) - len(named)} more" * (len(suspects) > len(named))
    return Diagnostic(
        code="tuning_records_dropped",
        severity="warning",
        stage=failure.stage or "verify",
        message="The build failed with its tuning records and not without them, so this library "
        f"uses none. At fault is the record of kernel {', '.join(named)}{more}. {failure.detail}",
        fix=f"Run `tensorkiln tuning prune --kernel {suspects[0].kernel.key}`"
        f"{' and the same for the others' * (len(suspects) > 1)}, and build again.",
        nodes=[node for each in suspects[:_MOST_NAMED] for node in each.kernel.nodes],
    )


def _matches(choice: Choice, request: Request, folder: Path, remote: Remote) -> bool:
    """Whether the kernel alone computes what the untuned one does."""
    kernel, target = choice.kernel, request.target
    paths = [folder / f"{kernel.key}-{name}.so" for name in ("recorded", "untuned")]
    try:
        for option, path in zip(
            (choice.option, Choice(kernel, backend_for(target)).option), paths, strict=True
        ):
            remote.call(_SECONDS, trial.build, kernel, target, option, path, request.cache)
        return remote.call(_SECONDS, trial.matches, kernel, target, *paths)
    except RemoteError as error:
        _log.info("%s cannot be run alone: %s", kernel.name, error)
        remote.close()  # A GPU fault spoils every later call of its process.
        return False
