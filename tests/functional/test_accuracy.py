import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import gpumetrics as gm
from tests.agreement import assert_agreement
from tests.samples import (
    label_samples,
    multiclass_samples,
    multilabel_samples,
    probability_samples,
)

any_labels = label_samples() | multilabel_samples()


@given(any_labels, st.sampled_from(["accuracy_score", "zero_one_loss"]), st.booleans())
def test_accuracy_agrees(sample, name, normalize):
    assert_agreement(name, sample, exact=True, counts=not normalize, normalize=normalize)


@given(any_labels)
def test_hamming_loss_agrees(sample):
    assert_agreement("hamming_loss", sample, exact=True)


@given(any_labels, st.booleans())
def test_balanced_accuracy_agrees(sample, adjusted):
    weighted_labels = sample.y_true if sample.weights is None else sample.y_true[sample.weights > 0]
    assume(not adjusted or len(np.unique(weighted_labels)) > 1)  # scikit-learn divides by zero.
    assert_agreement("balanced_accuracy_score", sample, exact=True, adjusted=adjusted)


def test_accuracy_matches_textbook_example(backend):
    assert gm.accuracy_score([2, 2, 3, 1, 3], [1, 2, 3, 1, 2]) == 3 / 5
    assert gm.zero_one_loss([2, 2, 3, 1, 3], [1, 2, 3, 1, 2]) == 2 / 5


@given(multiclass_samples() | probability_samples(), st.integers(1, 5), st.booleans())
def test_top_k_agrees(sample, k, normalize):
    assert_agreement("top_k_accuracy_score", sample, exact=True, k=k, normalize=normalize)


def test_subnormal_scores_keep_their_order(backend):
    scores = np.float32([[2e-42, 1e-42, 0], [1e-42, 2e-42, 0]])
    assert gm.top_k_accuracy_score([0, 1], scores, k=1, labels=[0, 1, 2]) == 1
