import random

import pytest

from floorline.measure import stats


def test_the_interval_holds_the_true_median_about_19_times_in_20():
    rng = random.Random(0)
    intervals = [stats.median_interval([rng.lognormvariate(0, 0.1) for _ in range(60)]) for _ in range(100)]
    assert 88 <= sum(low <= 1 <= high for low, high in intervals) < 100


def test_a_few_lucky_or_slow_calls_do_not_move_it():
    assert stats.median_interval([0.1] * 3 + [10.0] * 50 + [900.0] * 3) == (10, 10)


def test_equal_readings_are_known_only_to_a_tick():
    assert stats.median_interval([2.0] * 50, 0.033) == pytest.approx((1.967, 2.033))


def test_three_blocks_span_their_own_range():
    assert stats.median_interval([1502.0, 1499.0, 1500.0]) == (1499, 1502)


def test_tightness_needs_enough_samples_that_agree():
    assert not stats.is_tight([5.0] * 4, 0.005)
    assert stats.is_tight([5.0] * 20, 0.005)
    assert not stats.is_tight([5.0, 5.2] * 20, 0.005)
    assert stats.is_tight([5.0, 5.2] * 20, 0.005, resolution=0.25)
