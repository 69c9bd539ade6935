"""Spends a budget on the kernels that take the most time, and stores what wins."""

from __future__ import annotations

import itertools
import logging
import math
import queue
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import KernelTuning, TuningSummary
from tensorkiln.targets import device_name
from tensorkiln.targets.probe.cpu import usable_cores
from tensorkiln_compiler import cpu_lock
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.schedules.choice import Option
from tensorkiln_compiler.tuning import evolution, trial
from tensorkiln_compiler.tuning.remote import Remote, RemoteError
from tensorkiln_compiler.tuning.search import Search
from tensorkiln_compiler.tuning.steady import Disturbed, steady_times
from tensorkiln_compiler.versions import tuning_toolchain

_log = logging.getLogger(__name__)

_BUILD_SECONDS, _RUN_SECONDS, _PROPOSE_SECONDS = 60, 20, 120
# A challenger's best two turns must beat the champion's by this much, so that noise never wins.
_MARGIN = 0.98
# Even the shortest budget leaves time to start the processes and run one trial.
_FIRST_TRIAL_SECONDS = 60
# Waiting for other jobs to finish compiling is not charged to the budget. It may take as long
# as the budget itself, or this long if that is more.
_WAITING_SECONDS = 60.0
# A kernel gets no trial unless its default has a time, so a disturbance there is waited out.
_PAUSE_SECONDS, _MOST_PAUSES = 1.0, 8


@dataclass(eq=False)
class _Trial:
    search: Search
    option: Option
    library: Path
    slot: int | None = None
    """Its place in MetaSchedule's batch."""


class Tuner:
    def __init__(
        self,
        request: Request,
        searches: Sequence[Search],
        summary: TuningSummary,
        save: Callable[[TuningRecord], None],
        progress: Callable[[float, str], None],
    ) -> None:
        self._request, self._summary = request, summary
        self._save, self._progress = save, progress
        self._searches = sorted(searches, key=_estimated_cost, reverse=True)
        self._budget = request.spec.tuning
        self._target = request.target
        self._started = time.monotonic()
        self._waited, self._patience = 0.0, max(_WAITING_SECONDS, self._budget.seconds or 0)
        self._numbers, self._pauses = itertools.count(), 0
        self._cores = cores = usable_cores()
        # A GPU is timed while others build, and its runner needs a core.
        spare = 0 if self._target.is_cpu else 1
        self._width = max(1, min(cores - spare, (self._budget.trials or cores) + 1))

    def run(self) -> None:
        """Leaves each search with its best option, and the summary filled in."""
        with ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="tuning-", dir=self._request.folder)
            self._folder = Path(stack.enter_context(scratch))
            self._threads = stack.enter_context(ThreadPoolExecutor(self._width))
            self._runner = stack.enter_context(closing(Remote()))
            self._proposer = stack.enter_context(closing(Remote(eager=False)))
            # No more processes start at once than there are cores, and a started one is used first.
            self._builders: queue.LifoQueue[Remote] = queue.LifoQueue()
            for index in reversed(range(self._width)):
                builder = Remote(eager=index < max(1, self._cores - 1))
                self._builders.put(stack.enter_context(closing(builder)))
            self._search()
        self._finish()

    def _search(self) -> None:
        # The likeliest kernel gets trials at once, before the others are even timed.
        self._time_defaults(self._searches[:1])
        self._run_round(self._plan(max(1, min(self._width, self._cores - 1))))
        if self._spent() < 1:
            self._time_defaults(self._searches[1:])
        while self._spent() < 1 and any(search.is_open for search in self._searches):
            self._run_round(self._plan(max(8, 4 * self._width)))

    def _time_defaults(self, searches: Sequence[Search]) -> None:
        for attempt, failure in self._built([self._trial(s, s.default) for s in searches]):
            search = attempt.search
            try:
                if failure:
                    raise failure
                search.seconds = search.default_seconds = self._steady_time(attempt)
                search.default_library = search.best_library = attempt.library
            except RemoteError as error:
                _log.info("%s cannot be timed: %s", search.kernel.name, error)
        self._mark_curve()

    def _steady_time(self, attempt: _Trial) -> float:
        while True:
            try:
                return steady_times([partial(self._run, trial.measure, attempt)])[0][0]
            except Disturbed:
                self._pauses += 1
                if self._pauses > _MOST_PAUSES or self._remaining() < _PAUSE_SECONDS:
                    raise
                time.sleep(_PAUSE_SECONDS)

    def _plan(self, size: int) -> list[_Trial]:
        size = min(size, (self._budget.trials or 1 << 30) - self._summary.trials)
        planned: Counter[Search] = Counter()
        evolving: set[Search] = set()
        trials: list[_Trial] = []
        while len(trials) < size and self._remaining() > 0:
            waiting = [s for s in self._searches if s.is_open and s not in evolving]
            if not waiting:
                break
            search = max(waiting, key=lambda s: s.priority(planned[s]))
            if search.listed:
                batch = [self._trial(search, search.listed.popleft())]
            elif trials and trials[0].slot is None:
                break  # Proposing takes seconds, which listed options should not wait for.
            else:
                evolving.add(search)
                batch = self._propose(search)
            planned[search] += len(batch)
            trials += batch
        return trials[: (self._budget.trials or 1 << 30) - self._summary.trials]

    def _propose(self, search: Search) -> list[_Trial]:
        seed = search.stored.trials if search.stored else 0
        arguments = (search.kernel, self._request.target, seed, search.batch_times)
        try:
            with cpu_lock.compiling(self._request.cpu_lock):
                options = self._proposer.call(
                    min(_PROPOSE_SECONDS, self._remaining()), evolution.propose, *arguments
                )
        except RemoteError as error:
            _log.info("MetaSchedule has nothing for %s: %s", search.kernel.name, error)
            options = []
        search.evolves = bool(options)
        search.batch_times = [None] * len(options)
        return [self._trial(search, option, slot) for slot, option in enumerate(options)]

    def _run_round(self, trials: Sequence[_Trial]) -> None:
        if trials and self._summary.first_trial_seconds is None:
            self._summary.first_trial_seconds = round(self._elapsed(), 2)
        for attempt, failure in self._built(trials):
            search, seconds, won = attempt.search, None, False
            reason = f"build {failure}" if failure else None
            if not failure:
                try:
                    seconds = self._run(trial.measure, attempt)
                    won = seconds < _MARGIN * search.seconds and self._challenge(attempt)
                except RemoteError as error:
                    seconds, reason = None, f"run {error}"
            search.note(attempt.option, seconds, won)
            self._count(reason)
            _log.debug("%s %s: %s", search.kernel.name, attempt.option, seconds or reason)
            if attempt.slot is not None:
                search.batch_times[attempt.slot] = seconds
            if won:
                self._save(self._record(search))
                self._mark_curve()
            else:
                attempt.library.unlink(missing_ok=True)
        for search in {attempt.search for attempt in trials if attempt.search.trials}:
            self._save(self._record(search))

    def _challenge(self, attempt: _Trial) -> bool:
        """Times the best so far and the challenger in turns, and checks the challenger's output."""
        search = attempt.search
        assert search.best_library is not None
        pair = _Trial(search, search.best, search.best_library), attempt
        (holder, *_), times = steady_times(
            [partial(self._run, trial.measure, each) for each in pair],
            lambda best: best[1][0] >= _MARGIN * best[0][0],
        )
        if holder < search.seconds:  # The load has fallen.
            search.default_seconds *= holder / search.seconds
            search.seconds = holder
        if times[-1] >= _MARGIN * holder:
            return False
        if not self._run(trial.matches, attempt, search.default_library):
            raise RemoteError("gave a wrong result")
        # On the scale of the first measurement, should the machine's load have changed since.
        search.seconds *= times[0] / holder
        search.best, search.best_library = attempt.option, attempt.library
        return True

    def _built(self, trials: Sequence[_Trial]) -> Iterator[tuple[_Trial, RemoteError | None]]:
        """Each trial once it is built, until the time is up."""
        futures = {self._threads.submit(self._build, attempt): attempt for attempt in trials}
        if self._target.is_cpu:
            # A CPU cannot be timed while it compiles. Builds stop early enough to be timed.
            wait(futures, max(self._remaining() - 0.2 * len(trials), self._remaining() / 2))
            wait([future for future in futures if not future.cancel()])
        for future in as_completed([future for future in futures if not future.cancelled()]):
            if self._remaining() <= 0:
                break
            yield futures[future], future.result()
        wait([future for future in futures if not future.cancel()])

    def _build(self, attempt: _Trial) -> RemoteError | None:
        builder, request = self._builders.get(), self._request
        arguments = (attempt.search.kernel, request.target, attempt.option, attempt.library)
        try:
            timeout = min(_BUILD_SECONDS, self._remaining())
            with cpu_lock.compiling(request.cpu_lock):
                builder.call(timeout, trial.build, *arguments, request.cache)
        except RemoteError as error:
            return error
        finally:
            self._builders.put(builder)
        return None

    def _run(self, function: Callable[..., Any], attempt: _Trial, *more: Any) -> Any:
        search = attempt.search
        timeout = _RUN_SECONDS + 20 * search.default_seconds if search.is_measured else 120
        try:
            with self._quiet(), self._request.measuring():
                return self._runner.call(
                    timeout, function, search.kernel, self._target, attempt.library, *more
                )
        except RemoteError:
            self._runner.close()  # A GPU fault spoils every later call of its process.
            raise

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Waits until no job on this machine compiles, if the CPU is what is timed."""
        lock, began = self._request.cpu_lock if self._target.is_cpu else None, time.monotonic()
        with cpu_lock.alone(lock, self._patience - self._waited) as is_quiet:
            self._waited += time.monotonic() - began
            if not is_quiet:
                raise RemoteError("found the worker busy with other jobs")
            yield

    def _trial(self, search: Search, option: Option, slot: int | None = None) -> _Trial:
        return _Trial(search, option, self._folder / f"{next(self._numbers)}.so", slot)

    def _count(self, failure: str | None) -> None:
        summary = self._summary
        summary.trials += 1
        if failure:
            summary.failed += 1
            summary.failures[failure] = summary.failures.get(failure, 0) + 1
        # The job page draws its curve from this message.
        best = f", {summary.curve[-1][1]} us in the tuned kernels" if summary.curve else ""
        self._progress(min(self._spent(), 1), f"{summary.trials} trials{best}")

    def _mark_curve(self) -> None:
        total = sum(s.seconds * s.kernel.calls for s in self._searches if s.is_measured)
        if all(s.is_measured for s in self._searches) or self._summary.trials > self._width:
            self._summary.curve.append((round(self._elapsed(), 2), round(total * 1e6, 2)))

    def _record(self, search: Search, finished: bool = False) -> TuningRecord:
        stored, seconds = search.stored, search.seconds
        if stored:
            # Times from two runs do not compare, and this run has timed the stored option too.
            seconds = min(seconds, stored.seconds)
        keeps_stored = stored and Option(stored.source, stored.settings) in search.listed
        best = Option(stored.source, stored.settings) if stored and keeps_stored else search.best
        return TuningRecord(
            target=self._request.target.key,
            toolchain=tuning_toolchain(),
            device=device_name(self._request.target, self._request.hardware),
            kernel=search.kernel.key,
            name=search.kernel.name,
            source=best.source,
            settings=best.settings,
            seconds=seconds,
            default_seconds=max(seconds, search.default_seconds),
            trials=search.trials + (stored.trials if stored else 0),
            budget=self._budget.effort if finished else 0,
            model=self._request.model_name,
            shapes=search.kernel.spell_shapes(),
        )

    def _finish(self) -> None:
        measured = [search for search in self._searches if search.is_measured]
        for search in measured:
            record = self._record(search, finished=self._summary.trials > self._summary.failed)
            search.best = Option(record.source, record.settings)
            self._save(record)
        self._summary.seconds = round(self._elapsed(), 2)
        self._summary.kernels = [
            KernelTuning(
                name=search.kernel.name,
                trials=search.trials,
                before_us=round(search.default_seconds * 1e6, 3),
                after_us=round(search.seconds * 1e6, 3),
            )
            for search in measured
        ]

    def _elapsed(self) -> float:
        return time.monotonic() - self._started - self._waited

    def _remaining(self) -> float:
        """Seconds left."""
        if self._waited >= self._patience:
            return 0
        seconds = self._budget.seconds or 1e6
        if not self._summary.trials:
            seconds = max(seconds, _FIRST_TRIAL_SECONDS)
        return seconds - self._elapsed()

    def _spent(self) -> float:
        """The share of the budget that is gone."""
        elapsed = self._elapsed()
        by_trials = self._summary.trials / (self._budget.trials or math.inf)
        return max(elapsed / (elapsed + self._remaining()), by_trials)


def _estimated_cost(search: Search) -> float:
    """In arithmetic operations, of which a processor does about ten for each byte that it moves."""
    kernel = search.kernel
    return (kernel.flops + 10 * kernel.bytes) * kernel.calls
