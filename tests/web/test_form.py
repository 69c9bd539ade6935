"""The form: its controls, its request and both of its commands always say the same."""

import io
import os
import re

import numpy as np
import onnx
import pytest
import torch
from playwright.sync_api import expect

from tests.compiler.quantization.models import normal, perceptron
from tests.tiny_models import linear, save_apart, unsupported
from tests.workspace import Workspace


@pytest.fixture
def user(page, service, tmp_path):
    page.goto(service.url)
    expect(page.locator("#target-note")).to_contain_text("runs and tunes")
    return Workspace(tmp_path, service)


def choose(page, *paths, finds="no unsupported operator"):
    with page.expect_response("**/v1/inspect"):
        page.get_by_label("Model file").set_input_files(paths)
    expect(page.locator("#model-facts")).to_contain_text(finds)


def drop(page, *paths):
    dropped = page.evaluate_handle(
        """(files) => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files)
                transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [[path.name, list(path.read_bytes())] for path in paths],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})


def compile_it(page, service):
    page.get_by_role("button", name="Compile").click()
    page.wait_for_url("**/jobs/*")
    return service.wait(page.url.rpartition("/")[2])


def run_commands(page, user):
    """Each must write a right library. Gives the jobs that they made."""
    for kind in ("cli", "curl"):
        for old in (*user.folder.glob("model.so"), *user.folder.glob("*.safetensors")):
            old.unlink()
        user.run("sh", "-c", page.locator(f"#{kind}").text_content())
        user.run("tensorkiln", "run", "model.so")
    return user.service.jobs(limit=2)


def test_a_file_that_is_exported_over_is_never_built_as_it_was(page, service, user):
    path = user.folder / "model.onnx"
    os.utime(path, (1e9, 1e9))
    choose(page, path)
    user.write_model(860)
    page.get_by_role("button", name="Compile").click()
    expect(page.locator("#submit-problem")).to_contain_text("changed since you chose it")
    # A browser tells of a choice only if it differs from what the control holds.
    assert page.get_by_label("Model file").input_value() == ""
    choose(page, path)
    service.download(compile_it(page, service), user.folder / "model.so")
    user.check_library("model.so")


def test_a_model_with_a_weights_file_and_a_library_with_one(page, service, user):
    save_apart(user.layer.model, path := user.folder / "model.onnx")
    choose(page, path, finds="weights files too")
    expect(page.locator("#model-problem")).to_contain_text(re.compile("onnx.data.*Drop those"))
    drop(page, user.folder / "model.onnx.data")
    expect(page.get_by_label("Shape of x")).to_be_visible()
    page.get_by_text("More options").click()
    page.get_by_role("combobox", name="Weights").select_option("separate")
    job = compile_it(page, service)
    expect(page.locator(".next")).to_contain_text("must lie in the same folder")
    page.get_by_role("link", name="Build again with changes").click()
    expect(page.locator("#model-name")).to_have_text("model.onnx, model.onnx.data")
    assert [(each.model, each.cached) for each in run_commands(page, user)] == [
        (job.model, True)
    ] * 2

    choose(page, user.folder / "model.onnx.data", path)
    choose(page, path, finds="weights files too")  # The weights of an earlier export are not kept.


def test_the_curl_line_says_why_a_build_failed_and_keeps_the_earlier_library(page, user):
    (user.folder / "model.onnx").write_bytes(unsupported())
    (user.folder / "model.so").write_text("earlier")
    command = f"exec 2>&1\n{page.locator('#curl').text_content()}"
    assert "Mystery" in user.run("sh", "-c", command, succeeds=False)
    assert [path.read_text() for path in user.folder.glob("model.so*")] == ["earlier"]


def test_building_again_shows_all_that_it_carries(page, service, user):
    spec = {"target": "x86-64", "tuning": {"trials": 1}}
    first = service.compile(
        user.layer.model, spec, inputs={"x": np.ones((1, 8))}, name="model.onnx"
    )
    page.goto(f"{service.url}/?from={first.job.id}")
    expect(page.get_by_label("Trials")).to_have_value("1")
    expect(page.get_by_label("Budget in seconds")).to_have_value("")
    expect(page.locator("#samples")).to_contain_text("those of the earlier job")
    for job in run_commands(page, user):
        assert (job.spec, job.inputs) == (first.job.spec, first.job.inputs)

    page.get_by_role("button", name="Remove the samples").click()
    page.get_by_label("Trials").fill("")
    expect(page.locator("#cli")).to_contain_text("--tune 60")
    expect(page.locator("#curl")).to_contain_text('"seconds":60')
    assert not re.search("inputs|trials", page.locator("aside").text_content())
    page.get_by_role("combobox", name="Tuning").select_option("reuse")
    job = compile_it(page, service)
    assert (job.inputs, job.spec.tuning.trials) == (None, None)


@pytest.mark.parametrize("from_memory", [True, False])
def test_back_and_a_second_drop_keep_everything(page, service, user, from_memory):
    user.write_model(861, rows="batch")
    np.savez(user.folder / "x.npz", x=np.ones((2, 8)))
    drop(page, user.folder / "model.onnx")
    page.get_by_label("max of batch").fill("4")
    page.get_by_role("combobox", name="Target").fill("x86-64")
    page.get_by_role("combobox", name="Precision").select_option("fp16")
    drop(page, user.folder / "x.npz")
    with page.expect_response("**/v1/inspect"):
        drop(page, user.folder / "model.onnx")
    expect(page.locator("#model-name")).to_have_text("model.onnx")
    expect(page.locator("#samples")).to_contain_text("x.npz")
    command = page.locator("#cli").text_content()
    job = compile_it(page, service)
    assert job.inputs and job.spec.dims["batch"].max == 4

    with page.expect_event("framenavigated"):
        page.evaluate("history.back()")
    if not from_memory:
        page.reload()
    expect(page.get_by_label("Shape of x")).to_have_value("batch, 8")
    expect(page.get_by_label("max of batch")).to_have_value("4")
    expect(page.get_by_role("combobox", name="Target")).to_have_value("x86-64")
    assert page.locator("#cli").text_content() == command
    with page.expect_request("**/v1/jobs") as sent:
        page.evaluate("document.getElementById('submit').click()")
    again = sent.value.post_data_json
    assert (again["model"], again["inputs"], again["spec"]["target"]) == (
        job.model,
        job.inputs,
        "x86-64",
    )


def test_limits_are_offered_for_the_symbols_that_are_left(page, user):
    class Sum(torch.nn.Module):
        def forward(self, a, b):
            return a + b

    rows = {0: torch.export.Dim("rows", min=3, max=32)}
    example = (torch.ones(4, 16), torch.ones(4, 16))
    torch.export.save(
        torch.export.export(Sum(), example, dynamic_shapes=(rows, rows)), file := io.BytesIO()
    )
    (user.folder / "sum.pt2").write_bytes(file.getvalue())
    choose(page, user.folder / "sum.pt2")
    expect(page.locator("#dims")).to_contain_text("exported for 3 to 32")
    for typed, symbol in (("batchx16", "batch"), ("max_lenx16", "max_len"), ("[box x 16]", "box")):
        page.get_by_label("Shape of a").fill(typed)
        expect(page.locator("#dims td:first-child")).to_have_text(f"{symbol}exported for 3 to 32")
    page.get_by_label("max of box").fill("8")
    page.get_by_label("Shape of a").fill("4x16")
    expect(page.locator("#dims")).to_be_empty()
    assert "--dim" not in page.locator("#cli").text_content()


def test_the_target_search_finds_what_the_service_accepts(page, user):
    for typed, name in {
        "geforce 4090": "4090",
        "NVIDIA GeForce RTX 4090": "4090",
        "Tesla T4": "t4",
    }.items():
        page.get_by_role("combobox", name="Target").fill(typed)
        expect(page.get_by_role("listbox").get_by_role("option").first).to_contain_text(name)
        expect(page.locator("#target-note")).to_contain_text("builds")


def test_messages_name_controls(page, service, user):
    def refusal():
        page.get_by_role("button", name="Compile").click()
        return expect(page.locator("#submit-problem"))

    model = onnx.load_from_string(linear(rows="batch").model)
    (user.folder / "model.onnx").write_bytes(model.SerializeToString())
    choose(page, user.folder / "model.onnx")
    page.get_by_text("More options").click()
    page.get_by_label("Labels").fill("my team=vision")
    refusal().to_contain_text("In \u201cLabels\u201d, \u201cmy team\u201d")
    page.get_by_label("Labels").fill("team = vision")
    page.get_by_label("min of batch").fill("9")
    page.get_by_label("max of batch").fill("2")
    refusal().to_contain_text("In \u201cSize limits\u201d")
    page.get_by_label("max of batch").fill("1" + "0" * 20)
    refusal().to_contain_text("\u201cLargest\u201d of 'batch'")

    model.graph.input[0].type.tensor_type.ClearField("shape")
    (user.folder / "model.onnx").write_bytes(model.SerializeToString())
    choose(page, user.folder / "model.onnx")
    assert compile_it(page, service).labels == {"team": "vision"}
    expect(page.locator(".next")).to_contain_text("Type it under \u201cShape\u201d")
    assert '"shapes"' not in page.locator("#report").text_content()


def test_the_report_says_what_was_asked_and_whose_errors_it_shows(page, service):
    job = service.compile(linear(seed=862).model, {"target": "t4", "precision": "fp16"}).job
    page.goto(f"{service.url}/jobs/{job.id}")
    expect(page.locator("#asked")).to_contain_text("Precisionfp16")
    expect(page.locator(".figures")).to_contain_text("Largest error, on the CPU")


def test_an_eight_bit_build_from_the_form_and_from_both_commands(page, service, user):
    model = perceptron(user.folder)
    np.savez(user.folder / "rows.npz", x=normal(16, 64))
    choose(page, model)
    expect(page.get_by_label("Calibration samples (.npz)")).to_be_hidden()
    page.get_by_label("Precision").select_option("int8")
    page.get_by_role("button", name="Compile").click()
    expect(page.locator("#submit-problem")).to_contain_text("“Calibration samples”")
    page.get_by_label("Calibration samples (.npz)").set_input_files(user.folder / "rows.npz")
    page.get_by_role("combobox", name="Accuracy").select_option("cosine")
    page.get_by_role("spinbutton", name="Limit").fill("0.99")
    page.get_by_label("Keep in float").fill("th*")
    job = compile_it(page, service)
    assert (job.spec.accuracy.limit, job.spec.keep_precision) == (0.99, ["th*"])
    chart = page.locator("#quantization")
    expect(chart).to_contain_text("12 for calibration, and 4 held out")
    expect(chart).to_contain_text(re.compile(r"second\s+int8.*third\s+fp32 kept as asked", re.S))
    page.get_by_role("link", name="Build again with changes").click()
    expect(page.locator("#calibrated")).to_contain_text("those of the earlier job")
    repeats = [(each.calibration, each.cached) for each in run_commands(page, user)]
    assert repeats == [(job.calibration, True)] * 2
