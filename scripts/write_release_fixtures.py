"""Writes tests/release/0.1.0 with the code of that release, which it takes from git.

Run it on x86-64, with the packages of that commit's constraints.txt. Every later commit is tested
against these files, so it writes only those that are missing.
"""

import io
import json
import lzma
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

COMMIT = "2957eee"
REPOSITORY = Path(__file__).absolute().parents[1]
FIXTURES = REPOSITORY / "tests" / "release" / "0.1.0"
TARGET = "x86-64"
CLASSIFIER = """(T[{batch}, 3, 8, 8] x) => (T[{batch}, 5] y) {{
    features = Conv <pads = [1, 1, 1, 1]> (x, filters, bias)
    active = Relu(features)
    pooled = GlobalAveragePool(active)
    flat = Flatten(pooled)
    scores = MatMul(flat, head)
    y = Softmax(scores)
}}"""


def run_with_the_release() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        folders = [source / "client", source / "service", source / "worker", source]
        variables = {k: v for k, v in os.environ.items() if not k.startswith("TENSORKILN_")}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [*folders, FIXTURES.parent]))
        variables |= {
            f"TENSORKILN_{name}_DIR": f"{scratch}/{name}" for name in ("CACHE", "SCRATCH")
        }
        subprocess.run([sys.executable, __file__, scratch], env=variables, check=True)


def classifier(folder: Path, batch: str, **changes: Any) -> bytes:
    from tests.compiler.building import save_model

    weights = {"filters": (8, 3, 3, 3), "bias": (8,), "head": (8, 5)} | changes
    return save_model(folder, CLASSIFIER.format(batch=batch), **weights).read_bytes()


def running_total() -> Any:
    import torch

    class RunningTotal(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.tensor([10.0, 20.0]))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.total.add_(x) * 2

    program = torch.export.export(RunningTotal(), (torch.ones(2),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this file's path.
    return program


def use_a_service(scratch: Path, kept: Path) -> dict[str, Any]:
    """Leaves a data folder, libraries and a bundle, and gives the service's description."""
    import tensorkiln
    from tests.servers import Api, Worker, until
    from tests.tiny_models import linear, unsupported

    def token(*words: str) -> str:
        command = [sys.executable, "-m", "tensorkiln", "token", *words, "--data-dir", kept / "data"]
        return subprocess.check_output(command, text=True).strip()

    valid, revoked = token("create", "--project", "vision"), token("create", "--project", "vision")
    token("revoke", revoked.split("_")[1])
    fixed, workers = classifier(scratch, "1"), secrets.token_hex(16)
    builds = {
        "plain": (fixed, {"tuning": {"trials": 4}}),
        "symbolic": (classifier(scratch, "batch"), {"dims": {"batch": {"max": 16}}}),
        "state": (running_total(), {}),
        "separate": (fixed, {"weights": "separate"}),
    }
    with Api(kept / "data", worker_token=workers) as api, tensorkiln.Client(api.url, valid) as user:
        with Worker(api, token=workers, worker_name="builder"):
            until(user.workers)
            for name, (model, spec) in builds.items():
                output, labels = kept / f"{name}.so", {"case": name}
                job = user.compile(
                    model, spec | {"target": TARGET}, output=output, labels=labels
                ).job
            (kept / "bundle.zip").write_bytes(user.http.get(f"/v1/jobs/{job.id}/bundle").content)
            user.wait(user.submit(unsupported(), TARGET))
        until(lambda: not user.workers())
        user.submit(linear().model, TARGET)
        jobs = user.http.get("/v1/jobs").json()
        answers = {"/v1/tuning": user.http.get("/v1/tuning").json()}
        for route in (f"/v1/jobs/{job['id']}" for job in jobs if job["finished"]):
            for path in (route, f"{route}/report", f"{route}/files"):
                answers[path] = user.http.get(path).json()
            answers[f"{route}/log"] = user.http.get(f"{route}/log").text
        assert answers["/v1/tuning"], "tuning left no record"
        notes = {"token": valid, "revoked": revoked, "jobs": jobs, "answers": answers}
        (kept / "service.json").write_text(json.dumps(notes, indent=1))
        openapi: dict[str, Any] = user.http.get("/openapi.json").json()
    with closing(sqlite3.connect(kept / "data" / "tensorkiln.db")) as database:
        database.execute("VACUUM")
    return openapi


def note_results(scratch: Path, kept: Path) -> None:
    """For each library, the inputs and outputs of a few calls in a row."""
    import numpy as np

    import tensorkiln

    random = np.random.default_rng(0)
    (kept / "retrained.onnx").write_bytes(classifier(scratch, "1", head=random.normal(size=(8, 5))))
    image = (3, 8, 8)
    cases = {
        "plain": (tensorkiln.load(kept / "plain.so"), [(1, *image)]),
        "symbolic": (tensorkiln.load(kept / "symbolic.so"), [(n, *image) for n in (1, 3, 16)]),
        "state": (tensorkiln.load(kept / "state.so"), [(2,)] * 3),
        "separate": (tensorkiln.load(kept / "separate.so"), [(1, *image)]),
        "retrained": (
            tensorkiln.load(kept / "separate.so", weights=kept / "retrained.onnx"),
            [(1, *image)],
        ),
    }
    for name, (model, shapes) in cases.items():
        inputs = [random.standard_normal(shape, "float32") for shape in shapes]
        np.savez(kept / f"{name}.npz", *(array for x in inputs for array in (x, model(x))))


def pack(scratch: Path, kept: Path) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    private = [str(scratch), str(REPOSITORY), sys.prefix, f"@{socket.gethostname()}"]
    for path in filter(Path.is_file, kept.rglob("*")):
        for text in private:
            assert text.encode() not in path.read_bytes(), f"{path} holds {text}"
    with tarfile.open(FIXTURES / "stored.tar.xz", "w:xz") as archive:
        for path in sorted(kept.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def write_fixtures(scratch: Path) -> None:
    from interface import facts

    kept = scratch / "kept"
    kept.mkdir()
    FIXTURES.mkdir(exist_ok=True)
    openapi = use_a_service(scratch, kept)
    note_results(scratch, kept)
    pack(scratch, kept)
    manual = "".join(page.read_text() for page in scratch.glob("source/docs/*.md"))
    with (FIXTURES / "interface.txt").open("w") as file:
        for fact in facts(kept / "plain.so", openapi):
            if not fact.startswith("setting") or fact.partition("TENSORKILN_")[2] in manual:
                print(fact, file=file)


def write_gpu_library(scratch: Path) -> None:
    """With a CUDA graph for each size. Its PTX also serves any newer card."""
    import tensorkiln

    spec = {"target": {"kind": "cuda", "arch": "sm_80", "host": TARGET}}
    with tensorkiln.embedded_service(data_dir=scratch / "gpu") as user:
        model, dims = classifier(scratch, "batch"), {"batch": {"max": 4096}}
        user.compile(model, {**spec, "dims": dims}, output=scratch / "cuda.so")
    (FIXTURES / "cuda.so.xz").write_bytes(lzma.compress((scratch / "cuda.so").read_bytes()))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        run_with_the_release()
    else:
        for name, write in {
            "stored.tar.xz": write_fixtures,
            "cuda.so.xz": write_gpu_library,
        }.items():
            if not (FIXTURES / name).exists():
                write(Path(sys.argv[1]))
