"""A quick part of the simulation in benchmarks/coverage.py."""

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import coverage

SAMPLES = 200


@pytest.mark.parametrize(
    ("design", "resamples"),
    [
        ("20 unequal clusters", 0),
        ("few rows flagged", 64),
        ("AUC 0.99, 20 positives", 0),
        ("15 distinct scores", 0),
        ("a class of 2", 0),
        ("group AUC of 200 users", 0),
        ("50 queries", 0),
        ("5 runs each", 0),
    ],
)
@pytest.mark.slow
def test_intervals_cover_and_equal_models_are_seldom_told_apart(design, resamples):
    rates = coverage.simulate_design(design, SAMPLES, resamples, rows_of_truth=200_000)
    # One metric's share of so few samples is itself off by 2 points.
    assert rates.coverage.min() >= 0.89
    assert rates.coverage.mean() >= coverage.MIN_COVERAGE
    assert rates.false_alarms.max() <= 0.1
    assert rates.false_alarms.mean() <= coverage.MAX_FALSE_ALARMS
    assert np.median(rates.withheld) < 0.02


def test_gate_passes_equal_models_in_many_small_groups():
    failures = 0
    for seed in range(100):
        y_true, (a, b), _ = coverage.draw_binary(
            np.random.default_rng(seed), 1, 6000, positive_rate=0.2
        )
        result = gm.compare(y_true, {"a": a, "b": b}, by=np.arange(6000) % 60, baseline="a")
        failures += len(result.regressions()["model"]) > 0
    assert failures <= 7
