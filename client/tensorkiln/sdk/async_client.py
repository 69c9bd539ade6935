"""The Python client for asyncio. Its methods are those of `Client`, which describes them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from tensorkiln.contract.host_check import HostCheck, ReceivedCheck
from tensorkiln.contract.job import Job, JobEvent, StoredFile, WorkerStatus
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.report import Inspection, Report
from tensorkiln.files.reading import Source, open_source
from tensorkiln.sdk import operations, transport
from tensorkiln.sdk.calls import Action, Call, EventCursor, Plan, T
from tensorkiln.sdk.errors import UnavailableError
from tensorkiln.sdk.operations import JobFilters, JobOptions, SpecLike

Destination = str | os.PathLike[str]


class AsyncClient:
    def __init__(
        self, url: str | None = None, token: str | None = None, *, patience: float = 120
    ) -> None:
        self.http = httpx.AsyncClient(**transport.connection(*transport.or_environment(url, token)))
        self._plans = operations.Operations(patience)
        self.url = str(self.http.base_url).rstrip("/")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.http.aclose()

    async def compile(
        self,
        model: Any,
        spec: SpecLike,
        *,
        output: Destination | None = None,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> operations.Build:
        return await self._run(self._plans.compile(model, spec, output, timeout, options))

    async def submit(self, model: Any, spec: SpecLike, **options: Unpack[JobOptions]) -> Job:
        return await self._run(self._plans.submit(model, spec, options))

    async def inspect(self, model: Any, **options: Unpack[JobOptions]) -> Inspection:
        return await self._run(self._plans.inspect(model, options))

    async def upload(self, source: Source) -> str:
        return await self._run(self._plans.upload(open_source(source)))

    async def job(self, job: Job | str, *, wait: float = 0) -> Job:
        return await self._run(self._plans.job(job, wait))

    async def jobs(self, **filters: Unpack[JobFilters]) -> list[Job]:
        return await self._run(self._plans.jobs(filters))

    async def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        return await self._run(self._plans.wait(job, timeout))

    async def events(self, job: Job | str) -> AsyncIterator[JobEvent]:
        path = operations.job_path(await self.job(job), "events")
        cursor = EventCursor(path, self._plans.patience)
        while not cursor.ended:
            try:
                async with self._open(cursor.call()) as answer:
                    async for line in answer.aiter_lines():
                        if event := cursor.read(line):
                            yield event
                await asyncio.sleep(0 if cursor.ended else 0.2)
            except UnavailableError as error:
                await asyncio.sleep(cursor.outage.pause(error))

    async def cancel(self, job: Job | str) -> Job:
        return await self._run(self._plans.cancel(job))

    async def delete(self, job: Job | str) -> None:
        await self._run(self._plans.delete(job))

    async def report(self, job: Job | str) -> Report:
        return await self._run(self._plans.report(job))

    async def report_html(self, job: Job | str) -> str:
        return await self._run(self._plans.text(job, "report.html"))

    async def log(self, job: Job | str) -> str:
        return await self._run(self._plans.text(job, "log"))

    async def checks(self, job: Job | str) -> list[ReceivedCheck]:
        return await self._run(self._plans.checks(job))

    async def attach_check(self, job: Job | str, check: HostCheck) -> ReceivedCheck:
        return await self._run(self._plans.attach_check(job, check))

    async def files(self, job: Job | str) -> list[StoredFile]:
        return await self._run(self._plans.files(job))

    async def download(self, job: Job | str, path: Destination, *, file: str | None = None) -> Path:
        return await self._run(self._plans.download(job, path, file or LIBRARY))

    async def save(self, job: Job | str, library: Destination) -> list[Path]:
        return await self._run(self._plans.save(job, library))

    async def workers(self) -> list[WorkerStatus]:
        return await self._run(self._plans.fetch(list[WorkerStatus], Call("GET", "/v1/workers")))

    async def _run(self, plan: Plan[T]) -> T:
        resume: Any = plan.send
        outcome: object = None
        with closing(plan):
            while True:
                try:
                    action = resume(outcome)
                except StopIteration as end:
                    value: T = end.value
                    return value
                try:
                    resume, outcome = plan.send, await self._take(action)
                except Exception as error:
                    resume, outcome = plan.throw, error

    async def _take(self, action: Action) -> object:
        if not isinstance(action, Call):
            return await (asyncio.to_thread(action) if callable(action) else asyncio.sleep(action))
        async with self._open(action) as answer:
            if action.download is None:
                await answer.aread()
            else:
                action.download.begin(answer)
                async for chunk in answer.aiter_bytes():
                    action.download.write(chunk)
        return answer

    @asynccontextmanager
    async def _open(self, call: Call) -> AsyncIterator[httpx.Response]:
        content = _chunks(call) if call.upload else None
        try:
            async with self.http.stream(**call.options(), content=content) as answer:
                if not answer.is_success:
                    await answer.aread()
                    raise transport.refusal(self.url, answer)
                yield answer
        except httpx.TransportError as error:
            raise transport.unreachable(self.url, error) from error


async def _chunks(call: Call) -> AsyncIterator[bytes]:
    chunks = call.chunks()
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk
