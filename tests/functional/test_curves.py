import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

import gpumetrics as gm
from tests.agreement import assert_agreement, assert_same
from tests.samples import binary_samples, multiclass_samples, probability_samples


def create_float64_reference(name):
    """Without weights, scikit-learn computes rates in the float type of the scores."""

    def compute_curve(y_true, y_score, *, sample_weight, **options):
        weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
        return getattr(sklearn.metrics, name)(y_true, y_score, sample_weight=weights, **options)

    return compute_curve


@given(binary_samples(), st.booleans(), st.sampled_from([None, 0, 1]))
@pytest.mark.parametrize("name", ["roc_curve", "precision_recall_curve"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_curves_agree(name, sample, drop_intermediate, pos_label):
    options = {"drop_intermediate": drop_intermediate, "pos_label": pos_label}
    assert_agreement(name, sample, exact=True, reference=create_float64_reference(name), **options)


@given(probability_samples(), st.booleans())
def test_det_curve_agrees(sample, drop_intermediate):
    if sample.weights is not None:  # scikit-learn divides by zero on a class with no weight.
        sample = sample._replace(weights=sample.weights + 1)
    options = {"reference": create_float64_reference("det_curve"), "exact": True}
    assert_agreement("det_curve", sample, drop_intermediate=drop_intermediate, **options)


@given(multiclass_samples(), st.booleans())
@pytest.mark.parametrize("name", ["roc_curve", "precision_recall_curve"])
def test_multiclass_scores_give_one_curve_per_class(name, sample, drop_intermediate):
    def reference(y_true, scores, **options):
        curves = [
            create_float64_reference(name)(y_true == label, column, **options)
            for label, column in zip(np.unique(y_true), scores.T, strict=True)
        ]
        return list(zip(*curves, strict=True))

    assert_agreement(
        name, sample, exact=True, reference=reference, drop_intermediate=drop_intermediate
    )


@pytest.mark.parametrize("label_format", ["integers", "one-hot", "one column"])
def test_one_vs_rest_curve_matches_textbook_example(backend, label_format):
    y_true = np.array([2, 1, 0, 2, 0, 1, 1, 1, 2, 1])
    digits = [127, 163, 523, 118, 424, 631, 424, 415, 118, 181]
    scores = np.array([list(map(int, str(row))) for row in digits]) / 10
    if label_format == "one column":
        fpr, tpr, thresholds = gm.roc_curve(y_true, scores[:, 0], pos_label=0)
    else:
        curves = gm.roc_curve(np.eye(3)[y_true] if label_format == "one-hot" else y_true, scores)
        (fpr, _, _), (tpr, _, _), (thresholds, _, _) = curves
    assert fpr.tolist() == [0, 0.125, 0.125, 0.375, 1]
    assert tpr.tolist() == [0, 0, 0.5, 1, 1]
    assert thresholds.tolist() == [np.inf, 0.6, 0.5, 0.4, 0.1]
    assert gm.auc(fpr, tpr) == 0.8125


def test_counts_are_exact_with_float16_scores(backend):
    y_true = np.arange(2050) < 2049
    precision, recall, _ = gm.precision_recall_curve(y_true, y_true.astype(np.float16))
    assert precision.tolist() == [2049 / 2050, 1, 1]
    assert recall.tolist() == [1, 1, 0]


def test_zero_weight_score_is_not_a_threshold(backend):
    curve = gm.precision_recall_curve([0, 1, 0, 1], [9, 8, 4, 2], sample_weight=[0, 1, 1, 1])
    assert curve[2].tolist() == [2, 4, 8]


def test_subnormal_thresholds_are_preserved(backend):
    y_score = np.float32([1e-42, 2e-42])
    assert gm.roc_curve([0, 1], y_score)[2].tolist() == [np.inf, *y_score[::-1].tolist()]


def test_weighted_curves_are_monotonic(backend):
    rng = np.random.default_rng(0)
    y_true, y_score, weights = rng.random(9000) < 0.3, rng.random(9000), rng.lognormal(0, 9, 9000)
    fpr, tpr, _ = gm.roc_curve(y_true, y_score, sample_weight=weights, drop_intermediate=False)
    assert np.diff(fpr).min() >= 0
    assert np.diff(tpr).min() >= 0
    assert fpr[-1] == tpr[-1] == 1


def test_equal_weights_give_unweighted_curve(backend):
    rng = np.random.default_rng(0)
    y_true, y_score = rng.random(3000) < 0.3, rng.integers(0, 1500, 3000)
    weighted = gm.roc_curve(y_true, y_score, sample_weight=np.full(3000, 0.1))
    assert_same(weighted, gm.roc_curve(y_true, y_score))


@pytest.mark.parametrize("step", [1, -1])
def test_auc_accepts_increasing_and_decreasing_x(backend, step):
    rng = np.random.default_rng(0)
    x, y = np.sort(rng.random(50))[::step], rng.normal(size=50)
    assert gm.auc(x, y) == pytest.approx(sklearn.metrics.auc(x, y), abs=1e-15)


@pytest.mark.parametrize(
    ("x", "message"), [([0, 2, 1], "turns at row 1"), ([1], "at least 2 points")]
)
def test_auc_rejects_invalid_x(backend, x, message):
    with pytest.raises(ValueError, match=message):
        gm.auc(x, x)
