"""Compiles and verifies published models through a service, from ONNX and from .pt2."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

from tensorkiln.sdk.embedded import embedded_service
from tests.zoo.models import MODELS


def exported(name, folder):
    """The model's file and its sample inputs, made on the first run and kept."""
    path, inputs = folder / name, folder / f"{name}.npz"
    if not path.exists():
        torch.manual_seed(0)
        if arrays := MODELS[name]().save(path, path.suffix[1:]):
            np.savez(inputs, *arrays)
    return path, inputs if inputs.exists() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--target", default="native")
    parser.add_argument("--folder", type=Path, default=Path("build/zoo"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    with embedded_service(data_dir=args.folder / "service") as client:
        for name in args.names:
            path, inputs = exported(name, args.folder)
            job = client.wait(client.submit(path, {"target": args.target}, inputs=inputs))
            verification = client.report(job.id).verification
            errors = [check.relative_l2 or 0 for run in verification.runs for check in run.outputs]
            finding = (
                job.error.detail
                if job.error
                else f"relative L2 at most {max(errors, default=0):.1e}"
            )
            print(
                f"{name:24}{verification.status:12}{len(verification.runs)} runs, {finding}",
                flush=True,
            )
            failures += verification.status not in ("passed", "graph_only")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
