"""A user's folder, with a model in it and a service to talk to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorkiln
from tests.tiny_models import linear, save_apart, unsupported

REPOSITORY = Path(__file__).parents[1]


class Workspace:
    def __init__(self, folder, service, example=None):
        self.folder, self.service = folder, service
        if example:
            shutil.copytree(REPOSITORY / "examples" / example, folder, dirs_exist_ok=True)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.variables = os.environ | {"PATH": path, "TENSORKILN_SERVER": service.url}
        self.write_model(830)

    def write_model(self, seed, **sizes):
        self.layer = linear(seed, **sizes)
        (self.folder / "model.onnx").write_bytes(self.layer.model)

    def run(self, *command, succeeds=True):
        options = {"cwd": self.folder, "env": self.variables, "text": True}
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **options)
        assert (done.returncode == 0) == succeeds, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def check_library(self, path):
        # The loader would hand back an earlier library of the same path.
        copy = shutil.copy(self.folder / path, self.folder / f"{os.urandom(4).hex()}.loaded")
        x = np.ones((1, len(self.layer.weight)), np.float32)
        wanted = x @ self.layer.weight + self.layer.bias
        np.testing.assert_allclose(tensorkiln.load(copy)(x), wanted, atol=1e-4)

    def check_weights_file_counts(self, command, library):
        save_apart(self.layer.model, self.folder / "model.onnx")
        self.run(*command)
        self.layer = linear(832)
        (elsewhere := self.folder / "export").mkdir()
        save_apart(self.layer.model, elsewhere / "model.onnx")
        shutil.copyfile(elsewhere / "model.onnx.data", self.folder / "model.onnx.data")
        self.run(*command)
        self.check_library(library)

    def check_rebuilds(self, command, library):
        """A second build does nothing, a changed model builds again, and a bad one fails."""
        self.run(*command)
        self.check_library(library)
        latest = self.service.jobs(limit=1)[0].id
        self.run(*command)
        assert self.service.jobs(limit=1)[0].id == latest
        self.write_model(831)
        self.run(*command)
        self.check_library(library)
        self.check_weights_file_counts(command, library)
        (self.folder / "model.onnx").write_bytes(unsupported())
        for _ in range(2):
            self.run(*command, succeeds=False)
