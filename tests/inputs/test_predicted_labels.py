"""Predictions that are not among the true classes: more classes, scores or another encoding."""

import numpy as np
import pytest

import gpumetrics as gm
from tests.inputs.executors import all_executors

rng = np.random.default_rng(0)
SORTED = np.repeat([0, 1], 32)
BINARY, CLASSES = rng.integers(0, 2, 400), rng.integers(0, 3, 200)
NOISY = np.where(rng.random(200) < 0.9, CLASSES, rng.integers(0, 3, 200))
NAMES = np.array(["cat", "dog", "fox"])

SAMPLES = {
    "error on class 0": ([0, 0, 1, 1], [0, 2, 1, 1]),
    "error on class 1": ([0, 0, 1, 1], [0, 0, 1, 2]),
    "one class": ([0, 0, 0, 0], [0, 7, 3, 3]),
    "other classes": ([3, 3, 4, 4], [3, 9, 4, 4]),
    "text": (["cat", "cat", "dog", "dog"], ["cat", "fox", "dog", "dog"]),
    "untrained": (SORTED, rng.integers(0, 10, 64)),
    "untrained with many classes": (SORTED, rng.choice([412, 873], 64)),
    "large": (BINARY, np.where(rng.random(400) < 0.9, BINARY, 5)),
}
SCORES = {
    "four percentages": ([0, 0, 1, 1], [10, 20, 80, 90]),
    "four ratings": ([0, 0, 1, 1], [0, 1, 2, 3]),
    "mask": ([0, 0, 0, 1], [0, 0, 0, 255]),
    "counts": (BINARY, BINARY * rng.choice([1, 1, 2], 400)),
    "ratings": (BINARY, rng.integers(1, 5, 400) + BINARY),
    "uninformative": (BINARY, rng.integers(0, 5, 400)),
}
ENCODINGS = {
    "truth from 1": (CLASSES + 1, NOISY),
    "predictions from 1": (CLASSES, NOISY + 1),
    "three rows": ([1, 2, 3], [0, 1, 2]),
    "class never predicted": (CLASSES + 1, np.minimum(NOISY, 1)),
    "argmax": (10 * CLASSES, NOISY),
    "encoded truth": (CLASSES, 10 * NOISY),
    "disjoint numbers": (CLASSES + 10, NOISY + 20),
    "letter case": (NAMES[CLASSES], np.array(["Cat", "dog", "fox"])[NOISY]),
    "disjoint text": (NAMES[CLASSES], np.array(["LABEL_0", "LABEL_1", "LABEL_2"])[NOISY]),
}


@all_executors
@pytest.mark.parametrize(("y_true", "y_pred"), SAMPLES.values(), ids=SAMPLES)
def test_sample_with_two_true_classes_is_multiclass(evaluate, y_true, y_pred):
    metrics = ["accuracy", "f1"]
    expected = gm.evaluate(y_true, y_pred, metrics, task="multiclass")
    assert dict(evaluate(y_true, y_pred, metrics=metrics)) == pytest.approx(dict(expected))
    assert expected["accuracy"] == pytest.approx(np.equal(y_true, y_pred).mean())


def test_default_metrics_read_predictions_that_contradict_scores_as_labels(backend):
    result = gm.evaluate([0, 0, 1, 1], [0, 2, 1, 1])
    assert (result.task, result["accuracy"]) == ("multiclass", 0.75)
    assert gm.evaluate([0, 0, 1, 1], [0, 2, 1, 1], "roc_auc")["roc_auc"] == 0.5


@all_executors
@pytest.mark.parametrize(("y_true", "y_score"), SCORES.values(), ids=SCORES)
def test_integer_scores_need_threshold_or_task(evaluate, y_true, y_score):
    with pytest.raises(ValueError, match=r"pass threshold.*task='multiclass'"):
        evaluate(y_true, y_score, metrics="accuracy")
    as_scores = evaluate(y_true, y_score, metrics="accuracy", threshold=2)
    assert as_scores["accuracy"] == pytest.approx(np.mean(np.greater_equal(y_score, 2) == y_true))
    assert evaluate(y_true, y_score)["roc_auc"] == pytest.approx(gm.roc_auc_score(y_true, y_score))


def test_error_for_two_unknown_classes_names_both_remedies():
    y_true, y_pred = BINARY + 3, rng.integers(0, 10, 400)
    with pytest.raises(ValueError, match=r"pos_label.*task='multiclass'"):
        gm.evaluate(y_true, y_pred, "accuracy")
    result = gm.evaluate(y_true, y_pred, "accuracy", task="multiclass")
    assert result["accuracy"] == np.mean(y_true == y_pred)


def test_third_text_label_does_not_change_binary_f1_to_macro():
    y_true, y_pred = ["no", "no", "yes", "yes"], ["no", "maybe", "yes", "yes"]
    assert gm.evaluate(y_true, y_pred, "accuracy")["accuracy"] == 0.75
    with pytest.raises(ValueError, match="task='multiclass'"):
        gm.evaluate(y_true, y_pred, "f1")


@all_executors
@pytest.mark.parametrize(("y_true", "y_pred"), ENCODINGS.values(), ids=ENCODINGS)
def test_different_encodings_raise_unless_classes_are_listed(evaluate, y_true, y_pred):
    with pytest.raises(ValueError, match=r"Convert .* list them in labels"):
        evaluate(y_true, y_pred, metrics="accuracy")
    result = evaluate(y_true, y_pred, metrics="accuracy", labels=np.union1d(y_true, y_pred))
    assert result["accuracy"] == pytest.approx(gm.accuracy_score(y_true, y_pred))


def test_error_names_the_mapping(backend):
    with pytest.raises(ValueError, match="0 as 1, 1 as 2, 2 as 3"):
        gm.evaluate(CLASSES + 1, NOISY, sample_weight=rng.random(200))


@pytest.mark.parametrize(
    ("y_true", "y_pred"),
    [
        ([1, 2, 3, 3], [1, 2, 0, 2]),
        ([1, 2, 3], [7, 8, 9]),
        ([0, 1, 2, 0, 1, 2], [0, 1, 7, 0, 1, 7]),
        (CLASSES + 1, rng.integers(0, 3, 200)),
        (rng.integers(0, 500, 50), rng.integers(500, 503, 50)),
    ],
)
def test_weak_model_does_not_raise(backend, y_true, y_pred):
    assert gm.evaluate(y_true, y_pred, "accuracy")["accuracy"] == np.equal(y_true, y_pred).mean()
