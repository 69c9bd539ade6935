"""A worker under each version of Landlock. The kernel enforces only the rights it is told of."""

import numpy as np
import pytest

import tensorkiln
from tensorkiln.cli import main
from tensorkiln_worker.sandbox import landlock
from tests.servers import Api, Worker
from tests.tiny_models import linear

# Python runs this at the start of each process. The fork server's children inherit the change.
AS_VERSION = """
import sys
if "tensorkiln_worker.fork_server" in sys.orig_argv:
    from tensorkiln_worker.sandbox import Confinement, landlock
    restrict = Confinement.restrict
    def as_version(confinement):
        version = int(open({file!r}).read())
        landlock.version = lambda: version
        restrict(confinement)
    Confinement.restrict = as_version
"""
NO_LINKER = """
import sys
if "tensorkiln_worker.fork_server" in sys.orig_argv:
    import shutil
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")
    shutil.move = refuse
"""


@pytest.fixture
def customize(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return (folder / "sitecustomize.py").write_text


def test_builds_work_at_each_version(tmp_path, customize):
    (version := tmp_path / "version").write_text("1")
    customize(AS_VERSION.format(file=str(version)))
    with Api(tmp_path / "data") as api, Worker(api, sandbox="landlock"):
        api.await_workers(1)
        for number in range(1, landlock.version() + 1):
            version.write_text(str(number))
            layer, x = linear(seed=number), np.ones((1, 8), np.float32)
            spec = {"target": "native", "weights": "separate"}
            build = api.client.compile(layer.model, spec, output=tmp_path / f"{number}.so")
            got = tensorkiln.load(build.library)(x)
            np.testing.assert_allclose(got, x @ layer.weight + layer.bias, atol=1e-5)


def test_where_a_job_could_not_finish_no_worker_starts_and_doctor_says_so(customize, capfd):
    customize(NO_LINKER)
    assert main(["doctor"]) == 2
    printed = capfd.readouterr()
    assert "FAILED  Test job" in printed.out and "cross-device link" in printed.err
