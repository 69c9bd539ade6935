"""The verdict never claims more than the report does."""

import pytest

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln_service.web.report import render_report


def page(verify_off=True, spec=None, **fields):
    model = {"name": "m.onnx", "sha256": "0", "size": 1}
    built = {"model": model, "target": resolve("h100", []), "artifact": {"sha256": "0", "size": 9}}
    spec = Spec.model_validate(
        {"target": "h100", "verify": "off" if verify_off else "auto"} | (spec or {})
    )
    return render_report(Report.model_validate(built | fields), None, {}, spec)


@pytest.mark.parametrize(
    ("status", "headline"),
    [("graph_only", "Built, but not run on its target"), ("not_run", "Built, but not verified")],
)
def test_a_library_that_never_ran_is_not_called_verified(status, headline):
    html = page(verification={"status": status})
    assert headline in html and "not measured" in html and "Built and verified" not in html


def test_a_verification_that_was_wanted_and_did_not_run_is_an_alarm():
    html = page(False, verification={"status": "not_run", "reason": "The original does not run."})
    header = html[html.index('<header class="error">') : html.index("What to do next")]
    assert "could not be verified" in header and "The original does not run." in header


def test_the_verifiers_remarks_stand_beside_a_pass():
    html = page(verification={"status": "passed", "reason": "Output <y> was constant."})
    header = html[html.index('<header class="ok">') :].partition("</header>")[0]
    assert 'class="note warning"' in header and "Output &lt;y&gt; was constant." in header
    assert 'id="remarks"' not in page(verification={"status": "passed"})


def test_each_output_is_shown_with_its_inputs_and_its_limit():
    output = {"name": "y", "passed": True, "relative_l2": 0.0012, "limit": 0.0034}
    run = {"inputs": "given", "example": True, "outputs": [output]}
    html = page(verification={"status": "passed", "runs": [run]})
    assert "<td>example" in html and "0.0012" in html and "limit 0.0034" in html


def test_wrong_results_lead_with_their_fix():
    error = KilnError("verification_failed", "y differs.", "Build without `fp16`.").problem
    html = page(verification={"status": "failed"}, error=error, artifact=None)
    assert "gave wrong results" in html and ">Build without <code>fp16</code>.</li>" in html


@pytest.mark.parametrize(("original", "said"), [(5, "2.5\u00d7 faster"), (1, "2\u00d7 slower")])
def test_speed_is_told_in_both_directions(original, said):
    latency = {"median_ms": 2, "min_ms": 1, "runs": 9, "device": "d", "reference_ms": original}
    assert said in page(verification={"status": "passed"}, latency=latency)


def test_the_tuning_curve_runs_to_the_end_of_the_search():
    tuning = {"trials": 9, "seconds": 10, "curve": [(1, 200), (5, 100)], "failures": {"<b>": 2}}
    html = page(tuning=tuning)
    assert 'd="M0 5.0H10.0V5.0H50.0V52.5H100.0V52.5"' in html and "<dd>&lt;b&gt;</dd>" in html


def test_it_shows_what_was_asked_and_where_separate_weights_go():
    spec = {"precision": "bf16", "weights": "separate", "tuning": {"seconds": 90, "trials": 7}}
    spec |= {"shapes": {"x": ["rows", 8]}, "dims": {"rows": {"max": 4}}}
    weights = [{"name": "w", "dtype": "float32", "shape": [1]}]
    html = page(spec=spec, signature={"inputs": [], "outputs": [], "weights": weights})
    asked = html[html.index("What was asked") :].partition("</section>")[0]
    for fact in ("bf16", "x: rows, 8", "rows: max 4", "90 s or 7 trials", "beside the library"):
        assert fact in asked
    assert "must lie in the same folder" in html and "must lie" not in page()


@pytest.mark.parametrize("status", ["graph_only", "passed"])
def test_errors_from_a_cpu_are_not_taken_for_the_cards(status):
    run = {"inputs": "seeded", "outputs": [{"name": "y", "passed": True, "max_abs_error": 0.5}]}
    html = page(verification={"status": status, "runs": [run]})
    for said in ("Largest error, on the CPU", "the same graph built for a CPU"):
        assert (said in html) == (status == "graph_only")
