"""Binary predictions with a column for each class, and ties between columns."""

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from tests.api.executors import every_source
from tests.samples import softmax

rng = np.random.default_rng(0)
Y_TRUE = rng.integers(0, 2, 90)
# Each row has its own offset, which a softmax removes.
LOGITS = rng.normal(np.eye(2)[Y_TRUE]) + rng.normal(0, 9, (90, 1))
MARGINS = LOGITS[:, 1] - LOGITS[:, 0]


@every_source
@pytest.mark.parametrize(
    "logits",
    [LOGITS, LOGITS.round().astype(np.int8), 0.5 + LOGITS / 100, np.log(softmax(LOGITS))],
    ids=["logits", "integers", "within 0 and 1", "log-probabilities"],
)
@pytest.mark.parametrize("positive", [0, 1])
def test_two_logits_are_one_binary_score(backend, evaluate, logits, positive):
    result = evaluate(Y_TRUE, logits, pos_label=positive)
    y_true, margins = positive == Y_TRUE, logits[:, positive] - logits[:, 1 - positive]
    assert result["roc_auc"] == pytest.approx(sklearn.metrics.roc_auc_score(y_true, margins))
    assert result["f1"] == pytest.approx(sklearn.metrics.f1_score(y_true, margins >= 0))
    assert "log_loss" not in result


@every_source
def test_threshold_task_and_pos_label_apply_to_two_logits(backend, evaluate):
    assert evaluate(Y_TRUE, LOGITS, threshold=2)["accuracy"] == np.mean((MARGINS >= 2) == Y_TRUE)
    macro = sklearn.metrics.f1_score(Y_TRUE, MARGINS > 0, average="macro")
    assert evaluate(Y_TRUE, LOGITS, task="multiclass")["f1"] == pytest.approx(macro)
    with pytest.raises(ValueError, match="Say which is positive with pos_label"):
        evaluate(np.array(["cat", "dog"])[Y_TRUE], LOGITS)
    for scores in (LOGITS, softmax(LOGITS) * 0.9):
        with pytest.raises(ValueError, match="Pass the one column that it is meant for"):
            evaluate(Y_TRUE, scores, threshold=0.3)


def test_functions_rank_two_logits_by_their_difference(backend):
    area, groups = sklearn.metrics.roc_auc_score(Y_TRUE, MARGINS), np.arange(90) % 2
    assert gm.roc_auc_score(Y_TRUE, LOGITS) == pytest.approx(area)
    assert list(map(gm.auc, *gm.roc_curve(Y_TRUE, LOGITS)[:2])) == pytest.approx([area, area])
    grouped = (gm.grouped_roc_auc_score(Y_TRUE, scores, groups) for scores in (LOGITS, MARGINS))
    assert next(grouped) == next(grouped)


def test_two_logits_get_the_intervals_and_groups_of_their_difference(backend):
    options = {"threshold": 0, "by": np.arange(90) % 2, "n_resamples": 20}
    results = (gm.compare(Y_TRUE, {"m": s}, **options).to_dict() for s in (LOGITS, MARGINS))
    assert next(results)["metrics"] == next(results)["metrics"]


@every_source
@pytest.mark.parametrize("positive", [0, 1])
def test_log_loss_reads_column_of_true_class(backend, evaluate, positive):
    y_true, logits = np.array([0, 1, 1, 0]), np.float32([[1, 21], [19, 0], [0, 3], [1, 0]])
    probabilities = softmax(logits)
    expected = -np.log(probabilities[np.arange(4), y_true].astype(float)).mean()
    assert evaluate(y_true, probabilities, pos_label=positive)["log_loss"] == pytest.approx(
        expected
    )


def test_two_column_losses_match_one_column_in_groups_and_resamples(backend):
    options = {"by": np.arange(90) % 2, "n_resamples": 20, "sample_weight": np.arange(90) % 4 + 1}
    metrics, probabilities = (
        ["log_loss", "normalized_entropy", "brier", "calibration_error"],
        softmax(LOGITS),
    )
    two_columns, one_column = (
        gm.compare(Y_TRUE, {"m": s}, metrics, **options)
        for s in (probabilities, probabilities[:, 1])
    )
    for column in ("value", "low", "high"):
        np.testing.assert_allclose(two_columns.metrics[column], one_column.metrics[column])


@every_source
def test_top_5_breaks_ties_like_argmax(backend, evaluate):
    y_true, metrics = np.array([0, 0, 0, 4, 5, 7]), ["accuracy", "top_5_accuracy"]
    result = evaluate(y_true, np.full((6, 8), 1 / 8), metrics=metrics)
    assert dict(result) == {"accuracy": 3 / 6, "top_5_accuracy": 4 / 6}
