"""Faults in the cache that a first call cannot show, and that verification must."""

import numpy as np
import pytest
from tvm import tirx

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.backends.cpu import cached_attention
from tensorkiln_compiler.frontends.graph import cache
from tests.compiler.building import request_for
from tests.generation.models import PROMPT, ROOM
from tests.generation.onnx_decoders import save_decoder


def report_of(folder, prompt=None):
    request = request_for(save_decoder(folder, "concat"), kv_cache={"max_length": ROOM})
    if prompt:
        request.inputs = folder / "prompt.npz"
        np.savez(request.inputs, input_ids=[prompt])
    return pipeline.compile_model(request)


def writes_from_the_start(monkeypatch):
    copy = cache._copy_rows

    class Places:
        def __getitem__(self, text_and_row):
            return text_and_row[1]

    monkeypatch.setattr(cache, "_copy_rows", lambda *given: copy(*given[:3], Places()))


def spoils_a_later_row(monkeypatch):
    copy = cache._copy_rows

    def spoil(kernel, whole, *others):
        copy(kernel, whole, *others)
        whole[0, 0, ROOM - 2, 0] = 1

    monkeypatch.setattr(cache, "_copy_rows", spoil)


def reads_too_few_keys(monkeypatch):
    keys_of = cached_attention._Writer._keys_of

    def fewer(*given):
        begin, count = keys_of(*given)
        return begin, tirx.max(tirx.min(count, ROOM - 8 - begin), 0)

    monkeypatch.setattr(cached_attention._Writer, "_keys_of", fewer)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (writes_from_the_start, "positions 19 to 19"),
        (spoils_a_later_row, f"changed row {ROOM - 2}"),
        (reads_too_few_keys, f"positions {ROOM - 1} to {ROOM - 1}"),
    ],
)
def test_a_planted_fault_fails_the_build(plant, words, monkeypatch, tmp_path):
    plant(monkeypatch)
    error = report_of(tmp_path).error
    assert error.code == "verification_failed" and words in error.detail


def test_a_given_prompt_is_compared_too(tmp_path):
    report = report_of(tmp_path, PROMPT)
    last = report.verification.runs[-1]
    assert (report.verification.status, last.inputs) == ("passed", "given")
    assert last.dims["tokens"] == len(PROMPT) and report.latency.dims["tokens"] == 1
    assert report_of(tmp_path, [1] * (ROOM + 1)).error.code == "inputs_mismatch"
