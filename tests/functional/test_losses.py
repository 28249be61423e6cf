import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve

import gpumetrics as gm
from tests.agreement import assert_agreement
from tests.functional.references import assert_matches_sklearn
from tests.samples import (
    make_imbalanced_sample,
    multiclass_samples,
    multilabel_samples,
    probability_samples,
    score_matrices,
    softmax,
)

samples = probability_samples() | multiclass_samples([2, 3, 7]) | multilabel_samples(scored=True)
rng = np.random.default_rng(0)
Y_TRUE, PROBABILITIES = make_imbalanced_sample(rng, 3000)


@given(samples, st.booleans())
def test_log_loss_agrees(sample, normalize):
    assert_agreement("log_loss", sample, normalize=normalize)


@given(samples, st.sampled_from(["auto", True, False]), st.sampled_from([None, 0]))
def test_brier_agrees(sample, scale_by_half, pos_label):
    assert_agreement("brier_score_loss", sample, scale_by_half=scale_by_half, pos_label=pos_label)


@given(probability_samples() | multiclass_samples(), st.integers(1, 20))
def test_calibration_error_agrees(sample, n_bins):
    def reference(y_true, y_proba, sample_weight, n_bins):
        weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
        if y_proba.ndim == 2:
            y_true, y_proba = (
                np.unique(y_true)[y_proba.argmax(axis=1)] == y_true,
                y_proba.max(axis=1),
            )
        bins = np.minimum(np.floor(y_proba * n_bins), n_bins - 1)
        gaps = [(weights * (y_true - y_proba))[bins == b].sum() for b in range(n_bins)]
        return np.abs(gaps).sum() / weights.sum()

    assert_agreement("calibration_error", sample, reference=reference, n_bins=n_bins)


def test_last_calibration_bin_includes_probability_one(backend):
    assert gm.calibration_error([1, 0], [0.8, 1.0], n_bins=2) == pytest.approx(0.4)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_log_loss_clips_at_epsilon_of_dtype(backend, dtype):
    y_proba = np.array([0, 0.25, 1], dtype)
    expected = sklearn.metrics.log_loss([1, 0, 1], y_proba)
    assert gm.log_loss([1, 0, 1], y_proba) == pytest.approx(
        expected, rel=10 * float(np.finfo(dtype).eps)
    )


@pytest.mark.parametrize("function", [gm.log_loss, gm.brier_score_loss, gm.calibration_error])
def test_scores_outside_unit_interval_raise(backend, function):
    with pytest.raises(ValueError, match=r"y_proba must hold probabilities, but has 1\.5 at row 1"):
        function([0, 1], [0.5, 1.5])


def test_pos_label_may_be_zero_dimensional_array(backend):
    assert gm.brier_score_loss([0, 1], [0.0, 0.5], pos_label=np.array(1)) == 0.125


@given(
    probability_samples() | multilabel_samples(scored=True),
    st.sampled_from(["uniform_average", "raw_values", [0.25, 2.0], "median"]),
)
def test_mean_squared_error_agrees(sample, multioutput):
    assert_agreement("mean_squared_error", sample, multioutput=multioutput)


def test_unsigned_differences_do_not_wrap(backend):
    assert gm.mean_squared_error(np.uint8([0, 200]), np.uint8([100, 0])) == 25_000


def test_hinge_loss_and_d2_match_scikit_learn(backend):
    @settings(max_examples=20)
    @given(score_matrices())
    def check_sample(sample):
        scores, weights = sample
        (row_count, class_count), options = scores.shape, {"sample_weight": weights}
        classes, probabilities = np.arange(row_count) % class_count, softmax(scores)
        text_labels = np.array(["a", "b"])[classes % 2]
        assert_matches_sklearn("hinge_loss", classes * 3, scores, **options)
        assert_matches_sklearn("hinge_loss", text_labels, scores[:, 0], **options)
        for name in ("d2_log_loss_score", "d2_brier_score"):
            assert_matches_sklearn(name, classes, probabilities, **options)
            assert_matches_sklearn(name, np.eye(class_count)[classes], probabilities, **options)
            assert_matches_sklearn(name, classes % 2, probabilities[:, 0], **options)

    check_sample()


@pytest.mark.parametrize(
    ("y_true", "message"), [([0, 1, 2], "a column for each"), ([1, 1], "both classes in labels")]
)
def test_hinge_loss_of_one_column_needs_two_classes(backend, y_true, message):
    with pytest.raises(ValueError, match=message):
        gm.hinge_loss(y_true, [1, 2, 3][: len(y_true)])


@pytest.mark.parametrize("digits", [1, 2, 9])
def test_quantile_calibration_error_matches_calibration_curve(backend, digits):
    probabilities = PROBABILITIES.round(digits)
    frequency, probability = calibration_curve(Y_TRUE, probabilities, n_bins=7, strategy="quantile")
    sizes = np.bincount(
        np.searchsorted(np.quantile(probabilities, np.arange(1, 7) / 7), probabilities)
    )
    expected = np.average(abs(frequency - probability), weights=sizes[sizes > 0])
    assert gm.calibration_error(
        Y_TRUE, probabilities, n_bins=7, strategy="quantile"
    ) == pytest.approx(expected)


@pytest.mark.parametrize("digits", [1, 9])
def test_quantile_calibration_plot_matches_calibration_curve(backend, digits):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    probabilities = PROBABILITIES.round(digits)
    ax = gm.evaluate(Y_TRUE, probabilities).plot_calibration(
        figure.add_subplot(), strategy="quantile"
    )
    probability, frequency = ax.lines[0].get_data()
    expected = calibration_curve(Y_TRUE, probabilities, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(
        np.interp(expected[1], probability, frequency), expected[0], atol=0.04
    )
    assert probability[0] == pytest.approx(expected[1][0], abs=2e-3)
