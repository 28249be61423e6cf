"""Operating points, top rows, costs, calibration and custom metrics, against naive references."""

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

import gpumetrics as gm
from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu import ranking
from tests import samples
from tests.backends.test_resamples import draws

rng = np.random.default_rng(0)
Y_TRUE = rng.random(2000) < 0.3
PROBABILITIES = special.expit(1.2 * rng.normal(1.2 * Y_TRUE) - 1.57)
PROFIT = gm.Metric.from_counts("profit", lambda tp, fp, fn, tn: 5 * tp - fp)


def compute_reference_values(y_true, scores, weights):
    thresholds = np.unique(scores[weights > 0])[:, None]
    tp, fp = ((scores >= thresholds) @ (weights * class_mask) for class_mask in (y_true, ~y_true))
    recall, fpr, precision = tp / tp.max(), fp / fp.max(), tp / (tp + fp)

    def count_top_hits(top_size):
        above, tied = (
            compare(scores, scores[:, None]) @ weights for compare in (np.greater, np.equal)
        )
        return weights * y_true @ np.clip((top_size - above) / np.maximum(tied, 1e-99), 0, 1)

    def find_best_value(values, allowed):
        return values[allowed].max(initial=0)

    top_fifth_size = weights.sum() / 5
    return {
        "recall@fpr=0.25": find_best_value(recall, fpr <= 0.25 + 1e-12),
        "recall@specificity=0.9": find_best_value(recall, fpr <= 0.1 + 1e-12),
        "recall@fpr=0": find_best_value(recall, fpr == 0),
        "recall@precision=0.5": find_best_value(recall, precision >= 0.5 - 1e-12),
        "precision@recall=0.5": find_best_value(precision, recall >= 0.5 - 1e-12),
        "fpr@recall=1": fpr[recall >= 1 - 1e-12].min(),
        "precision@7": count_top_hits(7) / 7,
        "precision@9999": count_top_hits(9999) / 9999,
        "recall@20%": count_top_hits(top_fifth_size) / tp.max(),
        "lift@20%": count_top_hits(top_fifth_size) / tp.max() * 5,
        "roc_auc@fpr=0.3": sklearn.metrics.roc_auc_score(
            y_true, scores, sample_weight=weights, max_fpr=0.3
        ),
    }


def test_operating_points_match_exhaustive_search(backend, monkeypatch):
    monkeypatch.setattr(ranking, "_MIN_LONG_SEGMENT_LENGTH", 8)

    @settings(max_examples=25)
    @given(samples.generators, st.integers(2, 200), st.integers(0, 3), st.booleans())
    def check_example(rng, row_count, digits, is_weighted):
        y_true = np.append(rng.random(row_count) < 0.4, [True, False])
        scores = rng.normal(y_true).round(digits)
        weights = np.append(rng.integers(0, 4, row_count) / 3, [1, 1]) if is_weighted else None
        expected = compute_reference_values(
            y_true, scores, np.ones(row_count + 2) if weights is None else weights
        )
        actual = gm.evaluate(
            y_true, scores, list(expected), sample_weight=weights, weight_type="sampling"
        )
        assert dict(actual) == pytest.approx(expected, abs=1e-11)

    check_example()


def test_tie_at_top_boundary_counts_proportionally(backend):
    metrics = ["precision@2", "recall@2", "recall@fpr=0.5"]
    result = gm.evaluate([1, 0, 0, 1, 0], [0.9, 0.5, 0.5, 0.5, 0.1], metrics)
    assert list(result.values()) == pytest.approx([2 / 3, 2 / 3, 1 / 2])


def test_cost_and_net_benefit_match_their_definitions(backend):
    metrics = ["cost@fp=1,fn=20", "cost@fn=2,fp=3,threshold=0.2", "net_benefit@threshold=0.2"]
    result = gm.evaluate([0, 0, 1, 1], [0.1, 0.6, 0.3, 0.8], metrics)
    assert list(result.values()) == pytest.approx([21 / 4, 3 / 4, (2 - 1 / 4) / 4])
    with pytest.raises(ValueError, match="not probabilities"):
        gm.evaluate([0, 1], [-3.5, 2], metrics[2])


@pytest.mark.parametrize("scale", [1, 0.02, 8, -1])
def test_calibration_fit_solves_the_likelihood_equations(backend, scale):
    logits, weights = scale * special.logit(PROBABILITIES) / 2 + 0.3, rng.random(len(PROBABILITIES))
    metrics = ["calibration_slope", "calibration_intercept", "calibration_ratio"]
    result = gm.evaluate(Y_TRUE, special.expit(logits), metrics, sample_weight=weights)

    def compute_residuals(intercept, slope=1):
        return weights * (Y_TRUE - special.expit(intercept + slope * logits))

    fit = optimize.root(
        lambda ab: [compute_residuals(*ab).sum(), compute_residuals(*ab) @ logits],
        [0, 0],
        tol=1e-13,
    )
    intercept = optimize.brentq(lambda a: compute_residuals(a).sum(), -30, 30)
    ratio = weights @ special.expit(logits) / (weights @ Y_TRUE)
    assert list(result.values()) == pytest.approx([fit.x[1], intercept, ratio], rel=1e-8)


@pytest.mark.parametrize("scores", [[0.1, 0.2, 0.7, 0.8], [0.1, 0.5, 0.5, 0.8], [0.4] * 4])
def test_calibration_slope_is_nan_without_maximum_likelihood_estimate(backend, scores):
    result = gm.evaluate([0, 0, 1, 1], scores, ["calibration_slope", "calibration_intercept"])
    assert np.isnan(list(result.values())).tolist() == [True, False]
    assert "calibration_slope is undefined" in result.notes[0]


def test_models_are_ranked_by_distance_to_target(backend):
    exact = PROBABILITIES * Y_TRUE.mean() / PROBABILITIES.mean() / 1.04
    models = {
        "high": np.minimum(exact * 1.04 * 1.2, 1),
        "low": exact * 0.82,
        "near": exact,
        "far": exact / 2,
    }
    result = gm.compare(Y_TRUE, models, "calibration_ratio", baseline="high")
    assert result.metrics["model"].tolist() == ["near", "high", "low", "far"]
    assert result.tests["verdict"].tolist() == ["better", "too close", "worse"]
    assert result.regressions()["model"].tolist() == ["far"]
    assert not len(result.regressions(0.35)["model"])


def test_constraint_with_too_few_tail_rows_has_no_interval_or_test(backend):
    result = gm.compare(
        Y_TRUE, {"a": PROBABILITIES, "b": PROBABILITIES.round(1)}, "recall@fpr=0.001"
    )
    assert np.isnan([*result.metrics["low"], *result.tests["p_value"]]).all()
    assert "fewer than 3 rows on one side" in result.notes[0]


def test_bootstrap_selects_threshold_in_each_resample(backend, no_rare_event_variance):
    metrics = ["recall@fpr=0.1", "precision@10%", "roc_auc@fpr=0.2", "calibration_slope", PROFIT]
    y_true, scores = Y_TRUE[:400], PROBABILITIES[:400]
    errors = gm.compare(y_true, scores, metrics, n_resamples=6).metrics["standard_error"]
    values = [
        list(
            gm.evaluate(
                y_true,
                scores,
                metrics,
                sample_weight=weights,
                weight_type="sampling",
                backend="cpu",
            ).values()
        )
        for weights in draws(Resamples.from_seed(0, 6), 400)
    ]
    np.testing.assert_allclose(errors, np.std(values, axis=0, ddof=1), rtol=0.01)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("recall@fpr=2", "from 0 to 1"),
        ("precision@0", "integer of at least 1"),
        ("precision@0.1", r"integer.*precision@10%"),
        ("lift@101%", "at most 100%"),
        ("precision@fpr=0.1", "such as precision@threshold=0.3, precision@recall=0.8"),
        ("roc_auc@fpr=0", "above 0"),
        ("cost", "cost@fp=1,fn=20"),
        ("cost@fp=1", "cost@fp=1,fn=20"),
        ("cost@fp=1,fp=2,fn=1", "given twice"),
        ("cost@fp=-1,fn=2", "0 or more"),
        ("net_benefit@threshold=1", "between 0 and 1"),
        ("hit_rate", "hit_rate@10"),
        ("ndcg", "needs queries"),
        ("map@3", "nothing after an @"),
    ],
)
def test_invalid_option_raises_before_input_is_read(name, message):
    for call in (gm.evaluate, gm.compare):
        with pytest.raises(ValueError, match=message):
            call(None, None, name)


def test_calibration_slope_rejects_max_thresholds():
    with pytest.raises(ValueError, match="leave max_thresholds out"):
        gm.Evaluator("calibration_slope", max_thresholds=9)


def test_custom_metrics_match_built_in_equivalents(backend):
    custom_metrics = [
        gm.Metric.from_counts("f", lambda tp, fp, fn, tn: 2 * tp / (2 * tp + fp + fn) if tp else 0),
        gm.Metric.from_rows("b", lambda y, p: np.square(y - p), lower_is_better=True),
    ]
    models = {"a": PROBABILITIES, "b": PROBABILITIES**2}
    actual, expected = (
        gm.compare(Y_TRUE, models, m, by=np.arange(2000) % 3)
        for m in (custom_metrics, ["f1", "brier"])
    )
    for column in ("difference", "standard_error"):
        np.testing.assert_allclose(
            actual.group_tests[column], expected.group_tests[column], rtol=1e-6
        )
    assert actual.tests["verdict"].tolist() == expected.tests["verdict"].tolist() == ["worse"] * 2


def test_custom_metrics_support_batches_and_logits(backend):
    metrics = [PROFIT, gm.Metric.from_rows("margin", lambda y, s: (2 * y - 1) * s)]
    logits, evaluator = special.logit(PROBABILITIES), gm.Evaluator(metrics, threshold=0)
    for rows in np.split(np.arange(2000), 4):
        evaluator.update(Y_TRUE[rows], logits[rows])
    predicted_positive, margin = logits >= 0, np.where(Y_TRUE, logits, -logits).mean()
    expected = {
        "profit": 5 * (predicted_positive & Y_TRUE).sum() - (predicted_positive & ~Y_TRUE).sum(),
        "margin": margin,
    }
    assert dict(evaluator.compute()) == pytest.approx(expected)
    assert gm.evaluate(Y_TRUE, logits, metrics[1])["margin"] == pytest.approx(margin)


def test_standard_error_of_total_is_row_count_times_that_of_mean():
    mean = gm.Metric.from_counts("mean", lambda tp, fp, fn, tn: (5 * tp - fp) / (tp + fp + fn + tn))
    errors = gm.compare(Y_TRUE, PROBABILITIES, [PROFIT, mean]).metrics["standard_error"]
    assert errors[0] == pytest.approx(2000 * errors[1])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (gm.Metric.from_counts("custom", lambda tp: tp), "'custom' raised TypeError"),
        (gm.Metric.from_rows("custom", lambda y, p: {}["key"]), "'custom' raised KeyError"),
        (
            gm.Metric.from_rows("custom", lambda y, p: p.sum()),
            "'custom' must return a number for each",
        ),
        (
            gm.Metric.from_rows("custom", lambda y, p: p / y),
            "'custom' returned inf for the label 0",
        ),
        (gm.Metric.from_rows("f1", abs), "Two of the metrics are named 'f1'"),
        (abs, "Metric.from_rows"),
    ],
)
def test_custom_metric_error_names_the_metric(backend, metric, message):
    with pytest.raises(ValueError, match=message):
        gm.evaluate(Y_TRUE, PROBABILITIES, ["f1", metric])


def test_threshold_mapping_applies_per_model(backend):
    models = {"a": PROBABILITIES, 7: PROBABILITIES * 10, "c": PROBABILITIES}
    table = gm.compare(Y_TRUE, models, "recall", threshold={"a": 0.25, 7: 2.5}).metrics
    assert table["value"].tolist() == [
        (PROBABILITIES[Y_TRUE] >= t).mean() for t in (0.25, 0.25, 0.5)
    ]
    with pytest.raises(ValueError, match="threshold for 'd' is not one of the models"):
        gm.compare(Y_TRUE, models, threshold={"d": 0.3})


def test_threshold_list_applies_per_label(backend):
    y_true, scores = Y_TRUE.reshape(-1, 4), PROBABILITIES.astype(np.float32).reshape(-1, 4)
    thresholds, metrics = [0.2, float(scores[0, 1]), 0.5, 3], ["f1", "accuracy", "recall_micro"]
    y_pred = scores >= np.float32(thresholds)
    actual = gm.compare(y_true, {"m": scores}, [*metrics, "brier"], threshold=thresholds).metrics
    expected = gm.compare(y_true, {"m": y_pred}, metrics).metrics
    np.testing.assert_allclose(actual["low"][:3], expected["low"])
    assert actual["low"][3] == pytest.approx(
        gm.compare(y_true, {"m": scores}, "brier").metrics["low"][0]
    )
    evaluator = gm.Evaluator(metrics, np.array(thresholds))
    evaluator.update(y_true, scores)
    assert list(evaluator.compute().values()) == pytest.approx(expected["value"])
    for arguments, message in [
        ((y_true, scores), "lists 2, but"),
        ((Y_TRUE, PROBABILITIES), "binary"),
    ]:
        with pytest.raises(ValueError, match=message):
            gm.evaluate(*arguments, threshold=[0.1, 0.2])


@pytest.mark.parametrize("huge", [1e12, 1e308, np.array([1, 1, 1e300])])
def test_best_threshold_respects_small_cost_beside_huge_cost(backend, huge):
    assert gm.best_threshold([1, 0, 0], [0.9, 0.5, 0.1], cost_fp=huge, cost_fn=1).threshold == 0.9
    point = gm.best_threshold([1, 0, 1], [0.1, 0.05, 0.9], cost_fp=1, cost_fn=huge)
    assert point.threshold == 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_infinite_threshold_predicts_one_class(backend, dtype):
    scores = np.array([9, 5, 255], dtype)
    for threshold, recall in (np.inf, 0), (-np.inf, 1):
        assert gm.evaluate([1, 0, 1], scores, "recall", threshold)["recall"] == recall


def test_calibration_ratio_is_computed_per_class(backend):
    probabilities = np.eye(3)[[0, 1, 2, 2]] * 0.7 + 0.1
    result = gm.evaluate(
        [0, 1, 2, 2], probabilities, ["calibration_ratio", "calibration_ratio_weighted"]
    )
    np.testing.assert_allclose(result.per_class["calibration_ratio"], [1.1, 1.1, 0.9])
    assert result["calibration_ratio_weighted"] == pytest.approx(1)


def test_top_larger_than_input_includes_all_rows():
    result = gm.evaluate([1, 0, 1, 0], [0.9, 0.8, 0.2, 0.1], ["lift@10", "precision@10"])
    assert dict(result) == {"lift@10": 1, "precision@10": 0.2}
    assert "holds all the rows" in result.notes[0]


@pytest.mark.parametrize(
    ("label", "name"), [(0, "fpr@recall=0.9"), (0, "precision@recall=0.9"), (1, "recall@fpr=0.1")]
)
def test_constraint_on_absent_class_is_undefined(label, name):
    result = gm.evaluate([label] * 3, [0.9, 0.5, 0.1], name)
    assert np.isnan(result[name])
    assert result.notes == [f"{name} is undefined: only one class occurs."]


def test_calibration_fit_reports_clipped_probabilities(backend):
    assert not gm.evaluate([1, 0, 0, 1], [1, 0, 0.6, 0.4], "calibration_intercept").notes
    (note,) = gm.evaluate([1, 0, 0, 1], [0, 0, 0.6, 0.4], "calibration_intercept").notes
    assert "probability of 0" in note


def test_threshold_series_applies_per_model(pd):
    result = gm.compare(
        Y_TRUE,
        {"a": PROBABILITIES, "b": PROBABILITIES},
        "recall",
        threshold=pd.Series({"b": 0, "a": 1}),
    )
    assert dict(zip(result.metrics["model"], result.metrics["value"], strict=True)) == {
        "a": 0,
        "b": 1,
    }


def test_invalid_option_error_states_the_rule():
    with pytest.raises(ValueError, match="threshold of custom must be a number"):
        gm.Metric.from_counts("custom", max, threshold=np.nan)
    with pytest.raises(ValueError, match="no commas"):
        gm.Evaluator("precision@1,000")
    with pytest.raises(ValueError, match="takes no other average"):
        gm.evaluate([1, 0], [0.9, 0.8], "precision_macro@2", queries=[0, 1])


@pytest.mark.parametrize(
    "metric", ["precision@1", gm.Metric.from_counts("hits", lambda tp, fp, fn, tn: tp)]
)
def test_scale_dependent_metric_rejects_weights_that_need_rescaling(metric):
    rows = [0, 1], [0.2, 0.7], [metric]
    assert next(
        iter(gm.evaluate(*rows, sample_weight=[1e18] * 2, weight_type="sampling").values())
    ) in (1, 1e18)
    with pytest.raises(ValueError, match="depends on the scale of sample_weight"):
        gm.evaluate(*rows, sample_weight=[1e20] * 2, weight_type="sampling")
