"""`check_release`: what passes, what fails, and what is inconclusive."""

import pickle

import numpy as np
import pytest
from scipy.special import expit

import gpumetrics as gm

rng = np.random.default_rng(0)
ROW_COUNT = 6000
LOGITS = rng.normal(-1, 1.2, ROW_COUNT)
Y_TRUE = rng.random(ROW_COUNT) < expit(LOGITS)
BASELINE, SIMILAR = expit(LOGITS + rng.normal(0, 0.1, (2, ROW_COUNT)))
COUNTRY = rng.choice(["DE", "JP", "US"], ROW_COUNT)
WORSE_IN_JAPAN = expit(LOGITS + rng.normal(0, 1, ROW_COUNT) * (COUNTRY == "JP"))


def compare_with_baseline(candidate, metrics=None, baseline=BASELINE, **options):
    models = {"prod": baseline, "new": candidate}
    return gm.compare(Y_TRUE, models, metrics, baseline="prod", curves=False, **options)


def test_equal_model_passes():
    decision = compare_with_baseline(SIMILAR, by=COUNTRY).check_release()
    assert (decision.status, bool(decision)) == ("pass", True)
    assert len(decision.regressions["model"]) == len(decision.unresolved["model"]) == 0
    assert str(decision).startswith("The release gate passes.")


def test_regression_in_one_group_fails():
    result = compare_with_baseline(WORSE_IN_JAPAN, "roc_auc", by=COUNTRY)
    decision = result.check_release(0.03)
    assert (decision.status, bool(decision)) == ("fail", False)
    assert decision.regressions["group"].tolist() == ["JP"]
    assert decision.regressions["p_adjusted"] == result.regressions(0.03)["p_adjusted"]
    assert "JP" in decision.reasons[0]


@pytest.mark.parametrize("candidate", [5 * BASELINE, LOGITS], ids=["scaled", "logits"])
def test_default_metrics_that_the_candidate_lacks_are_inconclusive(candidate):
    decision = compare_with_baseline(candidate).check_release()
    assert (decision.status, bool(decision)) == ("inconclusive", False)
    expected = ["accuracy", "precision", "recall", "f1", "log_loss"]
    assert decision.unresolved["metric"].tolist() == expected
    assert set(decision.unresolved["reason"]) == {"no value"}


def test_metric_without_a_paired_test_is_inconclusive():
    decision = compare_with_baseline(BASELINE**0.5, ["roc_auc", "ece"]).check_release()
    assert decision.status == "inconclusive"
    assert decision.unresolved["metric"].tolist() == ["ece"]


def test_metric_undefined_for_the_baseline_is_left_out_only_if_it_is_a_default():
    decision = compare_with_baseline(SIMILAR / 3, baseline=BASELINE / 3).check_release()
    assert decision.status == "pass"
    assert "leaves out precision" in " ".join(decision.reasons)
    named = compare_with_baseline(SIMILAR / 3, ["roc_auc", "precision"], baseline=BASELINE / 3)
    assert named.check_release().unresolved["reason"].tolist() == ["no baseline value"]


@pytest.mark.parametrize(("untested_row_count", "status"), [(60, "pass"), (64, "inconclusive")])
def test_untested_groups_may_hold_one_percent_of_the_rows(untested_row_count, status):
    row_indices = np.arange(ROW_COUNT)
    groups = np.where(row_indices < untested_row_count, row_indices // 4, -1)
    decision = compare_with_baseline(SIMILAR, by={"shop": groups}).check_release()
    assert decision.status == status
    assert f"{untested_row_count // 4} groups (shop 0, " in " ".join(decision.reasons)
    assert decision.unresolved["rows"].sum() == untested_row_count * (status != "pass")


def test_mean_over_groups_tests_no_group():
    decision = compare_with_baseline(SIMILAR, "group_roc_auc", by=COUNTRY).check_release()
    assert decision.status == "inconclusive"
    assert decision.unresolved["group"].tolist() == ["DE", "JP", "US"]


def test_each_candidate_needs_its_own_tests_in_each_slicing():
    models = {"prod": BASELINE, "new": SIMILAR, "other": BASELINE}
    slicings = {"country": COUNTRY, "row": np.arange(ROW_COUNT)}
    result = gm.compare(Y_TRUE, models, "accuracy", by=slicings, baseline="prod")
    unresolved = result.check_release().unresolved
    assert set(unresolved["by"]) == {"row"}
    assert np.unique(unresolved["model"], return_counts=True)[1].tolist() == [ROW_COUNT] * 2


def test_groups_with_identical_predictions_do_not_dilute_a_regression():
    groups = np.where(COUNTRY == "JP", -1, np.arange(ROW_COUNT) % 40)
    scores = np.minimum(BASELINE, 0.8)
    miscalibrated = scores * np.where(groups == -1, 1.2, 1)
    metrics = ["roc_auc", "average_precision", "calibration_ratio"]
    result = compare_with_baseline(miscalibrated, metrics, baseline=scores, by=groups)
    regressions = result.check_release(0.002).regressions
    assert (regressions["metric"][0], regressions["group"][0]) == ("calibration_ratio", -1)
    # Three tests on all rows, and one in the only group that differs.
    assert regressions["p_adjusted"][0] == pytest.approx(4 * regressions["p_value"][0])


def test_gate_explains_a_verdict_that_it_does_not_follow():
    result = compare_with_baseline(WORSE_IN_JAPAN, "roc_auc", by=COUNTRY)
    decision = result.check_release(0.2)
    assert decision.status == "pass"
    assert "worse" in result.group_tests["verdict"]
    assert all(word in decision.reasons[-1] for word in ("ROC AUC", "JP", "worse", "margin"))


@pytest.mark.parametrize(
    ("margin", "failing_metrics"),
    [
        (None, {"roc_auc", "log_loss"}),
        ("auc=0.1", {"log_loss"}),
        (["0.2", "log_loss=0"], {"log_loss"}),
        ({"log_loss": "20%"}, {"roc_auc"}),
        ("20%", set()),
        ("0.2%", {"roc_auc", "log_loss"}),
    ],
)
def test_margin_forms(margin, failing_metrics):
    result = compare_with_baseline(WORSE_IN_JAPAN, ["roc_auc", "log_loss"])
    assert set(result.check_release(margin).regressions["metric"]) == failing_metrics


@pytest.mark.parametrize(
    ("metric", "margin"), [("roc_auc", 1), ("f1", "100%"), ("mcc", 2), ("cost@fp=1,fn=3", 3)]
)
def test_margin_as_wide_as_the_range_is_refused(metric, margin):
    with pytest.raises(ValueError, match=f"margin {margin} in {metric}"):
        compare_with_baseline(SIMILAR, metric).check_release(margin)


def test_requirements():
    result = compare_with_baseline(SIMILAR, ["roc_auc", "f1"])
    assert result.check_release(require="AUC >= 0.7").status == "pass"
    decision = result.check_release(require=["roc_auc >= 0.7", "f1 >= 0.9"])
    assert (decision.status, decision.reasons[-1]) == ("fail", "new misses f1 >= 0.9.")
    with pytest.raises(ValueError, match="require names 'recall'"):
        result.check_release(require="recall >= 0.1")


def test_without_a_baseline_only_requirements_can_be_checked():
    result = gm.compare(Y_TRUE, {"a": BASELINE, "b": SIMILAR}, "roc_auc")
    assert result.check_release(require="roc_auc >= 0.7").status == "pass"
    with pytest.raises(ValueError, match="baseline=None"):
        result.check_release()


def test_comparison_with_a_custom_metric_gates_after_pickling():
    miss = gm.Metric.from_rows("miss", lambda y, p: (y - p) ** 2, lower_is_better=True)
    result = pickle.loads(pickle.dumps(compare_with_baseline(WORSE_IN_JAPAN, miss)))
    assert result.check_release().regressions["metric"].tolist() == ["miss"]


@pytest.mark.parametrize("seed", range(3))
def test_copy_of_the_baseline_passes_whatever_the_rounding(backend, seed):
    generator, rows = np.random.default_rng(seed), slice(1500)
    result = gm.compare(
        Y_TRUE[rows],
        {"prod": BASELINE[rows], "copy": BASELINE[rows].copy()},
        ["roc_auc", "log_loss", "mcc", "calibration_ratio", "calibration_intercept"],
        sample_weight=generator.random(1500),
        clusters=generator.integers(0, 300, 1500),
        by=COUNTRY[rows],
        baseline="prod",
    )
    assert result.check_release().status == "pass"
    for tests in result.tests, result.group_tests:
        assert set(tests["p_value"]) == {1}
        assert ((tests["low"] <= 0) & (tests["high"] >= 0)).all()
