"""Which measurements count as disturbed, and what is done about one."""

import itertools

import pytest

from tensorkiln_compiler.profiling.turns import Timing, time_in_turns

CALM = [0.010, 0.0101, 0.0102, 0.0103]


@pytest.mark.parametrize(
    ("timing", "is_disturbed"),
    [
        (Timing([CALM] * 3, 4), False),
        (Timing([CALM, CALM, [*CALM, 1]]), False),
        (Timing([CALM, CALM, [1.4 * each for each in CALM]]), True),
        (Timing([[0.01, 0.01, 0.012, 0.03, 0.03]] * 3), True),
        (Timing([CALM] * 3, 40), True),
    ],
    ids=["calm", "one slow call", "drift", "scatter", "evenly shared core"],
)
def test_disturbances(timing, is_disturbed):
    assert timing.is_disturbed == is_disturbed


def test_sides_take_turns_and_a_disturbed_run_is_repeated_once():
    order, seconds = [], itertools.chain([100, 900, 100], itertools.repeat(200))

    def ours(_):
        order.append("ours")
        return [next(seconds)]

    first, _ = time_in_turns([ours, lambda _: order.append("theirs") or [1]])
    assert order == ["ours", "theirs"] * 6 and first.times == [200] * 3
