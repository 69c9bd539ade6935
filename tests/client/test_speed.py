"""What may be said of two builds' times, and the gate that rests on it."""

import json

import pytest

from tensorkiln.cli import main
from tensorkiln.cli.gates import Gates
from tensorkiln.contract.speed import compare_speed, latency_of
from tests.tiny_models import linear

LAYER = linear(seed=221, rows="batch")


@pytest.fixture(scope="module")
def build(service):
    return service.compile(LAYER.model, "native")


@pytest.fixture
def timed(build):
    def report(low, median, high, **changes):
        figures = {"median_ms": median, "spread_ms": (low, high), "unreliable": False}
        figures["reference_ms"] = 20
        latency = build.report.latency.model_copy(update=figures | changes)
        return build.report.model_copy(update={"latency": latency})

    return report


def test_a_report_says_how_its_time_was_taken(build):
    latency, kernels = build.report.latency, build.report.kernels
    assert latency.min_ms <= latency.spread_ms[0] <= latency.median_ms <= latency.spread_ms[1]
    assert latency.reference_ms <= latency.reference_spread_ms[0]
    assert latency.circumstances() == f"on seeded inputs, at batch={latency.dims['batch']}"
    assert 0 < sum(each.time_us * each.calls for each in kernels) <= 1e3 * latency.median_ms + 0.01


def test_the_spread_leaves_out_a_tenth_at_each_end():
    assert latency_of([n / 1e3 for n in range(100, 0, -1)], "").spread_ms == (11, 90)


@pytest.mark.parametrize(
    ("figures", "changes", "outcome", "reason"),
    [
        ((13, 15, 16), {}, "slower", "1.5 times as slow"),
        ((4, 5, 8), {}, "faster", "2 times as fast"),
        ((11, 15.6, 20), {}, "alike", "overlap"),
        ((13, 15, 16), {"reference_ms": 30}, "alike", "the original's time has moved"),
        ((19, 20, 21), {"reference_ms": 30}, "slower", "2 times as slow"),
        ((6, 7, 8), {"reference_ms": 14}, "alike", "the original's time has moved"),
        ((40, 50, 60), {"dims": {"batch": 430}}, "unknown", "different sizes"),
        ((40, 50, 60), {"device": "other"}, "unknown", "different devices"),
        ((40, 50, 60), {"unreliable": True}, "unknown", "unreliable"),
        ((40, 50, 60), {"spread_ms": None}, "unknown", "no spread"),
        ((40, 50, 60), {"inputs": "sha256:0", "depends_on_data": True}, "unknown", "the data"),
        ((40, 50, 60), {"inputs": "sha256:0"}, "slower", "5 times"),
    ],
)
def test_a_verdict_needs_the_same_work_and_spreads_that_part(
    timed, figures, changes, outcome, reason
):
    verdict = compare_speed(timed(9, 10, 12), timed(*figures, **changes))
    assert verdict.outcome == outcome and reason in verdict.reason


@pytest.mark.parametrize(
    ("figures", "most", "misses"),
    [
        ((13, 15, 16), None, True),
        ((13, 15, 16), 1.6, False),
        ((11, 15, 16), None, False),
        ((9, 10, 12), 0.5, True),
    ],
)
def test_the_baseline_gate(build, timed, figures, most, misses):
    gates = Gates(baseline=timed(9, 10, 12), max_slowdown=most)
    assert bool(gates.missed(timed(*figures), build.job.spec, [])) == misses


def test_a_gate_says_when_its_figure_is_unreliable(build, timed):
    (miss,) = Gates(max_latency_ms=1).missed(timed(9, 10, 12, unreliable=True), build.job.spec, [])
    assert "unreliable" in miss.message and "--cache refresh" in miss.fix


def test_the_baseline_is_a_job_or_a_report(service, build, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layer.onnx").write_bytes(LAYER.model)
    (tmp_path / "old.json").write_text(build.report.model_dump_json(), "utf-16")
    command = ["compile", "layer.onnx", "--target", "native", "--server", service.url, "--json"]
    for baseline in (build.job.id, "old.json"):
        assert main([*command, "--baseline", baseline, "--dim", "batch=:77:"]) == 3
        (missed,) = json.loads(capsys.readouterr().out)["builds"][0]["missed_gates"]
        assert "cannot be held to --baseline" in missed and not (tmp_path / "model.so").exists()
    for flags, code in [
        (["--max-slowdown", "2"], "invalid_request"),
        (["--baseline", "old.json", "--target", "h100"], "invalid_request"),
        (["--baseline", "layer.onnx"], "file_unreadable"),
        (["--baseline", "0" * 24], "job_not_found"),
        (["--baseline", "old.json", "--report", "old.json"], "file_unwritable"),
    ]:
        assert main([*command, *flags]) == 2
        assert json.loads(capsys.readouterr().out)["error"]["code"] == code


def test_refresh_builds_again_and_then_answers_for_the_cache(service, build):
    spec = {"target": "native", "cache": "refresh"}
    jobs = [service.submit(LAYER.model, spec) for _ in range(2)]
    reports = [service.report(service.wait(job)) for job in jobs]
    assert not any(service.job(job).cached for job in jobs)
    assert {each.artifact.sha256 for each in reports} == {build.report.artifact.sha256}
    later = service.compile(LAYER.model, "native")
    assert later.job.cached and later.report.stages == reports[1].stages


@pytest.mark.parametrize(
    ("operator", "depends"), [("NonZero", True), ("aten.nonzero.default", True), ("Relu", False)]
)
def test_an_operator_whose_work_depends_on_the_data_is_noticed(build, operator, depends):
    model = build.report.model.model_copy(update={"operators": {operator: 1}})
    assert build.report.model_copy(update={"model": model}).depends_on_data() == depends
