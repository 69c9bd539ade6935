"""A job takes several sets of sample inputs, through every way in."""

import json

import numpy as np
import pytest

from tensorkiln import JobError, KilnError
from tensorkiln.cli import main
from tests.tiny_models import linear

MODEL, ROWS = linear(seed=241, rows="batch").model, [5, 300, 2]


def test_each_set_is_verified_and_timed_and_all_ways_meet_in_the_cache(service, tmp_path, capsys):
    paths = [tmp_path / f"{rows}.npz" for rows in ROWS]
    for rows, path in zip(ROWS, paths, strict=True):
        np.savez(path, x=np.ones((rows, 8), "float32"))
    build = service.compile(MODEL, "native", inputs=paths)
    report = build.report
    assert [run.dims["batch"] for run in report.verification.runs if run.inputs == "given"] == ROWS
    assert [each.input_values for each in report.latencies] == [8 * rows for rows in ROWS]
    assert report.latency == report.latencies[0] and report.signature.dims["batch"].typical == 5
    assert all(each.reference_ms for each in report.latencies)
    chart = service.report_html(build.job).partition("Latency by size")[2]
    assert chart.index("batch = 2<") < chart.index("batch = 5<") < chart.index("batch = 300<")

    (model := tmp_path / "layer.onnx").write_bytes(MODEL)
    flags = ["--target=native", "-o", str(tmp_path / "m.so"), "--server", service.url, "--json"]
    assert main(["compile", str(model), *flags, *(f"--inputs={path}" for path in paths)]) == 0
    assert json.loads(capsys.readouterr().out)["builds"][0]["job"]["cached"]
    files = [("model", MODEL), *(("inputs", path.read_bytes()) for path in paths)]
    assert service.http.post("/v1/jobs", files=files, data={"target": "native"}).json()["cached"]
    joined = service.http.get(f"/v1/jobs/{build.job.id}/inputs").content
    assert service.submit(MODEL, "native", inputs=joined).cached


def test_a_set_that_does_not_fit_is_named(service):
    sets = [{"x": np.ones((2, 8), "float32")}, {"x": np.ones((2, 9), "float32")}]
    with pytest.raises(JobError, match=r"In set 2: .*shape \[2, 9\]"):
        service.compile(MODEL, "native", inputs=sets)
    with pytest.raises(JobError, match="archive of sample inputs"):
        service.compile(MODEL, "native", inputs=b"inputs-1\0 and no more")


def test_there_is_a_limit(service):
    with pytest.raises(KilnError, match="more_inputs"):
        service.submit(MODEL, "native", inputs=[b"x"] * 17)
    files = [("model", MODEL), *[("inputs", b"x")] * 17]
    assert "over 16" in service.http.post("/v1/jobs", files=files, data={"target": "native"}).text
