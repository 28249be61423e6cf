"""Class averages in edge cases neither omit a model's errors nor add any."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

import gpumetrics as gm

rng = np.random.default_rng(0)


def get_values(result, group=None):
    table = result.metrics
    rows = zip(table["metric"], table["group"], table["value"], strict=True)
    return {metric: value for metric, row_group, value in rows if row_group == group}


def test_macro_average_includes_predicted_only_class_unless_metric_needs_positives(backend):
    result = gm.evaluate(
        [0, 1, 2, 0, 1, 2], [0, 1, 2, 7, 7, 7], ["precision", "f1", "fpr", "recall"]
    )
    assert dict(result) == pytest.approx(
        {"precision": 0.75, "f1": 0.5, "fpr": 0.125, "recall": 0.5}
    )


def test_macro_averages_in_groups_equal_scikit_learn_on_each_group(backend):
    y_true, y_pred = rng.integers(0, 12, (2, 120))
    groups = np.arange(120) % 8
    result = gm.compare(y_true, y_pred, ["precision", "f1", "jaccard"], by=groups)
    for group in range(8):
        rows = y_true[groups == group], y_pred[groups == group]
        expected = {
            name: getattr(sklearn_metrics, f"{name}_score")(*rows, average="macro", zero_division=0)
            for name in ("precision", "f1", "jaccard")
        }
        assert get_values(result, group) == pytest.approx(expected)


def test_label_with_no_positives_in_a_group_keeps_its_errors(backend):
    groups = np.repeat(["JP", "US"], 50)
    y_true = rng.random((100, 3)) < 0.5
    y_true[:50, 2] = False
    scores = np.where(y_true, 0.9, 0.1)
    scores[:50, 2] = 0.99
    expected = {
        "log_loss": -np.log([0.9, 0.9, 0.01]).mean(),
        "brier": (0.01 + 0.01 + 0.99**2) / 3,
        "fpr": 1 / 3,
        "specificity": 2 / 3,
        "cost@fp=3,fn=1": 1,
        "f1": 2 / 3,
        "mcc": 2 / 3,
        "recall": 1,
        "roc_auc": 1,
    }
    result = gm.compare(y_true, {"model": scores}, list(expected), by=groups)
    assert get_values(result, "JP") == pytest.approx(expected)


@pytest.mark.parametrize(("absent_class_count", "verdict"), [(1, "too close"), (30, "worse")])
def test_one_prediction_of_an_absent_class_is_not_significant(absent_class_count, verdict):
    y_true = np.arange(3000) % 3
    baseline = np.where(rng.random(3000) < 0.8, y_true, rng.integers(0, 3, 3000))
    candidate = np.where(np.arange(3000) < absent_class_count, 7, baseline)
    result = gm.compare(y_true, {"old": baseline, "new": candidate}, "f1", baseline="old")
    assert result.tests["verdict"].tolist() == [verdict]


@pytest.mark.parametrize("form", ["labels", "scores", "batches"])
def test_predicted_ignored_label_is_excluded_from_averages(backend, form):
    y_true = np.concatenate([np.zeros(10, int), np.tile([1, 2, 3], 1000)])
    y_pred = np.where(np.arange(len(y_true)) == 10, 0, y_true)
    metrics = ["iou", "f1", "precision", "accuracy"]
    if form == "batches":
        evaluator = gm.Evaluator(metrics, ignore_index=0)
        evaluator.update(y_true, y_pred)
        result = evaluator.compute()
    else:
        predictions = y_pred if form == "labels" else np.eye(4)[y_pred]
        result = gm.evaluate(y_true, predictions, metrics, ignore_index=0)
    expected = [2.999 / 3, (2 + 1998 / 1999) / 3, 1, 2999 / 3000]
    assert list(result.values()) == pytest.approx(expected)


FOLD_LAYOUTS = {
    "half_without_positives": lambda y: np.where(y, np.arange(len(y)) % 5, np.arange(len(y)) % 10),
    "leave_one_out": lambda y: np.arange(len(y)),
}


@pytest.mark.parametrize("layout", FOLD_LAYOUTS)
def test_folds_with_one_class_are_pooled(backend, layout):
    scores = rng.random(200)
    y_true = rng.random(200) < scores
    metrics = ["f1", "precision", "mcc", "balanced_accuracy", "calibration_ratio", "f1_macro"]
    folds = FOLD_LAYOUTS[layout](y_true)
    result = gm.compare(y_true, scores, metrics, folds=folds, by=np.arange(200) // 100)
    assert get_values(result) == pytest.approx(dict(gm.evaluate(y_true, scores, metrics)))
    expected = gm.evaluate(y_true[100:], scores[100:], metrics)
    assert get_values(result, 1) == pytest.approx(dict(expected))
    table = result.metrics
    assert ((table["low"] < table["value"]) & (table["value"] < table["high"])).all()
    perfect = gm.compare(y_true, 1.0 * y_true, ["f1", "precision", "mcc"], folds=folds)
    assert perfect.metrics["value"] == pytest.approx(1)


def test_multiclass_leave_one_out_f1_equals_pooled_macro_f1():
    y_true, y_pred = rng.choice(3, (2, 60), p=[0.7, 0.2, 0.1])
    result = gm.compare(y_true, y_pred, "f1", folds=np.arange(60))
    expected = sklearn_metrics.f1_score(y_true, y_pred, average="macro")
    assert result.metrics["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "lowest", "highest"),
    [("brier", 0, 1), ("cost@fp=1,fn=2", 0, 2), ("net_benefit@threshold=0.2", -0.25, 1)],
)
def test_intervals_stay_within_the_range(metric, lowest, highest):
    scores = np.array([0.1, 0.1, 0.1, 0.99, 0.9, 0.9, 0.9, 0.01])
    result = gm.compare([0, 0, 0, 0, 1, 1, 1, 1], {"a": scores, "b": 1 - scores}, metric)
    assert (result.metrics["low"] >= lowest).all()
    assert (result.metrics["high"] <= highest).all()
    assert max(-result.tests["low"], result.tests["high"]) <= highest - lowest


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_net_benefit_accepts_binary_predictions(backend, dtype):
    y_pred = np.array([1, 1, 0, 1, 0, 0], dtype)
    result = gm.evaluate([1, 1, 1, 0, 0, 0], y_pred, "net_benefit@threshold=0.2")
    assert list(result.values()) == pytest.approx([1.75 / 6])
