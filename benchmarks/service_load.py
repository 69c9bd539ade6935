"""The API process under load, on loopback, held to one core.

python -m benchmarks.service_load [--database-url postgresql://...]   # an empty database
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import hashlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from sqlalchemy import func, insert, select

from tensorkiln_service.database import Database
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import JobRow
from tests.servers import Api
from tests.service.driver import Driver

UPLOAD_MEGABYTES = 2048
STREAMS = 200
SECONDS = 5


class Zeros:
    """A file of the upload's size that takes no room."""

    def __init__(self, first: bytes) -> None:
        self.chunks: Iterator[bytes] = iter([first] + [bytes(1 << 20)] * UPLOAD_MEGABYTES)

    def read(self, _: int) -> bytes:
        return next(self.chunks, b"")


def upload(api: Api) -> None:
    digest = hashlib.sha256()
    for chunk in Zeros(b"a").chunks:
        digest.update(chunk)
    http, blob = api.client.http, f"/v1/blobs/sha256:{digest.hexdigest()}"
    form = {"files": {"model": Zeros(b"b")}, "data": {"target": "h100"}}
    process = psutil.Process(api.process.pid)
    ways = {
        "blob": lambda: http.put(blob, content=Zeros(b"a").chunks).raise_for_status(),
        "form": lambda: http.post("/v1/jobs", **form).raise_for_status(),
    }
    for name, send in ways.items():
        before = peak = process.memory_info().rss
        sender, began = threading.Thread(target=send), time.perf_counter()
        sender.start()
        while sender.is_alive():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        print(f"2 GiB as a {name}: {(peak - before) / 1e6:.0f} MB more memory, {seconds:.1f} s")


async def request(port: int, line: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(line.encode())
    return reader, writer


async def load(api: Api, messages: list[str], rate: float | None, label: str) -> None:
    """At a fixed rate, a request's time counts from when it was due. None is flat out."""
    port, process = api.client.http.base_url.port, psutil.Process(api.process.pid)
    connections, began, times = 20, time.perf_counter(), []
    cpu_before = sum(process.cpu_times()[:2])

    async def caller(turn: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (due := began + turn / rate if rate else time.perf_counter()) < began + SECONDS:
            await asyncio.sleep(due - time.perf_counter())
            writer.write(messages[turn % len(messages)].encode())
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            times.append(1000 * (time.perf_counter() - due))
            turn += connections
        writer.close()

    await asyncio.gather(*map(caller, range(connections)))
    per_second = len(times) / (time.perf_counter() - began)
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[98]
    cpu = 1000 * (sum(process.cpu_times()[:2]) - cpu_before) / len(times)
    print(f"{label}: {per_second:.0f}/s, median {median:.1f} ms, p99 {p99:.1f}, CPU {cpu:.2f}")


def message(method: str, path: str, body: str = "") -> str:
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}"


async def reads(api: Api) -> None:
    driver, port = Driver(api.client.http, None), api.client.http.base_url.port
    driver.join()
    jobs = [driver.submit(str(number).encode()) for number in range(STREAMS)]
    for job in jobs:
        driver.claim(job)
    streams = [await request(port, message("GET", f"/v1/jobs/{j['id']}/events")) for j in jobs]
    for reader, _ in streams:
        await reader.readuntil(b"data:")
    statuses = [message("GET", f"/v1/jobs/{job['id']}") for job in jobs]
    await load(api, statuses, 1000, f"status reads beside {STREAMS} streams")
    await load(api, statuses, None, "the same, flat out")
    for label, news in (("quiet heartbeats", ""), ("heartbeats that write", ', "log": "a"')):
        body = '{"number": 1' + news + "}"
        beats = [message("POST", f"/v1/leases/{job['id']}/1/heartbeat", body) for job in jobs]
        await load(api, beats, None, f"{label}, flat out")
    assert not any(reader.at_eof() for reader, _ in streams)
    for _, writer in streams:
        writer.close()


def large_fleet(api: Api) -> None:
    driver, process = Driver(api.client.http, None), psutil.Process(api.process.pid)

    def whole_job(number: int) -> None:
        lease = driver.claim(driver.submit(f"job {number}".encode()))
        for beat in (1, 2, 3):
            driver.beat(lease, beat, steps=[{"stage": "build", "progress": 0.5}], log="a line")
        driver.succeed(lease, f"library {number}".encode())

    steps = {"a registration": (lambda n: driver.join(f"w{n}"), 1000), "a job": (whole_job, 50)}
    for label, (step, count) in steps.items():
        before = sum(process.cpu_times()[:2])
        for number in range(count):
            step(number)
        cpu = 1000 * (sum(process.cpu_times()[:2]) - before) / count
        print(f"{label} among 1,000 workers: CPU {cpu:.1f} ms")


def listing(api: Api, database: Database) -> None:
    with database.read() as session:
        sample = dict(session.execute(select(JobRow.__table__).limit(1)).mappings().one())
        count = session.scalar(select(func.count()).select_from(JobRow)) or 0
    sample |= {"status": "succeeded", "flight": None, "finished": time.time()}
    gc.disable()  # This process's collections, over the rows below, would be timed too.
    for total in (1_000, 100_000):
        with database.write() as session:
            rows = [
                sample | {"id": f"{n:024x}", "request_key": str(n)} for n in range(count, total)
            ]
            session.execute(insert(JobRow.__table__), rows)
        count, figures = total, []
        for query in ({}, {"before": f"{total // 2:024x}"}, {"status": "failed"}):
            times = []
            for _ in range(40):
                began = time.perf_counter()
                api.client.http.get("/v1/jobs", params=query).raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            figures.append(f"{statistics.median(times):.1f}")
        print(f"listing of {total:,} jobs (first page, middle, by status): {', '.join(figures)} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database-url")
    parser.add_argument("--no-upload", action="store_true")
    options = parser.parse_args()
    settings = {"lease_seconds": 600} | ({"database_url": u} if (u := options.database_url) else {})
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])  # The service inherits it.
    with tempfile.TemporaryDirectory() as folder, Api(folder, **settings) as api:
        os.sched_setaffinity(0, cores[1:] or cores)
        if not options.no_upload:
            upload(api)
        asyncio.run(reads(api))
        large_fleet(api)
        listing(api, Database(Settings(data_dir=Path(folder), **settings)))


if __name__ == "__main__":
    main()
