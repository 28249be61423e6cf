"""Inputs in every format that `evaluate` accepts, ordered so that no prefix is representative."""

import numpy as np
import pytest

from tests.agreement import assert_same
from tests.samples import softmax

ROWS = 120
rng = np.random.default_rng(0)
_BINARY, _MULTICLASS = np.sort(rng.integers(0, 2, ROWS)), np.sort(rng.integers(0, 6, ROWS))
_PROBABILITIES = rng.random(ROWS).round(2)
_LOGITS = rng.normal(np.eye(6)[_MULTICLASS]).round(1)
_CLASS_NAMES = np.array(list("fedcba"))


def replace_last(values, last_value):
    """Return `values` ending in `last_value`, so that only the last row reveals the format."""
    return np.concatenate([values[:-1], [last_value]])


STREAMS = {
    "probabilities": (_BINARY, _PROBABILITIES.astype("f4"), {"threshold": 0.7}),
    "half precision": (_BINARY == 0, _PROBABILITIES.astype("f2"), {}),
    "late logit": (_BINARY, replace_last(_PROBABILITIES, 1.2), {}),
    "late fraction": (_BINARY * 2.0 - 1, replace_last(_PROBABILITIES.round(), 0.3), {}),
    "signed": (_BINARY, _LOGITS[:, 0], {"threshold": 0, "pos_label": 0}),
    "integer scores": (_BINARY, rng.integers(0, 9, ROWS), {"threshold": 4}),
    "named classes": (_CLASS_NAMES[_BINARY], _PROBABILITIES, {"pos_label": "e"}),
    "yes and no": (np.array(["Yes", "No"])[_BINARY], _PROBABILITIES, {"metrics": ["ks", "f1"]}),
    "binary labels": (_BINARY, _PROBABILITIES > 0.5, {}),
    "binary strings": (
        _CLASS_NAMES[_BINARY],
        _CLASS_NAMES[_PROBABILITIES.round().astype(int)],
        {"pos_label": "f"},
    ),
    "labels": (_MULTICLASS, _LOGITS.argmax(axis=1), {}),
    "strings": (
        _CLASS_NAMES[_MULTICLASS],
        _CLASS_NAMES[_LOGITS.argmax(axis=1)],
        {"labels": [*_CLASS_NAMES, "z"]},
    ),
    "two columns": (_BINARY, softmax(_LOGITS[:, :2]), {"threshold": 0.4}),
    "two logits": (_BINARY, replace_last(softmax(_LOGITS[:, :2]), [2, 1]), {}),
    "two logits, flipped": (_BINARY, _LOGITS[:, :2], {"pos_label": 0, "threshold": -0.5}),
    "two logits, as classes": (_BINARY, _LOGITS[:, :2], {"task": "multiclass"}),
    "two logits, one-hot": (np.eye(2)[_BINARY], _LOGITS[:, :2], {"task": "binary"}),
    "two labels": (np.eye(2)[_BINARY], replace_last(softmax(_LOGITS[:, :2]), [2, 1]), {}),
    "certain and wrong": (
        _BINARY,
        np.where(_PROBABILITIES < 0.3, 1.0 - _BINARY, _PROBABILITIES),
        {},
    ),
    "class probabilities": (_MULTICLASS, softmax(_LOGITS), {}),
    "absent class": (_MULTICLASS.clip(1), softmax(_LOGITS), {}),
    "classes from 1": (_MULTICLASS + 1, softmax(_LOGITS), {}),
    "sorted strings": (_CLASS_NAMES[_MULTICLASS], softmax(_LOGITS), {}),
    "listed strings": (_CLASS_NAMES[_MULTICLASS], softmax(_LOGITS), {"labels": _CLASS_NAMES}),
    "late bad sum": (_MULTICLASS, replace_last(softmax(_LOGITS), [0.5] * 6), {}),
    "one-hot": (np.eye(6)[_MULTICLASS], softmax(_LOGITS), {}),
    "late second label": (
        replace_last(np.eye(6)[_MULTICLASS], [1] * 6),
        softmax(_LOGITS),
        {"threshold": 0.2},
    ),
    "indicator matrices": (_LOGITS > 0, _LOGITS[::-1] > 0, {"threshold": 0}),
    "fewer predicted strings": (_CLASS_NAMES[_MULTICLASS], _CLASS_NAMES[_BINARY], {}),
    "two columns, from 1": (_BINARY + 1, softmax(_LOGITS[:, :2]), {"pos_label": 2}),
    "huge integers": (
        _BINARY,
        rng.integers(0, 9, ROWS, "u8") + (_MULTICLASS > 0) * np.uint64(2**63),
        {},
    ),
}
WEIGHTS = {
    "no weights": None,
    "counts": rng.integers(0, 4, ROWS) * (np.arange(ROWS) > 20),
    "floats": rng.random(ROWS),
}
every_stream = pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
every_weighting = pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)


def assert_same_result(actual, expected, *, exactly):
    for field in ("task", "rows", "classes", "threshold"):
        assert getattr(actual, field) == getattr(expected, field)
    assert actual.notes == expected.notes
    assert_same(dict(actual), dict(expected))
    for table in ("per_class", "curves", "calibration"):
        assert_same(getattr(actual, table), getattr(expected, table))
    assert_same(actual.confusion_matrix, expected.confusion_matrix, exactly=exactly)
    for metric in expected.keys() & {"roc_auc", "accuracy", "f1"} if exactly else ():
        assert actual[metric] == expected[metric]
