"""What passes for an output, with and without evidence of how far the original moves."""

import numpy as np
import pytest

from tensorkiln_compiler.frontends.model import Traits
from tensorkiln_compiler.verify.compare import Evidence, compare, tolerance_for

WANT, NOISE, OTHER_NOISE = np.random.default_rng(0).normal(size=(3, 1000)).astype("float32")


def passes(got, want, precision="model", rounded=(), coarse=(), quantized=False):
    tolerance = tolerance_for(Traits(float_types={"float32"}, quantized=quantized), precision)
    evidence = Evidence(want, list(rounded), list(coarse))
    return compare("y", np.asarray(got, want.dtype), want, tolerance, evidence).passed


def test_without_evidence_only_a_few_roundings_pass():
    assert passes(WANT + NOISE * 1e-5, WANT)
    assert not passes(WANT + NOISE * 1e-3, WANT)
    assert passes(WANT + NOISE * 1e-3, WANT, "tf32")
    assert not passes(WANT + NOISE * 5e-3, WANT, "fp16")
    assert not passes(WANT + NOISE * 3e-2, WANT, "bf16")


def test_the_limit_follows_how_far_the_original_moves():
    evidence = {"rounded": [WANT + OTHER_NOISE * 0.015], "coarse": [WANT + OTHER_NOISE * 0.06]}
    assert passes(WANT + NOISE * 0.03, WANT, "bf16", **evidence)
    assert not passes(WANT + NOISE * 0.06, WANT, "bf16", **evidence)
    assert not passes(WANT * 0.8, WANT, "bf16", **evidence)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_softmax_over_a_vocabulary_is_judged_at_its_own_scale(dtype):
    want = np.exp(np.random.default_rng(0).normal(size=50_257))
    want = (want / want.sum()).astype(dtype)
    assert passes(want.astype("float16"), want, "fp16")
    assert not passes(np.zeros_like(want), want, "fp16")
    assert not passes(want * 0.9, want, "fp16")


def test_scores_beside_boxes_are_judged_at_their_own_scale():
    want = np.random.default_rng(0).uniform(0.1, 1, (100, 5)).astype("float32")
    want[:, :4] *= 640
    assert passes(want.astype("float16"), want, "fp16")
    assert not passes(want * [1, 1, 1, 1, 0.5], want, "fp16")


@pytest.mark.parametrize("mask", [-3e38, -1e4])
def test_one_bad_element_is_not_hidden_by_the_many_or_by_a_mask(mask):
    want = np.ones(10**5, "float32")
    want[::2] = mask
    for bad in (1.01, np.nan, np.inf):
        got = want.copy()
        got[5] = bad
        assert not passes(got, want)


def test_an_overflow_is_never_excused():
    got = np.where(np.arange(1000) == 3, np.inf, WANT)
    assert not passes(got, WANT, "fp16", rounded=[got], coarse=[got])


def test_integers_may_differ_only_where_the_reference_itself_wavers():
    want = np.array([3, 4])
    assert not passes([3, 5], want)
    assert passes([3, 5], want, coarse=[np.array([3, 5])])
    assert not passes([2, 5], want, coarse=[np.array([3, 5])])


def test_integers_that_all_waver_may_not_be_far_off():
    want, near, coarse = (np.int32(100 * WANT + noise) for noise in (0, NOISE, 4 * OTHER_NOISE))
    assert passes(near, want, "bf16", coarse=[coarse])
    assert not passes(want * 0.8, want, "bf16", coarse=[coarse])
    assert not passes(np.where(np.arange(1000) < 9, 500, near), want, "bf16", coarse=[coarse])


def test_a_real_value_that_jumps_at_a_tie_excuses_no_other():
    jumped = WANT + (np.arange(1000) == 3) * np.float32(5)
    assert passes(jumped, WANT, rounded=[WANT], coarse=[jumped])
    assert not passes(jumped * 1.001, WANT, rounded=[WANT], coarse=[jumped])


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_a_quantized_models_decisions_have_no_step_to_spare(dtype):
    want = (WANT > 0).astype(dtype)
    assert not passes(want[:1] == 0, want[:1], quantized=True)
    assert not passes(want ^ (np.arange(1000) < 20), want, quantized=True)
