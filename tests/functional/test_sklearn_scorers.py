"""scikit-learn gives a scorer the scores of the label that sorts last, unless told otherwise."""

import numpy as np
import pytest
from sklearn.metrics import make_scorer
from sklearn.naive_bayes import GaussianNB

import gpumetrics as gm

IS_YES = np.arange(40) % 3 == 0
FEATURES = np.random.default_rng(0).normal(IS_YES * 2.0)[:, None]


def run_scorer(function, classes, **options):
    y_true = np.array(classes)[IS_YES.astype(int)]
    scorer = make_scorer(function, response_method="predict_proba", **options)
    return scorer(GaussianNB().fit(FEATURES, y_true), FEATURES, y_true)


@pytest.mark.parametrize(
    "function", [gm.brier_score_loss, gm.calibration_error, gm.break_even_point]
)
@pytest.mark.parametrize("classes", [("no", "Yes"), ("false", "TRUE")])
def test_positive_class_that_sorts_first_requires_pos_label(backend, function, classes):
    expected = pytest.approx(run_scorer(function, [0, 1]))
    with pytest.raises(ValueError, match=f"'{classes[0]}' sorts last.*pos_label"):
        run_scorer(function, classes)
    assert run_scorer(function, classes, pos_label=classes[1]) == expected
    assert run_scorer(function, [label.lower() for label in classes]) == expected


def test_ks_is_the_same_for_either_class(backend):
    assert run_scorer(gm.ks_statistic, ["no", "Yes"]) == pytest.approx(
        run_scorer(gm.ks_statistic, [0, 1])
    )
