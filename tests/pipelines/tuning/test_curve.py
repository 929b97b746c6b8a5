"""The extrapolation of learning curves."""

import pytest

from quorank.pipelines.tuning.curve import is_hopeless, likely_end, optimistic_end


def test_a_curve_is_extrapolated():
    rising = [0.9 - 0.3 / t for t in (1, 2, 3)]
    assert 0.9 - 0.3 / 15 <= optimistic_end(rising) < 1
    assert optimistic_end([0.7, 0.69, 0.685]) == pytest.approx(0.7, abs=0.005)
    late_rise = [0.71, 0.711, 0.9]
    assert is_hopeless([0.7, 0.701], [0.8, 0.899, 0.9], 0.9) and not is_hopeless([0.7, 0.701], late_rise, 0.9)
    assert is_hopeless([0.5, 0.501], late_rise, 0.9)
    assert max(rising) < likely_end(rising, []) < optimistic_end(rising)
