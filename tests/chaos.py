"""Runs real jobs while it kills, pauses and starves the service, then checks that nothing was lost.

    python -m tests.chaos --jobs 200 [--seed 0] [--embedded]

It touches only processes that it started, and a file system that it mounts in its own namespace.
"""

import argparse
import hashlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from sqlalchemy import select

from tensorkiln import KilnError
from tensorkiln.contract.job import ACTIVE
from tensorkiln_service.database import Database
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import EventRow
from tensorkiln_worker.sandbox.linux import adopt_orphans
from tensorkiln_worker.uplink import persist
from tests.servers import Api, Postgres, Redis, Worker, is_alive, until
from tests.tiny_models import linear

LEASE_SECONDS = 3
JOBS_A_FAULT = 4


def patiently(call):
    deadline = time.monotonic() + 120
    return persist(call, lambda: time.monotonic() < deadline)


def signal_all(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


class Rig:
    def __init__(self, folder, options, cleanup):
        self.random = random.Random(options.seed)
        self.data, self.scratch, self.folder = folder / "data", folder / "scratch", folder
        self.data.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", self.data], check=True)
        cleanup.callback(subprocess.run, ["umount", self.data], check=True)
        self.faults = [self.kill_worker, self.pause_worker, self.kill_child, self.kill_lane]
        self.faults += [self.kill_fork_server, self.kill_api, self.fill_disk]
        common = {"scratch_dir": self.scratch, "cache_dir": folder / "cache"}
        settings = {"lease_seconds": LEASE_SECONDS, "max_attempts": 50, "blob_grace_seconds": 15}
        if options.embedded:
            settings["workers"] = options.workers
        else:
            self.redis, self.postgres = map(cleanup.enter_context, (Redis(), Postgres()))
            common["broker_url"] = settings["tuning_url"] = self.redis.url
            settings["database_url"] = self.postgres.new_database()
            self.faults += [self.kill_redis, self.kill_postgres]
        self.settings = Settings(data_dir=self.data, **settings)
        self.api = cleanup.enter_context(Api(self.data, **common, **settings))
        self.client, self.worker_count = self.api.client, options.workers
        count = 0 if options.embedded else options.workers
        self.workers = [cleanup.enter_context(Worker(self.api, **common)) for _ in range(count)]
        self.accepted, self.refusals = [], Counter()

    def named(self, name):
        return [process for server in self.workers or [self.api] for process in server.family(name)]

    def busy(self, name):
        """The process of this name in a worker that is compiling, or else in any."""
        deadline = time.monotonic() + 10
        until(lambda: self.named("kiln-compile") or time.monotonic() > deadline)
        for child in self.named("kiln-compile"):
            with suppress(psutil.NoSuchProcess, StopIteration):
                return next(p for p in [child, *child.parents()] if p.name() == name)
        return self.random.choice(self.named(name) or [None])

    def kill_worker(self):
        victim = self.busy("kiln-worker")
        signal_all(filter(None, [victim]), "kill")
        for worker in self.workers:
            if victim and worker.process.pid == victim.pid:
                worker.process.wait()
                worker.start()

    def pause_worker(self):
        victim = self.busy("kiln-worker")
        family = [victim, *victim.children(recursive=True)] if victim else []
        signal_all(family, "suspend")
        time.sleep(LEASE_SECONDS + 1.5)
        signal_all(family, "resume")

    def kill_child(self):
        signal_all(filter(None, [self.busy("kiln-compile")]), "kill")

    def kill_fork_server(self):
        signal_all(filter(None, [self.busy("kiln-forks")]), "kill")

    def kill_lane(self):
        self.busy("kiln-compile")
        signal_all(self.named("kiln-build"), "kill")

    def restart(self, server):
        self.busy("kiln-compile")
        server.kill()
        self.offer()
        time.sleep(self.random.uniform(0, 1.5))
        server.start()

    def kill_api(self):
        self.restart(self.api)

    def kill_redis(self):
        self.restart(self.redis)

    def kill_postgres(self):
        self.restart(self.postgres)

    def fill_disk(self):
        self.busy("kiln-compile")
        with suppress(OSError), (self.data / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
        for _ in range(4):
            self.offer()
            time.sleep(0.5)
        (self.data / "filler").unlink()

    def submit(self):
        # Every fifth repeats the one before, in flight or not.
        seed = len(self.accepted) - (len(self.accepted) % 5 == 4)
        self.accepted.append(self.client.submit(linear(seed).model, {"target": "native"}).id)

    def offer(self):
        """During a fault a job may be refused, but only in a way that says to try again."""
        try:
            self.submit()
        except KilnError as error:
            assert error.problem.status in (503, 507), error.problem
            self.refusals[error.problem.code] += 1

    def active(self):
        return [job for job in patiently(lambda: self.client.jobs(limit=1000)) if not job.done]


def kill_a_tuning_job(rig):
    def trials():
        return sum(record["trials"] for record in rig.client.http.get("/v1/tuning").json())

    model = linear(rows=96, inputs=96, outputs=96).model
    job = rig.client.submit(model, {"target": "native", "tuning": {"trials": 14}})
    rig.accepted.append(job.id)
    before = until(trials)
    rig.kill_worker()
    job = rig.client.wait(job, 400)
    assert job.attempts > 1, job
    tuning = rig.client.report(job).tuning
    assert trials() >= before + tuning.trials - tuning.failed, "the count began again"
    print(f"tuning: {before} trials before the kill, {tuning.trials} after, {trials()} on record")


def run_faults(rig, jobs):
    injected = Counter()
    while len(rig.accepted) < jobs or not injected:
        for fault in rig.random.sample(rig.faults, len(rig.faults)):
            for _ in range(min(JOBS_A_FAULT, -(-jobs // len(rig.faults)))):
                patiently(rig.submit)
            fault()
            injected[fault.__name__] += 1
            until(lambda: len(rig.active()) <= JOBS_A_FAULT, 180)
    until(lambda: not rig.active(), 180)
    print(f"faults: {dict(injected)}\nrefused meanwhile: {dict(rig.refusals)}")


def check_results(rig):
    database = Database(rig.settings)
    with database.read() as session:
        events = session.scalars(select(EventRow)).all()
    database.engine.dispose()
    ends = Counter(row.job for row in events if row.event["status"] not in ACTIVE)
    jobs = [rig.client.job(identifier) for identifier in rig.accepted]
    for job in jobs:
        assert (job.status, job.verification, ends[job.id]) == ("succeeded", "passed", 1), job
        library = rig.client.download(job, rig.folder / "model.so").read_bytes()
        assert hashlib.sha256(library).hexdigest() == rig.client.report(job).artifact.sha256
    until(lambda: not any((rig.data / "staging").iterdir()))
    again = sum(job.attempts > 1 for job in jobs)
    print(f"{len(jobs)} jobs accepted, each succeeded once; {again} took more than one attempt")


def main(options):
    adopt_orphans()
    with tempfile.TemporaryDirectory() as name:
        with ExitStack() as cleanup:
            rig = Rig(Path(name), options, cleanup)
            rig.api.await_workers(options.workers)
            if not options.no_tuning:
                kill_a_tuning_job(rig)
            run_faults(rig, options.jobs)
            check_results(rig)
        until(lambda: not any(map(is_alive, psutil.Process().children(recursive=True))), 10)
        assert not list(rig.scratch.glob("worker-*"))
    print("no process or scratch file is left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--embedded", action="store_true", help="SQLite and the local broker")
    parser.add_argument("--no-tuning", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        as_user = ["--map-current-user", "--keep-caps"] * (os.geteuid() != 0)
        again = [sys.executable, "-m", "tests.chaos", "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--mount", *as_user, *again])
    main(options)
