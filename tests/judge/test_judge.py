import math

import numpy as np
import pytest

from tests.graphs import noise
from trtbisect.core.precision import Precision
from trtbisect.core.score import Score
from trtbisect.judge.judge import Judge
from trtbisect.judge.tensors import Target


def score(got, expected, batch=None, **kind):
    kind = {"delivered": True, "probability": False} | kind
    judge = Judge([Target("y", selected=False, may_be_batched=True, **kind)], Precision.FP16)
    expected = {"y": np.asarray(expected)}
    judge.learn(expected, batch)
    return judge.score({"y": np.asarray(got)}, expected, batch)


def test_the_error_is_a_relative_norm():
    assert score(np.float32([30, 41]), np.float32([30, 40])).error == pytest.approx(1 / 50)


def test_one_bad_row_is_not_averaged_away():
    expected = 10 * noise(64, 8)
    got = expected.copy()
    got[5] *= 1.2
    assert score(got, expected).error < 0.05
    worst = score(got, expected, batch=64)
    assert (worst.row, worst.error) == (5, pytest.approx(0.2))


def test_wrong_scores_beside_boxes():
    expected = np.concatenate([300 + noise(1, 100, 4), np.full((1, 100, 1), 0.8, np.float32)], -1)
    got = expected.copy()
    got[..., 4] = 0.4
    judged = score(got, expected, batch=1)
    assert judged.row_error < 0.001
    assert judged.pool_error == pytest.approx(0.5)


def test_a_small_output_is_judged_on_its_own_scale_unless_it_is_a_probability():
    expected = np.full((1, 8), 1e-8, np.float32)
    assert score(0 * expected, expected).error == pytest.approx(1)
    assert score(0 * expected, expected, probability=True).error < 1e-6


@pytest.mark.parametrize(
    ("got", "problem"),
    [([1, np.nan], "NaN"), ([1, np.inf], "infinity"), ([1, 2, 3], "shape 3 instead of 2")],
)
def test_finite_values_and_shapes_must_survive(got, problem):
    judged = score(np.float32(got), np.float32([1, 2]))
    assert (judged.error, judged.problem) == (math.inf, problem)


def test_infinities_that_the_reference_has_must_stay():
    expected = np.float32([1, -np.inf])
    assert score(expected, expected).error == 0
    assert score(np.float32([1, 0]), expected).error == math.inf


def test_masked_scores_before_a_ranking_need_only_stay_low():
    expected, got = np.float32([3, 2, -1e9]), np.float32([3, 2, -65504])
    assert score(got, expected, delivered=False, ranked_along=-1).error == 0
    assert score(got, expected).error > 0.9


def test_an_offset_does_not_hide_a_scrambled_ranking():
    expected = 3000 + noise(16)
    got = expected.astype(np.float16).astype(np.float32)
    assert score(got, expected, delivered=False, ranked_along=-1).error > 0.3


@pytest.mark.parametrize("goal", [0.01, 0.025, 0.04])
def test_a_goal_below_the_tolerance_leaves_a_margin_for_pools_too(goal):
    assert Score(goal, pool_error=1.05 * goal).meets(goal, 0.05)
    assert not Score(0.0, pool_error=0.045).meets(goal, 0.05)
    assert Score(0.0, pool_error=0.05).meets(0.05, 0.05)
