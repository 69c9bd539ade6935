"""Each of ONNX's ways to keep a cache becomes state, and what cannot says why."""

import numpy as np
import onnxruntime
import pytest

import tensorkiln
from tensorkiln_compiler import pipeline
from tests.compiler.building import request_for, save_model
from tests.generation.models import PROMPT, ROOM, built, sources_of, tokens_of
from tests.generation.onnx_decoders import DEPTH, FORMS, SHARED, save_decoder


def tokens_without_cache(path, count):
    """ONNX Runtime's, from the whole text each time."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session, text = onnxruntime.InferenceSession(path, options), list(PROMPT)
    empty = np.zeros((1, SHARED, 0, DEPTH), "float32")
    for _ in range(count):
        ids = np.array([text])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "past_key": empty}
        feed |= {"position_ids": np.arange(len(text))[None], "past_value": empty}
        text.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    return text[len(PROMPT) :]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_tokens_of_onnx_runtime(form, tmp_path):
    # All but one compute the same, as only GroupQueryAttention has a window here.
    wanted = tokens_without_cache(save_decoder(tmp_path, form if "group" in form else "concat"), 40)
    report, library = built(save_decoder(tmp_path, form))
    assert (report.verification.status, len(report.verification.runs)) == ("passed", 6)
    assert report.signature.state == {"past_key": "present_key", "past_value": "present_value"}
    assert "cpu.cached_attention" in sources_of(report)
    assert len(set(wanted)) > 8 and tokens_of(library, 40) == wanted


@pytest.mark.parametrize("form", ["concat", pytest.param("group_query", marks=pytest.mark.long)])
def test_a_cache_in_float16(form, tmp_path):
    path = save_decoder(tmp_path, form)
    report, library = built(path, kv_cache={"max_length": ROOM, "precision": "fp16"})
    assert (report.verification.status, len(report.verification.runs)) == ("passed", 6)
    assert "cpu.cached_attention" in sources_of(report)
    assert {array.dtype.name for array in tensorkiln.load(library).state.values()} == {"float16"}
    assert tokens_of(library, 12) == tokens_without_cache(path, 12)


def test_attention_that_no_kernel_fits_is_right_and_is_reported(tmp_path):
    def edit(text):
        return text.replace("ah = MatMul(weights, vr)", "w = Sqrt(weights)  ah = MatMul(w, vr)")

    path = save_decoder(tmp_path, "concat", edit)
    report, library = built(path)
    assert "attention_not_fused" in {note.code for note in report.diagnostics}
    assert tokens_of(library, 20) == tokens_without_cache(path, 20)


def error_of(path, room=ROOM):
    return pipeline.compile_model(request_for(path, kv_cache={"max_length": room})).error


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("int64[batch, tokens] input_ids", "int64[batch, 3] input_ids", "always has 3 tokens"),
        ("position_ids", "places_of_tokens", "No step could give the input 'places_of_tokens'"),
        ("(past_key, kh)", "(kh, past_key)", "writes the cache 'past_key'"),
        ("float[?, ?, ?, ?] present_key, ", "", "does not return the cache 'past_key'"),
        (
            "logits = MatMul(a, wo)",
            "old = ReduceSum<keepdims = 0>(past_key)  b = Add(a, old)  logits = MatMul(b, wo)",
            "reads 'past_key' as it was before",
        ),
    ],
    ids=["tokens", "input", "prepends", "dropped", "stale"],
)
def test_a_model_that_does_not_suit_is_refused(old, new, words, tmp_path):
    error = error_of(save_decoder(tmp_path, "concat", lambda text: text.replace(old, new)))
    assert error.code == "unsupported_cache" and words in error.detail


def test_a_cache_of_another_length(tmp_path):
    error = error_of(save_decoder(tmp_path, "tensor_scatter"), ROOM + 1)
    assert error.code == "bad_shape" and f"room for {ROOM} tokens" in error.detail


def test_a_model_with_no_cache(tmp_path):
    error = error_of(save_model(tmp_path, "(T[4] x) => (T[4] y) { y = Relu(x) }"))
    assert error.code == "unsupported_cache" and "takes no keys and values" in error.detail
