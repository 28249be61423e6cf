"""Labels and probabilities that are passed with `from_logits=True`."""

import numpy as np
import pytest
from scipy import special

import gpumetrics as gm
from tests.inputs.executors import all_executors

rng = np.random.default_rng(0)
BINARY, CLASSES = rng.integers(0, 2, 40), np.arange(40) % 4
LOGITS = rng.normal(2 * np.eye(4)[CLASSES])
MULTILABEL = np.array([[0, 0], [0, 0], [1, 1], [0, 1]])

LABELS = {
    "integers": ([0, 0, 0, 1], [0, 0, 0, 1], 1),
    "booleans": ([0, 0, 0, 1], [False, False, True, True], 0.75),
    "floats": ([0, 0, 0, 1], [0.0, 0.0, 0.0, 1.0], 1),
    "constant integers": ([0, 0, 0, 1], [0, 0, 0, 0], 0.75),
    "text": (["no", "no", "yes"], ["no", "no", "no"], 2 / 3),
    "flags for text": (["no", "no", "yes"], [0, 0, 1], 1),
    "two other classes": ([3, 3, 3, 5], [3, 3, 5, 5], 0.75),
    "class indices": ([0, 1, 2, 2], [0, 1, 2, 0], 0.75),
    "small sample": ([0, 0, 1, 1], [0, 2, 1, 1], 0.75),
    "multilabel integers": (MULTILABEL, MULTILABEL, 1),
    "multilabel floats": (MULTILABEL, MULTILABEL * 1.0, 1),
    "one-hot": (np.eye(3)[[0, 1, 2, 2]], np.eye(3)[[0, 1, 2, 0]], 0.75),
}


@all_executors
@pytest.mark.parametrize(("y_true", "y_pred", "expected"), LABELS.values(), ids=LABELS)
def test_labels_are_read_as_labels(evaluate, y_true, y_pred, expected):
    assert evaluate(y_true, y_pred, metrics="accuracy", from_logits=True)["accuracy"] == expected


def test_class_indices_of_tokens_are_read_as_labels(backend):
    result = gm.evaluate([[0, 1], [2, 3]], [[0, 1], [2, 0]], "accuracy", from_logits=True)
    assert result["accuracy"] == 0.75


def test_rule_is_compared_with_logits(backend):
    models = {"rule": BINARY * 1.0, "network": 4.0 * BINARY - 2}
    result = gm.compare(BINARY, models, "accuracy", from_logits=True)
    assert result.metrics["value"].tolist() == [1, 1]
    assert any("'rule'" in note and "logits" in note for note in result.notes)


@all_executors
@pytest.mark.parametrize(
    ("y_true", "y_score", "metrics"),
    [
        (CLASSES, special.softmax(LOGITS, axis=1), ["log_loss", "brier"]),
        (CLASSES, special.softmax(LOGITS, axis=1), ["log_loss", "roc_auc"]),
        (CLASSES, np.eye(4)[LOGITS.argmax(axis=1)], ["log_loss", "accuracy"]),
        (BINARY, special.softmax(LOGITS[:, :2], axis=1), ["log_loss", "f1@threshold=0.2"]),
    ],
    ids=["row reductions", "ranked", "one-hot", "two columns"],
)
def test_rows_that_sum_to_one_are_read_as_probabilities(evaluate, y_true, y_score, metrics):
    result = evaluate(y_true, y_score, metrics=metrics, from_logits=True)
    assert dict(result) == pytest.approx(dict(gm.evaluate(y_true, y_score, metrics)))


def test_probabilities_on_gpu_give_their_value_or_raise_if_deferred(cupy):
    probabilities = special.softmax(LOGITS, axis=1).astype(np.float32)
    batch = cupy.asarray(CLASSES), cupy.asarray(probabilities)
    expected = gm.log_loss(CLASSES, probabilities)
    assert gm.evaluate(*batch, "log_loss", from_logits=True)["log_loss"] == pytest.approx(expected)
    evaluator = gm.Evaluator("log_loss", from_logits=True, defer_checks=True)
    evaluator.update(*batch)
    with pytest.raises(ValueError, match="from_logits=False"):
        evaluator.compute()


@all_executors
@pytest.mark.parametrize("scale", [1, 0.05], ids=["common", "rare"])
@pytest.mark.parametrize("shape", [(40,), (20, 2)], ids=["binary", "multilabel"])
def test_scores_within_unit_interval_raise_unless_only_ranked(evaluate, scale, shape):
    y_true, y_score = BINARY.reshape(shape), scale * rng.random(shape)
    for metrics in (None, "accuracy", "log_loss", "f1@threshold=0.3", "calibration_ratio"):
        with pytest.raises(ValueError, match="from_logits=False"):
            evaluate(y_true, y_score, metrics=metrics, from_logits=True)
    result = evaluate(y_true, y_score, metrics="roc_auc", from_logits=True)
    assert result["roc_auc"] == pytest.approx(gm.roc_auc_score(y_true, y_score))


@all_executors
@pytest.mark.parametrize(
    "logits",
    [
        np.array([0.2, 0.9, 0.4, 0.7]),
        np.zeros(40),
        np.linspace(0.1, 0.2, 40),
        np.array([-3, 2, 0, 1]),
        np.append(np.arange(39) % 2, -0.5),
        np.append(np.linspace(0, 1, 39), 3),
    ],
    ids=["few", "zeros", "untrained", "integers", "labels at first", "probabilities at first"],
)
def test_binary_logits_stay_logits(evaluate, logits):
    y_true = BINARY[: len(logits)]
    result = evaluate(y_true, logits, metrics="log_loss", from_logits=True)
    assert result["log_loss"] == pytest.approx(gm.log_loss(y_true, special.expit(logits)))


@all_executors
@pytest.mark.parametrize("metrics", [["log_loss"], ["log_loss", "roc_auc"]])
def test_class_logits_stay_logits(evaluate, metrics):
    probabilities_at_first = np.vstack([special.softmax(LOGITS[:-1], axis=1), LOGITS[-1:]])
    for logits in (probabilities_at_first, rng.random((40, 4)), np.zeros((40, 4))):
        expected = gm.log_loss(CLASSES, special.softmax(logits, axis=1))
        result = evaluate(CLASSES, logits, metrics=metrics, from_logits=True)
        assert result["log_loss"] == pytest.approx(expected)
