"""Examples that need large tools. `make test-integrations` installs MLflow and the generator."""

import json
import os
from pathlib import Path

from tests.servers import program
from tests.workspace import REPOSITORY, Workspace

TOOLS = Path(os.environ.get("INTEGRATIONS_BIN", REPOSITORY / ".venv/integrations/bin"))

REGISTER = """
import mlflow, onnx
model = onnx.load("model.onnx")
mlflow.onnx.log_model(model, name="net", registered_model_name="net", pip_requirements=[])
"""
READ_BACK = """
import json, sys, mlflow
mlflow.artifacts.download_artifacts(run_id=sys.argv[1], dst_path="logged")
print(json.dumps(mlflow.get_run(sys.argv[1]).data.metrics))
"""
GENERATED = """
import io, os, pathlib
from kiln import Client
from kiln.api.blobs import post_blob
from kiln.api.jobs import get_job, submit_job
from kiln.api.results import get_artifact, get_report
from kiln.models import JobRequest, Spec
from kiln.types import File

with Client(os.environ["TENSORKILN_SERVER"], raise_on_unexpected_status=True) as client:
    blob = post_blob.sync(client=client, body=File(open("model.onnx", "rb")))
    job = submit_job.sync(client=client, body=JobRequest(model=blob.digest, spec=Spec("native")))
    assert get_job.sync(job.id, client=client, wait=120).status == "succeeded"
    assert get_report.sync(job.id, client=client).verification.status == "passed"
    library = get_artifact.sync(job.id, client=client)
    pathlib.Path("model.so").write_bytes(library.payload.read())
"""


def test_a_registered_mlflow_model_is_compiled_and_logged(service, tmp_path):
    user = Workspace(tmp_path, service, "mlflow")
    user.variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    user.variables["MLFLOW_DISABLE_TELEMETRY"] = "true"
    user.write_model(850, inputs=64)  # Large enough for MLflow to keep its weights apart.
    user.run(TOOLS / "python", "-c", REGISTER)
    run = user.run(TOOLS / "python", "compile_registered_model.py", "models:/net/1").split()[-1]
    metrics = json.loads(user.run(TOOLS / "python", "-c", READ_BACK, run))
    report = json.loads((tmp_path / "logged/report.json").read_text())
    assert metrics["latency_ms"] == report["latency"]["median_ms"]
    assert "Built and verified" in (tmp_path / "logged/report.html").read_text()
    user.check_library("logged/library/model.so")


def test_a_client_generated_from_the_openapi_file_compiles_a_model(service, tmp_path):
    user = Workspace(tmp_path, service)
    flags = ["--path", REPOSITORY / "openapi/openapi.json", "--meta", "none", "--fail-on-warning"]
    zip_as_bytes = "content_type_overrides: {application/zip: application/octet-stream}"
    (tmp_path / "config.yaml").write_text(zip_as_bytes)
    flags += ["--config", "config.yaml"]
    user.run(TOOLS / "openapi-python-client", "generate", *flags, "--output-path", "kiln")
    user.run(TOOLS / "python", "-c", GENERATED)
    user.check_library("model.so")


def test_the_bazel_rule(service, tmp_path):
    user = Workspace(tmp_path / "workspace", service, "bazel")
    (user.folder / "WORKSPACE").touch()  # Debian's Bazel is older than MODULE.bazel.
    bazel = [program("bazel", "Debian's bazel-bootstrap"), "--batch"]
    bazel += [f"--output_user_root={tmp_path}/root", "build", "//:model"]
    user.check_rebuilds(
        [*bazel, "--experimental_repository_disable_download"], "bazel-bin/model.so"
    )
