import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumetrics as gm
from gpumetrics.inputs import predicted_labels
from tests.agreement import assert_agreement
from tests.samples import Sample, choose_labels, generators, label_samples, multilabel_samples

any_labels = label_samples() | multilabel_samples()


@given(label_samples(), st.sampled_from([None, "true", "pred", "all"]), st.none() | generators)
def test_confusion_matrix_agrees(sample, normalize, rng):
    labels = rng and choose_labels(rng, sample)
    assert_agreement("confusion_matrix", sample, exact=True, normalize=normalize, labels=labels)


@given(label_samples() | multilabel_samples(), st.booleans(), st.none() | generators)
def test_multilabel_confusion_matrix_agrees(sample, samplewise, rng):
    options = {"samplewise": samplewise, "labels": rng and choose_labels(rng, sample)}
    assert_agreement("multilabel_confusion_matrix", sample, exact=True, counts=True, **options)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64"])
@pytest.mark.parametrize("outlier", [None, 100, -1])
def test_outlier_label_in_last_row_of_long_input_is_counted(dtype, outlier):
    y_true, y_pred = np.random.default_rng(0).integers(0, 7, (2, 140_001))
    y_pred[-1] = outlier or 0
    sample = Sample(y_true.astype(dtype), y_pred.astype(dtype), None, "offset")
    assert_agreement("confusion_matrix", sample, exact=True)


@pytest.mark.parametrize("class_count", [3, 100, 101, 150, 700])
@pytest.mark.parametrize("weighted", [False, True])
def test_matrix_dominated_by_one_element_agrees(class_count, weighted):
    rng = np.random.default_rng(class_count)
    y_true, y_pred = rng.integers(0, class_count, (2, 40_000)) * (rng.random(40_000) < 0.1)
    sample = Sample(y_true, y_pred, rng.random(40_000) if weighted else None, "contiguous")
    assert_agreement("confusion_matrix", sample, exact=True)


def test_screening_example_gives_known_counts_and_scores(backend):
    y_true, y_pred = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], [9978, 12, 2, 8], axis=1)
    assert gm.confusion_matrix(y_true, y_pred).tolist() == [[9978, 12], [2, 8]]
    assert gm.precision_score(y_true, y_pred) == 0.4
    assert gm.recall_score(y_true, y_pred) == 0.8


def test_matrix_index_does_not_overflow_label_dtype(backend):
    labels = np.uint8([19, 3])
    matrix = gm.confusion_matrix(labels, labels, labels=range(20))
    assert np.argwhere(matrix).tolist() == [[3, 3], [19, 19]]


def test_extreme_64_bit_labels_stay_distinct(backend):
    y_true = np.uint64([2**64 - 1, 2**64 - 200, 2**64 - 1])
    assert gm.confusion_matrix(y_true, y_true[::-1]).tolist() == [[1, 0], [0, 2]]
    assert gm.accuracy_score(np.uint64([2**62, 2**62 + 1]), np.int64([2**62, 2**62])) == 0.5


@pytest.mark.parametrize(
    ("memory", "class_count", "message"),
    [
        (10**12, 70_000, "39.2 GB. On this machine it may have 65,534 classes"),
        (16 * 10**9, 60_000, "28.8 GB. On this machine it may have 31,622 classes"),
    ],
)
def test_matrix_larger_than_memory_raises(backend, monkeypatch, memory, class_count, message):
    monkeypatch.setattr(predicted_labels, "get_host_memory_limit", lambda: memory)
    labels = np.arange(class_count)
    with pytest.raises(ValueError, match=message):
        gm.confusion_matrix([0, 1], [0, 1], labels=labels)
    with pytest.raises(ValueError, match=message):
        gm.confusion_matrix(labels, labels)
    with pytest.raises(ValueError, match=message):
        gm.cohen_kappa_score(labels, labels, weights="linear")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": []}, "at least one label"),
        ({"labels": [5, 6]}, "At least one of labels must be in y_true"),
        ({"labels": [0, 0]}, "twice"),
        ({"labels": ["a"]}, "both be text, or both be numbers"),
        ({"normalize": "rows"}, "normalize must be one of 'true', 'pred', 'all', None"),
    ],
)
def test_invalid_options_raise(backend, options, message):
    with pytest.raises(ValueError, match=message):
        gm.confusion_matrix([0, 1], [0, 1], **options)


@pytest.mark.parametrize("class_count", [1, 2, 16, 17])
def test_long_input_with_few_classes_matches_histogram(backend, class_count):
    y_true, y_pred = np.random.default_rng(0).integers(0, class_count, (2, 40_001))
    expected = np.histogram2d(y_true, y_pred, np.arange(class_count + 2))[0]
    assert (
        gm.confusion_matrix(y_true, y_pred, labels=range(class_count + 1)).tolist()
        == expected.tolist()
    )


@given(any_labels)
def test_mcc_agrees(sample):
    assert_agreement("matthews_corrcoef", sample, exact=True)


@given(label_samples(), st.sampled_from([None, "linear", "quadratic"]), st.none() | generators)
def test_kappa_agrees(sample, weights, rng):
    labels = rng and choose_labels(rng, sample)
    assert_agreement("cohen_kappa_score", sample, exact=True, weights=weights, labels=labels)


@given(label_samples([2, 2, 3]), st.sampled_from([np.nan, 1.0, {"LR+": np.inf, "LR-": 0.0}]))
def test_likelihood_ratios_agree(sample, replacement):
    assert_agreement(
        "class_likelihood_ratios", sample, exact=True, replace_undefined_by=replacement
    )


def test_mcc_does_not_overflow(backend):
    y_true, y_pred = np.repeat(
        [[0, 0, 1, 1], [0, 1, 0, 1]], [90_000, 10_000, 10_000, 90_000], axis=1
    )
    assert gm.matthews_corrcoef(y_true, y_pred) == pytest.approx(0.8, abs=1e-15)


def test_mcc_of_constant_prediction_is_exactly_zero(backend):
    rng = np.random.default_rng(0)
    assert gm.matthews_corrcoef(rng.integers(0, 9, 99), [4] * 99, sample_weight=rng.random(99)) == 0
