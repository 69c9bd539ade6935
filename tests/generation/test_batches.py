"""A cache that holds several texts, each at its own position."""

import functools

import numpy as np
import pytest

import tensorkiln
from tensorkiln import KilnError
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.graph import cache
from tests.compiler.building import request_for
from tests.generation.models import (
    FAMILIES,
    PROMPTS,
    ROOM,
    built,
    causal_lm,
    exported,
    own_tokens,
    sources_of,
    texts_of,
    tokens_of,
)
from tests.generation.onnx_decoders import save_decoder


@pytest.fixture(scope="module")
def build(llama, tmp_path_factory):
    return built(exported(llama, tmp_path_factory.mktemp("batch"), batch=3), batch=3)


@pytest.fixture
def batch(build):
    with tensorkiln.load(build[1]) as loaded:
        yield loaded


def test_a_batch_is_verified_and_reads_its_cache_in_place(build):
    report, _ = build
    assert (report.verification.status, len(report.verification.runs)) == ("passed", 6)
    assert "cpu.cached_attention" in sources_of(report)


def test_texts_that_stop_at_different_times_get_the_tokens_of_transformers(llama, batch, model):
    """There is one more than the batch holds. A library for one text takes them in turn."""
    whole = [own_tokens(llama, prompt, 20) for prompt in PROMPTS]
    stops = {whole[0][3], whole[2][9]}
    ends = [next((n for n, token in enumerate(text, 1) if token in stops), 20) for text in whole]
    wanted = [text[:end] for text, end in zip(whole, ends, strict=True)]
    assert len(set(ends[:3])) == 3
    assert texts_of(batch, PROMPTS, 20, stop_tokens=stops) == wanted
    assert texts_of(model, PROMPTS, 20, stop_tokens=stops) == wanted


def test_each_text_has_the_samples_and_the_very_cache_that_it_has_alone(batch):
    prompts, seeds = PROMPTS[:3], [4, 5, 6]
    texts = texts_of(batch, prompts, 12, top_p=0.9, seed=seeds)
    together = batch.state
    for place, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        assert list(batch.generate(prompt, 12, top_p=0.9, seed=seed)) == texts[place]
        for name, alone in batch.state.items():
            rows = slice(len(prompt) + 11)
            np.testing.assert_array_equal(alone[0, :, rows], together[name][place, :, rows])
    assert texts_of(batch, prompts, 12, top_p=0.9, seed=5)[1] == texts[1]
    first, second = texts_of(batch, [prompts[0]] * 2, 30, temperature=2)
    assert first != second


def test_a_text_that_fills_the_cache_does_not_cut_the_others_short(llama, batch):
    prompts, texts = [PROMPTS[0], list(range(ROOM - 2))], [[], []]
    with pytest.raises(KilnError, match="3 were made for prompt 1"):
        for number, token in batch.generate_batch(prompts, 10):
            texts[number].append(token)
    assert texts == [own_tokens(llama, prompts[0], 10), own_tokens(llama, prompts[1], 3)]


def test_one_text_that_does_not_fit_keeps_all_from_writing(batch):
    with pytest.raises(KilnError, match=f"position {ROOM}"):
        batch(np.ones((3, 2), "int64"), np.array([0, ROOM - 1, 3]))
    assert not any(array.any() for array in batch.state.values())


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ([1, 2], {}, "not a list of lists"),
        (["a", "b"], {}, "not a list of lists"),
        (None, {}, "not a list of lists"),
        ([[1], []], {}, "Prompt 1 is"),
        ([[1], [1] * (ROOM + 1)], {}, f"Prompt 1 has {ROOM + 1} tokens"),
        ([[1], [2]], {"seed": [1]}, "`seed` is"),
    ],
)
def test_bad_prompts(batch, prompts, options, words):
    with pytest.raises(KilnError, match=words):
        batch.generate_batch(prompts, 1, **options)


@pytest.mark.long
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama"}))
def test_other_families(family, tmp_path):
    model = causal_lm(family)
    report, library = built(exported(model, tmp_path, batch=2), batch=2)
    assert report.verification.status == "passed" and "cpu.cached_attention" in sources_of(report)
    with tensorkiln.load(library) as loaded:
        assert texts_of(loaded, PROMPTS, 20) == [own_tokens(model, each, 20) for each in PROMPTS]


# Rotary embeddings at given positions, for which ONNX Runtime needs heads of 16.
_ROTARY = {
    "num_heads = 4, kv_num_heads = 2": "num_heads = 2, kv_num_heads = 1, do_rotary = 1",
    "2, past, 8": "1, past, 16",
    "count = ": "cos, sin, _c, _d = Split<axis = 1, num_outputs = 4>(positions)  count = ",
    "lasts, all)": "lasts, all, cos, sin, position_ids)",
}


@pytest.mark.parametrize(
    ("form", "size"),
    [("group_query", "batch"), pytest.param("tensor_scatter", "3", marks=pytest.mark.long)],
)
def test_onnx_with_a_position_for_each_text(form, size, tmp_path):
    def edited(text):
        return functools.reduce(lambda text, pair: text.replace(*pair), _ROTARY.items(), text)

    alone = built(save_decoder(tmp_path, form, edited), verify="off")[1]
    wanted = [tokens_of(alone, 20, prompt) for prompt in PROMPTS]
    path = save_decoder(tmp_path, form, lambda text: edited(text).replace("[batch", f"[{size}"))
    report, library = built(path, batch=3)
    assert report.verification.status == "passed" and "cpu.cached_attention" in sources_of(report)
    assert report.verification.runs[-1].dims["position"] == ROOM - 1
    with tensorkiln.load(library) as loaded:
        assert texts_of(loaded, PROMPTS, 20) == wanted


def error_of(path):
    return pipeline.compile_model(
        request_for(path, kv_cache={"max_length": ROOM, "batch": 3})
    ).error


def test_verification_sees_a_text_that_is_written_at_the_positions_of_another(
    monkeypatch, tmp_path
):
    copy = cache._copy_rows

    class FirstTexts:
        def __init__(self, places):
            self.places = places

        def __getitem__(self, text_and_row):
            return self.places[0, text_and_row[1]]

    monkeypatch.setattr(cache, "_copy_rows", lambda *given: copy(*given[:3], FirstTexts(given[3])))
    error = error_of(save_decoder(tmp_path, "tensor_scatter"))
    assert error.code == "verification_failed" and "positions 19 to 19" in error.detail


def test_what_cannot_hold_a_batch_says_why(llama_file, tmp_path):
    assert "a batch of 1, but `kv_cache.batch` is 3" in error_of(llama_file).detail
    assert "`kv_cache.batch` must be 1" in error_of(save_decoder(tmp_path, "concat")).detail
    with pytest.raises(KilnError, match="takes no `position_ids`"):
        exported(causal_lm("bloom"), tmp_path, batch=2)
