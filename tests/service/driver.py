"""Plays the client and the workers against a service, over its HTTP routes.

The service never opens a model or a library, so any bytes serve here. Real builds are in
tests/worker.
"""

import base64
import hashlib
import json
from functools import cache

from tensorkiln.contract.hardware import Gpu
from tensorkiln.contract.protocol import RECORDS, Lease, records_state
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import Kernel, ModelInfo, Report, TuningSummary
from tensorkiln.targets.probe import probe

H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    arch="sm_90",
    multiprocessors=132,
    memory_bytes=80 << 30,
    driver_cuda="13.0",
)
this_machine = cache(probe)


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def record(target="cuda/sm_90", kernel="k1", seconds=1.0, **fields):
    fixed = {"toolchain": "t1", "device": H100.name, "name": "matmul", "source": "tiled"}
    fixed |= {"settings": {"tile": seconds}, "default_seconds": 9}
    return TuningRecord(target=target, kernel=kernel, seconds=seconds, **fixed | fields)


def problem(answer, status):
    """The code of an answer that is a whole RFC 9457 problem."""
    assert answer.status_code == status, answer.text
    assert answer.headers["content-type"] == "application/problem+json"
    body = answer.json()
    assert body["status"] == status and body["title"] and body["detail"] and body["fix"]
    return body["code"]


class Driver:
    def __init__(self, http, service, token=None):
        self.http, self.service = http, service
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def acting_as(self, role, project="default"):
        token = self.service.tokens.create(role, project, "")
        self.service.tokens.refresh()
        return Driver(self.http, self.service, token)

    def call(self, method, path, headers=None, **options):
        return self.http.request(method, path, headers=self.headers | (headers or {}), **options)

    def ok(self, method, path, **options):
        answer = self.call(method, path, **options)
        assert answer.is_success, answer.text
        is_json = answer.content and "json" in answer.headers.get("content-type", "")
        return answer.json() if is_json else answer.content

    def post_job(self, model=b"model", name="model.onnx", **spec):
        data = {"spec": json.dumps({"target": "h100"} | spec)}
        return self.call("POST", "/v1/jobs", files={"model": (name, model)}, data=data)

    def submit(self, *arguments, **spec):
        answer = self.post_job(*arguments, **spec)
        assert answer.is_success, answer.text
        return answer.json()

    def job(self, job, **query):
        return self.ok("GET", f"/v1/jobs/{job['id']}", params=query)

    def join(self, name="cpu", gpu=None, version="1", **fields):
        hardware = this_machine().model_copy(update={"gpus": [gpu] if gpu else []})
        worker = {"id": name, "name": name, "state": "ready", "lanes": ["build", "tune"]}
        worker |= {"toolchain": {"compiler": version}, "tuning_toolchain": "t1"}
        worker |= {"hardware": hardware.model_dump()} | fields
        return self.ok("POST", "/v1/workers/register", json=worker)

    def try_claim(self, job, worker="cpu", lane="build"):
        return self.call("POST", f"/v1/leases/{job['id']}", json={"worker": worker, "lane": lane})

    def claim(self, *arguments):
        answer = self.try_claim(*arguments)
        assert answer.is_success, answer.text
        lease = Lease.model_validate_json(answer.content)
        lease.records += self.look_up(lease)  # The one kernel of every model here.
        return lease

    def look_up(self, lease, *kernels):
        path = f"/v1/leases/{lease.job}/{lease.attempt}/records"
        return RECORDS.validate_python(self.ok("POST", path, json={"kernels": kernels or ["k1"]}))

    def beat(self, lease, number=1, records=(), **news):
        news |= {"number": number, "records": [record.model_dump() for record in records]}
        path = f"/v1/leases/{lease.job}/{lease.attempt}/heartbeat"
        return self.ok("POST", path, json=news)["proceed"]

    def conclude(self, lease, status, **outcome):
        path = f"/v1/leases/{lease.job}/{lease.attempt}/outcome"
        return self.call("POST", path, json={"status": status} | outcome)

    def succeed(self, lease, library=b"library", tuned=(), trials=0, node="node", others=None):
        report = Report(
            model=ModelInfo(name=lease.name, sha256=lease.model[7:], size=5),
            target=lease.target,
            kernels=[Kernel(name="matmul", source="tiled", key="k1", nodes=[node])],
            tuning=TuningSummary(trials=trials),
        )
        files = {"model.so": library, "report.json": report.model_dump_json().encode()}
        files |= others or {}
        for data in files.values():
            path = f"/v1/leases/{lease.job}/{lease.attempt}/blobs/{digest(data)}"
            self.ok("PUT", path, content=data)
        state = records_state([*lease.records, *tuned], ["k1"])
        digests = {name: digest(data) for name, data in files.items()}
        outcome = {"kernels": ["k1"], "records_state": state, "verification": "not_run"}
        answer = self.conclude(lease, "succeeded", files=digests, **outcome)
        assert answer.is_success, answer.text

    def build(self, *arguments, worker="cpu", **spec):
        job = self.submit(*arguments, **spec)
        self.succeed(self.claim(job, worker), b"library of " + job["id"].encode())
        return self.job(job)

    def put_records(self, *records):
        body = [record.model_dump() for record in records]
        return self.ok("POST", "/v1/tuning", json=body)["records"]

    def woken(self):
        """The jobs whose messages wait in the local broker."""
        messages = (self.service.settings.data_dir / "queue").glob("*.msg")
        bodies = (base64.b64decode(json.loads(path.read_text())["body"]) for path in messages)
        return sorted({json.loads(body)[0][0] for body in bodies})
