"""The choice of a token from logits, on the host. test_on_cuda.py has that on a card."""

import numpy as np
import pytest
import torch
import transformers

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.loading.c_entry import EntryError
from tensorkiln.loading.model import Opening
from tensorkiln.loading.sampling import Sampling
from tensorkiln.loading.tvm_model import TvmModel
from tests.generation.models import PROMPT
from tests.generation.picking import GREEDY, SAMPLINGS, check_extremes, check_picks, pick


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(2, 40, 1), (0.7, 5, 1), (1.5, 20, 0.7)]
)
def test_samples_follow_the_distribution_of_transformers(model, temperature, top_k, top_p):
    logits = 2 * np.random.default_rng(0).standard_normal((1, 40), "float32")
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits))
    scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    chances = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    sampling, rows = Sampling(temperature, top_k, top_p), logits.repeat(250, 0)
    evenly = (np.arange(5000).reshape(-1, 250) + 0.5) / 5000
    tokens = np.ravel([pick(model, rows, sampling, uniforms) for uniforms in evenly])
    counts = np.bincount(tokens, minlength=40)
    assert np.abs(counts - 5000 * chances).max() <= 1 and not counts[chances == 0].any()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_library_picks_as_numpy_does(model, dtype):
    check_picks(model, 5001, 40, dtype, [GREEDY, *SAMPLINGS])


def test_ties_and_logits_that_are_not_numbers(model):
    check_extremes(model, 50)
    with pytest.raises(KilnError, match="logits hold nan"):
        GREEDY.pick(np.array([1, np.nan, 2], "float32"), 0)


def test_generate_says_what_to_do_about_nan(model):
    tokens = model.generate(PROMPT, 3)
    next(tokens)
    for name, array in model.state.items():
        model._entry.set(name, np.full_like(array, np.nan))
    with pytest.raises(KilnError, match="logits hold nan") as caught:
        next(tokens)
    assert caught.value.problem.code == "run_failed" and "bfloat16" in caught.value.problem.fix


@pytest.mark.parametrize(
    ("shape", "dtype", "sampling", "uniforms", "words"),
    [
        ((1, 4), "int32", GREEDY, [0], "must be float32"),
        ((1, 0), "float32", GREEDY, [0], "last size is 0"),
        ((3, 4), "float32", GREEDY, [0, 0], "3 rows of logits cannot be those of 2"),
        ((257, 4), "float32", GREEDY, [0] * 257, "texts is 257"),
        ((1, 4), "float32", Sampling(np.nan, 0, 1), [0], "`temperature` is"),
        ((1, 4), "float32", Sampling(1, -1, 1), [0], "`top_k` is"),
        ((1, 4), "float32", Sampling(1, 0, 2), [0], "`top_p` is"),
        ((1, 4), "float32", Sampling(1, 0, 1), [np.nan], "a uniform number"),
    ],
)
def test_a_bad_argument(model, shape, dtype, sampling, uniforms, words):
    with pytest.raises(EntryError, match=words):
        pick(model, np.zeros(shape, dtype), sampling, uniforms)


def test_a_library_gives_the_same_samples_through_tvm(llama_library, tmp_path):
    """As on a system with no C entry. A loaded file serves only one of its two entries."""
    (copy := tmp_path / "copy.so").write_bytes(llama_library.read_bytes())
    options = {"top_k": 30, "top_p": 0.9, "seed": 3}
    with tensorkiln.load(llama_library) as model, TvmModel(copy, Opening()) as other:
        assert list(other.generate(PROMPT, 9, **options)) == list(
            model.generate(PROMPT, 9, **options)
        )
