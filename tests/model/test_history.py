import math

import numpy as np
import pytest

from graphdbg.model.history import MOST_POINTS, Point, Series, point_of


def test_thinning_is_bounded_and_keeps_spikes_faults_and_both_ends():
    special = {777: 50.0, 30_001: -9.0, 41_234: math.inf}
    series = Series()
    for step in range(100_000):
        series.add(Point(step, special.get(step, math.sin(step))))
    kept = {point.step: point.value for point in series.points}
    assert len(kept) <= MOST_POINTS and series.count == 100_000 and list(kept) == sorted(kept)
    assert special.items() <= kept.items() and {0, *range(99_800, 100_000)} <= kept.keys()


def test_a_restart_replaces_what_came_after_it():
    series = Series()
    for step in (1, 2, 3, 4, 3):
        series.add(Point(step, series.count))
    assert [point[:2] for point in series.points] == [(1, 0), (2, 1), (3, 4)]


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_quick_statistics_are_those_of_the_whole_tensor(offset):
    array = np.float32(np.random.default_rng(0).normal(offset, 1, (400, 512)))
    point, exact = point_of(1, array, exact=False), point_of(1, array)
    assert point.value == pytest.approx(array.mean(dtype=float), abs=1e-4)
    assert point.spread[:3] == pytest.approx(
        (array.std(dtype=float), array.min(), array.max()), rel=1e-3
    )
    assert np.abs(np.subtract(point.spread.counts, exact.spread.counts)).sum() < 0.15 * array.size


def test_a_fault_in_a_larger_tensor_marks_the_point():
    point = point_of(1, np.float32([1, 3, np.nan]), exact=False)
    assert (point.value, point.spread.non_finite, point.is_finite) == (2, 1, False)
