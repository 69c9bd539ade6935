"""Compiles a model from the MLflow registry, and logs the library, the report and its figures.

    python compile_registered_model.py models:/classifier/1 --target h100

It reads MLFLOW_TRACKING_URI, TENSORKILN_SERVER and TENSORKILN_TOKEN.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import mlflow

import tensorkiln


def model_file(uri: str, folder: Path) -> Path:
    root = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
    found = [*root.rglob("*.onnx"), *root.rglob("*.pt2")]
    if len(found) != 1:
        sys.exit(f"{uri} has {len(found)} ONNX or .pt2 files. Log it with mlflow.onnx.log_model.")
    if list(found[0].parent.glob("*.data")):
        # MLflow keeps large weights in a file beside the graph, so both go in one archive.
        return Path(shutil.make_archive(str(folder / "model"), "zip", found[0].parent))
    return found[0]


def log_report(client: tensorkiln.Client, job: tensorkiln.Job, report: tensorkiln.Report) -> None:
    mlflow.set_tags({"tensorkiln.job": job.id, "verification": report.verification.status})
    mlflow.log_dict(report.model_dump(mode="json"), "report.json")
    mlflow.log_text(client.report_html(job), "report.html")
    figures = {
        "build_seconds": sum(stage.seconds for stage in report.stages),
        "library_bytes": report.artifact and report.artifact.size,
        "latency_ms": report.latency and report.latency.median_ms,
        "original_latency_ms": report.latency and report.latency.reference_ms,
    }
    mlflow.log_metrics({name: value for name, value in figures.items() if value is not None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("uri", help="such as models:/classifier/1 or models:/classifier@champion")
    parser.add_argument("--target", default="native")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as downloads,
        tempfile.TemporaryDirectory() as library,
        tensorkiln.Client() as client,
        mlflow.start_run(run_name=f"compile for {options.target}") as run,
    ):
        mlflow.log_params({"model": options.uri, "target": options.target})
        try:
            build = client.compile(
                model_file(options.uri, Path(downloads)),
                options.target,
                output=Path(library, "model.so"),
                labels={"mlflow.run": run.info.run_id},
            )
        except tensorkiln.JobError as error:
            log_report(client, error.job, error.report)
            raise
        log_report(client, build.job, build.report)
        mlflow.log_artifacts(library, "library")
        print(run.info.run_id)


if __name__ == "__main__":
    main()
