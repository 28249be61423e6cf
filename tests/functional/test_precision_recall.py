import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
from hypothesis import assume, given
from hypothesis import strategies as st

import gpumetrics as gm
from tests.agreement import assert_agreement, assert_same
from tests.samples import choose_labels, generators, label_samples, multilabel_samples

samples = label_samples() | label_samples([2]) | multilabel_samples()
averages = st.sampled_from(["binary", "micro", "macro", "weighted", "samples", None])
zero_divisions = st.sampled_from(["warn", 0, 1, np.nan])


@pytest.mark.parametrize("name", ["precision_score", "recall_score", "f1_score", "jaccard_score"])
@given(samples, averages, zero_divisions, st.none() | generators)
def test_scores_agree(name, sample, average, zero_division, rng):
    assume(name != "jaccard_score" or zero_division == zero_division)  # scikit-learn refuses NaN.
    labels = rng and choose_labels(rng, sample)
    options = {"average": average, "zero_division": zero_division, "labels": labels}
    assert_agreement(name, sample, exact=True, **options)


@pytest.mark.parametrize("name", ["fbeta_score", "precision_recall_fscore_support"])
@given(samples, averages, zero_divisions, st.sampled_from([0, 0.5, 2, np.inf]))
def test_f_scores_agree(name, sample, average, zero_division, beta):
    # At these two, scikit-learn's fbeta_score is silent about 0/0.
    assume(name != "fbeta_score" or zero_division != "warn" or beta not in (0, np.inf))
    options = {"average": average, "zero_division": zero_division, "beta": beta}
    assert_agreement(name, sample, exact=True, counts=True, **options)


@given(label_samples([3, 10]) | multilabel_samples())
def test_specificity_is_the_recall_of_the_rest(sample):
    def reference(y_true, y_pred, **options):
        if y_true.ndim == 1:
            classes = np.union1d(y_true, y_pred)
            assume(len(classes) > 1)
            y_true, y_pred = y_true[:, None] == classes, y_pred[:, None] == classes
        return sklearn.metrics.recall_score(y_true == 0, y_pred == 0, **options)

    assert_agreement("specificity_score", sample, reference=reference, average=None)


@pytest.mark.parametrize("average", ["micro", "weighted", "samples", None])
@pytest.mark.parametrize("dense_truth", [False, True])
def test_sparse_input_matches_dense_input(backend, average, dense_truth):
    rng = np.random.default_rng(0)
    y_true, y_pred = rng.random((2, 40, 5)) < 0.4
    options = {
        "average": average,
        "labels": [3, 0],
        "sample_weight": rng.random(40),
        "zero_division": 0,
    }
    sparse = (
        y_true if dense_truth else scipy.sparse.coo_array(y_true),
        scipy.sparse.csc_matrix(y_pred),
    )
    assert_same(gm.f1_score(*sparse, **options), gm.f1_score(y_true, y_pred, **options))


def test_sparse_matrices_stay_sparse():
    ones = scipy.sparse.eye_array(300_000, format="csr")
    assert gm.f1_score(ones, ones, average="macro") == gm.accuracy_score(ones, ones) == 1
    with pytest.raises(ValueError, match=r"y_pred must hold only 0 and 1, but has 2\.0 at row 0"):
        gm.f1_score(ones, 2 * ones, average="macro")


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((14, 56, 6), 0.31111), ((14, 6, 56), 0.31111), ((28, 7, 12), 0.74667), ((6, 24, 14), 0.24)],
)
def test_f1_matches_textbook_examples(backend, counts, expected):
    y_true, y_pred = np.repeat([[1, 0, 1], [1, 1, 0]], counts, axis=1)
    assert gm.f1_score(y_true, y_pred) == pytest.approx(expected, abs=5e-6)


def test_f1_without_true_positives_is_not_zero_division(backend):
    assert gm.f1_score([1, 1, 0], [0, 0, 1], zero_division=1) == 0


def test_memory_is_linear_in_class_count(backend):
    labels = np.arange(1_000_000)
    tracemalloc.start()
    value = gm.f1_score([5, 999_999], [5, 999_999], labels=labels, average="macro", zero_division=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == 2e-6
    assert peak < 200 * len(labels)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2], {}, "average='binary' needs two classes, but there are 3: 0, 1, 2"),
        (["a", "b"], {}, "pos_label=1 is not one of the classes: 'a', 'b'"),
        ([0, 1], {"average": "mean"}, "average must be one of"),
        ([0, 1], {"zero_division": 2}, "zero_division must be one of"),
    ],
)
def test_invalid_options_raise(backend, y, options, message):
    with pytest.raises(ValueError, match=message):
        gm.f1_score(y, y, **options)


def test_absent_positive_class_gives_zero_with_warning(backend):
    with pytest.warns(gm.UndefinedMetricWarning):
        assert gm.f1_score(["a", "a"], ["a", "a"]) == 0
