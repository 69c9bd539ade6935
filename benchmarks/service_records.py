"""What a job costs the API, by the number of tuning records stored for its target.

python -m benchmarks.service_records [--records 1000 50000 1000000]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from sqlalchemy import insert

from tensorkiln_service.database import Database
from tensorkiln_service.search import record_words
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import RecordRow
from tests.servers import Api
from tests.service.driver import Driver, record

_KERNELS, _RUNS, _BATCH = 200, 9, 20_000


def _store(folder: Path, count: int) -> None:
    database, document = Database(Settings(data_dir=folder)), record().model_dump(mode="json")
    database.migrate()
    scope = {name: document[name] for name in ("target", "toolchain", "device")}
    for start in range(0, count, _BATCH):
        records = [document | {"kernel": f"k{n}"} for n in range(start, min(start + _BATCH, count))]
        rows = [{"kernel": r["kernel"], "record": r, "words": record_words(r)} for r in records]
        with database.write() as session:
            session.execute(insert(RecordRow).values(project="default", updated=0, **scope), rows)
    database.engine.dispose()


def _median_ms(action: Callable[[], object]) -> str:
    times = []
    for _ in range(_RUNS):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return f"{1000 * statistics.median(times):.0f} ms"


def _measure(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _store(Path(folder), count)
        with Api(folder, lease_seconds=600) as api:
            driver = Driver(api.client.http, None)
            driver.join()
            lease = driver.claim(driver.submit())
            kernels = [f"k{n * (count // _KERNELS)}" for n in range(_KERNELS)]
            look_up = _median_ms(partial(driver.look_up, lease, *kernels))
            driver.succeed(lease)
            assert driver.submit()["cached"]
            hit = _median_ms(driver.submit)
            own = _median_ms(partial(driver.ok, "GET", f"/v1/tuning?job={lease.job}"))
            search = _median_ms(partial(driver.ok, "GET", "/v1/tuning?search=absent"))
            memory = psutil.Process(api.process.pid).memory_info().rss / 1e6
    print(
        f"{count:,} records: cache hit {hit}, look-up of {_KERNELS} kernels {look_up}, "
        f"listing a job's {own}, search that finds nothing {search}, API's memory {memory:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[1000, 50_000, 1_000_000])
    for count in parser.parse_args().records:
        _measure(count)


if __name__ == "__main__":
    main()
