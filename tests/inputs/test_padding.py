"""A padding label is never scored as a class."""

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from tests.api.executors import every_source

CLASS_INDICES = np.array([1, 0, 2, 1, 0, 2, 1])


def create_padded_labels(padding_label):
    return np.array([1, 0, padding_label, 1, 0, padding_label, 1])


@every_source
@pytest.mark.parametrize("padding_label", [-100, 255, 255.0, -999, 65535])
@pytest.mark.parametrize(
    "y_score",
    [
        np.eye(3)[CLASS_INDICES],
        np.eye(9)[CLASS_INDICES] * 5,
        np.eye(2)[CLASS_INDICES % 2],
        CLASS_INDICES,
        CLASS_INDICES / 3,
    ],
    ids=["three columns", "logits", "two columns", "labels", "one column"],
)
def test_padding_label_raises(backend, evaluate, padding_label, y_score):
    with pytest.raises(
        ValueError, match=f"label {padding_label:.0f}, which looks like padding.*labels"
    ):
        evaluate(create_padded_labels(padding_label), y_score)


@every_source
@pytest.mark.parametrize(
    ("y_true", "y_score", "options"),
    [
        (create_padded_labels(-100), create_padded_labels(-100), {}),
        (create_padded_labels(255), create_padded_labels(255), {}),
        (create_padded_labels(-1), np.eye(3)[CLASS_INDICES], {}),
        ([0, 1, 2, -1], [0, 1, 2, 0], {}),
        ([1, -100, 1, -100], [0.9, 0.8, 0.7, 0.9], {"pos_label": 1}),
        ([0, 255, 0, 0], np.eye(3)[[0, 1, 0, 0]], {}),
    ],
)
def test_padding_label_raises_in_other_input_formats(backend, evaluate, y_true, y_score, options):
    with pytest.raises(ValueError, match="padding"):
        evaluate(y_true, y_score, **options)


@every_source
@pytest.mark.parametrize(
    ("y_true", "y_score", "options"),
    [
        (create_padded_labels(-100), np.eye(3)[CLASS_INDICES], {"labels": [0, 1, -100]}),
        (create_padded_labels(255), create_padded_labels(255), {"labels": [0, 1, 255]}),
        (np.uint8([0, 255, 0, 255]), [0.1, 0.9, 0.2, 0.7], {"pos_label": 255}),
        (np.uint8([0, 255, 0, 255]), np.eye(2)[[0, 1, 0, 1]], {"pos_label": 255}),
        (np.uint8([0, 255, 0, 255]), np.uint8([0, 255, 0, 255]), {"pos_label": 255}),
        ([0, 128, 255], [0, 128, 255], {}),
        ([0, 128, 255], np.eye(3), {}),
        ([100, 0, -100], np.eye(3)[::-1], {}),
        ([3, 17, 255], [3, 17, 255], {}),
        ([3, 17, 255], np.eye(300)[[3, 17, 255]], {}),
        (np.arange(256), np.arange(256), {}),
        ([-1, 0, 1], np.eye(3), {}),
        ([-1, 0, 1, 2], [-1, 0, 1, 2], {}),
    ],
)
def test_class_that_resembles_padding_is_accepted(backend, evaluate, y_true, y_score, options):
    assert evaluate(y_true, y_score, metrics="accuracy", **options)["accuracy"] == 1


def test_evaluator_rejects_padding_at_update(backend):
    with pytest.raises(ValueError, match="padding"):
        gm.Evaluator().update([7, -100], np.eye(2, 50))


@pytest.mark.parametrize("function", [gm.calibration_error, gm.roc_curve])
def test_functions_that_infer_columns_reject_padding(backend, function):
    with pytest.raises(ValueError, match="padding"):
        function(create_padded_labels(-100), np.eye(3)[CLASS_INDICES])


def test_scikit_learn_functions_treat_padding_as_class(backend):
    expected = sklearn.metrics.accuracy_score(create_padded_labels(-100), CLASS_INDICES)
    assert gm.accuracy_score(create_padded_labels(-100), CLASS_INDICES) == expected
