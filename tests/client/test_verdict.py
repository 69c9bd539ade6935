"""What was not verified is hard to miss, in the terminal and in SARIF."""

import json
from pathlib import Path

import pytest

from tensorkiln.cli import main
from tensorkiln.cli.printing import summary
from tensorkiln.cli.verdict import diagnostics
from tensorkiln.contract.report import Verification
from tests.compiler.building import save_model
from tests.tiny_models import linear

# The original reshapes only where the inputs say 2 and 3, and no seeded ones do.
PICKY = """(T[6] x, int64[2] sizes) => (T[a, b] y) {
    wanted = Sub(sizes, offset)
    y = Reshape(x, wanted)
}"""


@pytest.fixture
def run(service, tmp_path, monkeypatch, capsys):
    def run(*words, status=0):
        assert main([*words, "--server", service.url]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def sarif_levels():
    results = json.loads(Path("d.sarif").read_text())["runs"][0]["results"]
    return [(each["ruleId"], each["level"]) for each in results]


def test_a_build_that_could_not_be_verified_warns_whatever_the_flags(run, service, tmp_path):
    model = save_model(tmp_path, PICKY, offset=[7001, 9001])
    command = ["compile", str(model), "--target", "native", "--sarif", "d.sarif"]
    for flags in ([], ["--quiet"], ["--json"]):
        assert run(*command, *flags).err.splitlines()[-1].startswith("warning [not_verified]")
        assert sarif_levels().count(("not_verified", "warning")) == 1
    assert "not_verified" in run("report", service.jobs(limit=1)[0].id).err
    assert "not_run" in run("jobs", "--limit", "1").out
    assert "warnings: not_verified" in run(*command, "--fail-on-warning", status=3).err
    assert "not_verified" not in "".join(run(*command, "--verify", "off"))
    assert ("not_verified", "warning") not in sarif_levels()


def test_a_remark_stands_beside_the_verdict(service):
    build = service.compile(linear(seed=1201).model, {"target": "native", "weights": "separate"})
    remark = "No real input was seen."
    build.report.verification = Verification(status="passed", reference="Original", reason=remark)
    assert f"\nVerification: passed (Original). {remark}\n" in summary(build.report)
    assert remark in diagnostics(build.report, build.job.spec)[-1].message
