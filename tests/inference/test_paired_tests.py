"""DeLong, McNemar, Wilson and Holm, against slow references and in simulations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import gpumetrics as gm
from gpumetrics.inference.distributions import MIN_P_VALUE, adjust_holm
from tests import samples


def get_estimates(result, metric):
    """By model."""
    return {r["model"]: r for r in result.to_dict()["metrics"] if r["metric"] == metric}


def get_tests(result):
    return result.to_dict()["tests"]


def all_pair_wins(y_true, scores):
    return (np.sign(scores[y_true, None] - scores[~y_true].astype(float)) + 1) / 2


def compute_reference_error(wins):
    return math.sqrt(sum(v.var(ddof=1) / len(v) for v in (wins.mean(axis=0), wins.mean(axis=1))))


def test_delong_against_all_pairs(backend):
    @settings(max_examples=15)
    @given(samples.generators, st.sampled_from([9, 70, 300]), st.sampled_from([None, "a"]))
    def check(rng, rows, baseline):
        y_true = np.append(rng.random(rows) < 0.3, [True, False] * 3)
        models = {name: rng.normal(y_true / 3).round(digits) for digits, name in enumerate("abcd")}
        wins = {name: all_pair_wins(y_true, scores) for name, scores in models.items()}
        result = gm.compare(y_true, models, "roc_auc", baseline=baseline)
        for name, estimate in get_estimates(result, "roc_auc").items():
            if error := compute_reference_error(wins[name]):
                assert estimate["standard_error"] == pytest.approx(error, rel=1e-10)
        rarer = np.bincount(y_true).min()
        tail = stats.norm if rarer >= 20 else stats.t(rarer - 1)
        assert len(get_tests(result)) == (3 if baseline else 6)
        for test in get_tests(result):
            gain = wins[test["model"]] - wins[test["baseline"]]
            if error := compute_reference_error(gain):
                assert test["statistic"] == pytest.approx(gain.mean() / error, abs=1e-9)
                assert test["p_value"] == pytest.approx(2 * tail.sf(abs(gain.mean() / error)))
                assert test["high"] == pytest.approx(min(gain.mean() + tail.isf(0.025) * error, 1))

    check()


def test_textbook_pair(backend):
    models = {"a": [1, 2, 4, 3, 5, 6], "b": [1, 4, 5, 2, 3, 6]}
    (test,) = get_tests(gm.compare([0, 0, 0, 1, 1, 1], models, "roc_auc"))
    assert (test["model"], test["baseline"], test["method"]) == ("b", "a", "delong")
    assert test["difference"] == pytest.approx(-1 / 3)
    assert test["statistic"] == pytest.approx(-math.sqrt(1.5))
    assert test["p_value"] == pytest.approx(2 * stats.t.sf(math.sqrt(1.5), 2))


def test_models_one_swap_apart_lose_no_digits(backend):
    rows = 200_000
    y_true, scores = np.arange(rows) % 2 == 1, np.arange(rows, dtype=np.float32)
    swapped, other = scores.copy(), np.random.default_rng(0).permutation(scores)
    swapped[[1000, 1001]] = 1001, 1000
    result = gm.compare(y_true, {"a": scores, "b": swapped, "c": scores, "d": other}, "roc_auc")
    z = {(t["model"], t["baseline"]): t["statistic"] for t in get_tests(result)}
    assert z["b", "a"] == z["b", "c"] == pytest.approx(-math.sqrt(0.5), rel=1e-2)
    assert z["c", "a"] == 0


@pytest.mark.parametrize("n_resamples", [0, 50])
def test_identical_models_have_p_of_one(backend, n_resamples):
    rng = np.random.default_rng(0)
    y_true, scores = rng.random(500) < 0.4, rng.random(500)
    tests = get_tests(
        gm.compare(y_true, {"a": scores, "b": scores.copy()}, n_resamples=n_resamples)
    )
    assert len(tests) == 7
    assert {(test["statistic"], test["p_value"]) for test in tests} == {(0, 1)}


def test_perfect_auc_has_a_nonzero_interval(backend):
    y_true = np.arange(50) >= 25
    result = gm.compare(y_true, {"perfect": np.arange(50), "constant": [7] * 50}, "roc_auc")
    areas = get_estimates(result, "roc_auc")
    assert (areas["perfect"]["low"], areas["perfect"]["high"]) == pytest.approx(
        (0.919, 1), abs=5e-4
    )
    assert (areas["constant"]["low"], areas["constant"]["high"]) == (0.5, 0.5)
    assert [(t["difference"], t["verdict"]) for t in get_tests(result)] == [(-0.5, "worse")]


@pytest.mark.parametrize("positives", [1, 2])
def test_class_of_one_or_two_rows_gets_no_verdict(backend, positives):
    y_true, rng = np.arange(40) < positives, np.random.default_rng(0)
    result = gm.compare(y_true, {"a": rng.random(40), "b": rng.random(40)}, ["roc_auc", "f1"])
    assert not np.isnan(result.metrics["value"]).any()
    assert np.isnan([*result.metrics["low"], *result.tests["p_value"]]).all()
    assert result.tests["verdict"].tolist() == [None] * 2
    assert result.notes[0].startswith("No verdict on roc_auc, f1,")


def test_p_value_never_underflows_to_zero():
    y_true = np.arange(20_000) % 2
    scores = np.random.default_rng(0).normal(y_true)
    result = gm.compare(y_true, {"a": scores, "b": -scores}, ["roc_auc", "accuracy"], threshold=0)
    assert result.tests["p_value"].tolist() == [MIN_P_VALUE] * 2
    assert "too small for float64" in result.notes[-1]


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (5, 0), (20, 4), (12, 12), (20, 5), (40, 40)])
def test_mcnemar(backend, lost, gained):
    y_true = np.arange(200) % 3
    a, b = y_true.copy(), y_true.copy()
    a[:gained] = b[gained : gained + lost] = a[-9:] = b[-9:] = 3
    (test,) = get_tests(gm.compare(y_true, {"a": a, "b": b}, "accuracy", baseline="a"))
    if (discordant := lost + gained) >= 25:
        expected = stats.chi2.sf(max(abs(lost - gained) - 1, 0) ** 2 / discordant, 1)
    else:
        expected = stats.binomtest(lost, discordant).pvalue if discordant else 1
    assert (test["method"], test["p_value"]) == ("mcnemar", pytest.approx(expected))
    assert test["low"] < test["difference"] == pytest.approx((gained - lost) / 200)
    assert test["difference"] < test["high"]


def test_wilson(backend):
    y_true, y_pred = np.repeat([[0, 0, 1], [0, 1, 1]], [80, 12, 8], axis=1)
    counts = {
        "accuracy": (88, 100),
        "precision": (8, 20),
        "recall": (8, 8),
        "specificity": (80, 92),
    }
    result = gm.compare(y_true, {"a": y_pred}, list(counts), confidence=0.9)
    for metric, count in counts.items():
        estimate, expected = (
            get_estimates(result, metric)["a"],
            stats.binomtest(*count).proportion_ci(0.9, "wilson"),
        )
        assert (estimate["low"], estimate["high"]) == pytest.approx(expected)


def test_holm():
    adjusted = adjust_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.025, 0.9])
    np.testing.assert_allclose(adjust_holm(np.array([0.6, 0.4, 0.01, 0.7]), 1), [1, 1, 0.05, 1])


def test_past_the_memory_budget_tests_get_a_little_noisier(backend):
    rng = np.random.default_rng(0)
    y_true = np.sort(rng.random(20_000) < 0.5)
    matrix = (rng.random((20_000, 4)) + y_true[:, None] / 2) / 1.5
    exact, hashed = (gm.compare(y_true, matrix, memory_budget=size) for size in (2**30, 0))
    ratios = hashed.tests["standard_error"] / exact.tests["standard_error"]
    assert 1e-4 < abs(ratios - 1).max() < 0.04
    np.testing.assert_allclose(hashed.metrics["low"], exact.metrics["low"], rtol=1e-12)
    assert "4,096 buckets" in hashed.notes[-1]


def test_confidence_none_skips_inference():
    result = gm.compare([0, 1] * 5, np.eye(10)[:, :3], confidence=None, n_resamples=10)
    assert np.isnan(result.metrics["low"]).all()
    assert not get_tests(result)


def test_log_loss_interval_allows_for_one_confident_error(backend):
    y_true = np.arange(1000) % 2
    table = gm.compare(y_true, {"sure": abs(y_true - 1e-9)}, "log_loss").metrics
    assert table["standard_error"] == pytest.approx(-np.log(0.01) / 1000, rel=1e-6)
