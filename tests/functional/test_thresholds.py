import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumetrics as gm
from gpumetrics.backends.protocol import to_host
from tests.agreement import assert_agreement, assert_same
from tests.functional.references import assert_matches_sklearn
from tests.samples import (
    binary_samples,
    generators,
    make_imbalanced_sample,
    score_matrices,
)

rng = np.random.default_rng(0)
Y_TRUE, PROBABILITIES = make_imbalanced_sample(rng, 3000)


def compute_reference_point(y_true, y_score, threshold, weights=None):
    y_pred = y_score >= threshold
    (tn, fp), (fn, tp) = gm.confusion_matrix(y_true, y_pred, sample_weight=weights).tolist()
    options = {"sample_weight": weights, "zero_division": 0}
    recall, fpr = tp / (tp + fn), fp / (fp + tn)
    return gm.OperatingPoint(
        *(threshold, tp, fp, fn, tn, gm.precision_score(y_true, y_pred, **options), recall, fpr),
        specificity=1 - fpr,
        f1=gm.f1_score(y_true, y_pred, **options),
        accuracy=gm.accuracy_score(y_true, y_pred, sample_weight=weights),
        youden=recall - fpr,
        mcc=gm.matthews_corrcoef(y_true, y_pred, sample_weight=weights),
    )


def create_small_sample(rng):
    weights = rng.random(30) if rng.random() < 0.5 else None
    return np.arange(30) % 3 == 0, rng.integers(0, 10, 30).astype(np.float32) / 10, weights


@given(binary_samples())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_confusion_matrix_at_thresholds_agrees(sample):
    assert_agreement("confusion_matrix_at_thresholds", sample, exact=True, counts=True)


def test_metrics_at_thresholds_match_label_metrics(backend):
    @given(generators, st.sampled_from([None, [0.7, -1, 0.25, 5, 0.1]]))
    def check_sample(rng, thresholds):
        y_true, y_score, weights = create_small_sample(rng)
        table = gm.metrics_at_thresholds(
            y_true, y_score, thresholds=thresholds, sample_weight=weights
        )
        with gm.use_backend("cpu"):
            expected_thresholds = thresholds or np.unique(y_score)[::-1]
            points = [
                compute_reference_point(y_true, y_score, threshold, weights)
                for threshold in expected_thresholds
            ]
        assert_same(
            table,
            dict(zip(points[0]._fields, map(np.array, zip(*points, strict=True)), strict=True)),
        )

    check_sample()


def test_best_threshold_matches_exhaustive_search(backend):
    @given(
        generators,
        st.sampled_from(["f1", "youden", "mcc", "accuracy", "precision", "recall"]),
        st.sampled_from([{}, {"min_recall": 0.5}, {"min_precision": 0.3, "max_fpr": 0.6}]),
    )
    def check_sample(rng, maximize, limits):
        y_true, y_score, weights = create_small_sample(rng)
        with gm.use_backend("cpu"):
            points = [
                compute_reference_point(y_true, y_score, threshold, weights)
                for threshold in np.unique(y_score)
            ]
        feasible = [
            point
            for point in points
            if point.recall >= limits.get("min_recall", 0)
            and point.precision >= limits.get("min_precision", 0)
            and point.fpr <= limits.get("max_fpr", 1)
        ]
        options = {"maximize": maximize, "sample_weight": weights, **limits}
        if not feasible:
            with pytest.raises(ValueError, match="No threshold meets min_precision"):
                gm.best_threshold(y_true, y_score, **options)
            return
        best = max(feasible, key=lambda p: (round(getattr(p, maximize), 11), p.threshold))
        assert gm.best_threshold(y_true, y_score, **options) == pytest.approx(best)

    check_sample()


def test_best_threshold_does_not_split_ties(backend):
    point = gm.best_threshold([1, 1, 0, 0], [0.9, 0.4, 0.4, 0.4])
    assert (point.threshold, point.f1) == (0.9, 2 / 3)


def test_counts_are_exact_with_float16_scores(backend):
    y_true = np.arange(2050) < 2049
    assert gm.metrics_at_thresholds(y_true, y_true.astype(np.float16))["tp"].tolist() == [
        2049,
        2049,
    ]


def test_thresholds_may_exceed_range_of_integer_scores(backend):
    table = gm.metrics_at_thresholds([0, 1], np.uint8([3, 255]), thresholds=[-9, 3.5, 255, 256])
    assert (table["tp"].tolist(), table["fp"].tolist()) == ([1, 1, 1, 0], [1, 0, 0, 0])


def test_infinite_thresholds_are_accepted_and_nan_is_rejected(backend):
    rows = [0, 1, 1], [0.2, 0.4, 0.9]
    thresholds = [*to_host(gm.roc_curve(*rows, drop_intermediate=False)[2]), -np.inf]
    assert gm.metrics_at_thresholds(*rows, thresholds=thresholds)["tp"].tolist() == [0, 1, 2, 2, 2]
    with pytest.raises(ValueError, match="thresholds has a missing value"):
        gm.metrics_at_thresholds(*rows, thresholds=[np.inf, np.nan])


def test_metric_at_thresholds_matches_scikit_learn(backend):
    @settings(max_examples=20)
    @given(score_matrices())
    def check_sample(sample):
        scores, weights = sample
        y_true, y_score = np.arange(len(scores)) % scores.shape[1] % 2, scores[:, 0].round()
        for metric in (sklearn.metrics.matthews_corrcoef, sklearn.metrics.hamming_loss):
            assert_matches_sklearn(
                "metric_at_thresholds", y_true, y_score, metric, sample_weight=weights
            )

    check_sample()


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"cost_fp": 1}, "both cost_fp and cost_fn"),
        ({"cost_fp": [1, -1], "cost_fn": 1}, "cost_fp has a neg"),
    ],
)
def test_best_threshold_rejects_invalid_costs(backend, costs, message):
    with pytest.raises(ValueError, match=message):
        gm.best_threshold([0, 1], [1, 2], **costs)


def test_gains_table_matches_top_fraction_metrics(backend):
    scores, weights = PROBABILITIES.round(1), rng.integers(0, 3, 3000)
    table = gm.gains_table(Y_TRUE, scores, n_bins=4, sample_weight=weights, weight_type="sampling")
    assert list(table) == ["share", "threshold", "rows", "positives", "precision", "recall", "lift"]
    for name in ("precision", "recall", "lift"):
        names = [f"{name}@{percent}%" for percent in (25, 50, 75, 100)]
        expected = gm.evaluate(Y_TRUE, scores, names, sample_weight=weights, weight_type="sampling")
        assert table[name] == pytest.approx(list(expected.values()))
    repeated = np.sort(scores.repeat(weights))[::-1]
    assert table["threshold"].tolist() == repeated[np.ceil(table["rows"]).astype(int) - 1].tolist()


@pytest.mark.parametrize(
    "cost_fn", [0, 0.01, 4, rng.lognormal(1, 1, 3000) * (rng.random(3000) < 0.9)]
)
@pytest.mark.parametrize("weights", [None, rng.integers(0, 3, 3000)])
def test_best_threshold_minimizes_total_cost(backend, cost_fn, weights):
    scores = PROBABILITIES.round(2) / 2 + 0.5 * (
        np.arange(3000) == np.argmin(Y_TRUE | (weights is not None and weights == 0))
    )
    point = gm.best_threshold(Y_TRUE, scores, cost_fp=1, cost_fn=cost_fn, sample_weight=weights)
    row_weights = np.ones(3000) if weights is None else weights
    thresholds = np.append(np.inf, np.unique(scores[row_weights > 0])[::-1])
    costs = np.where(scores >= thresholds[:, None], ~Y_TRUE, Y_TRUE * cost_fn) @ row_weights
    assert point.threshold == thresholds[costs.argmin()]
    assert point.tp == row_weights[Y_TRUE & (scores >= point.threshold)].sum()
