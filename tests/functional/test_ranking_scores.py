import itertools

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given

import gpumetrics as gm
from gpumetrics.exceptions import emit_warning
from tests.agreement import assert_agreement
from tests.functional.references import assume_positive_support, averages, wrap_with_ranks
from tests.samples import (
    binary_samples,
    multiclass_samples,
    multilabel_samples,
    probability_samples,
)


def compute_reference_break_even(y_true, y_score, sample_weight):
    weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
    remaining = positives = weights[y_true == 1].sum()
    if positives == 0:
        emit_warning("undefined")
        return np.nan
    true_positives = 0.0
    for score in np.unique(y_score)[::-1]:
        is_tied = y_score == score
        if tie_weight := weights[is_tied].sum():
            true_positives += weights[is_tied & (y_true == 1)].sum() * min(
                max(remaining / tie_weight, 0), 1
            )
        remaining -= tie_weight
    return true_positives / positives


@given(binary_samples())
def test_average_precision_agrees(sample):
    reference = wrap_with_ranks(sklearn.metrics.average_precision_score)
    assert_agreement("average_precision_score", sample, reference=reference)


@given(binary_samples())
def test_break_even_agrees(sample):
    assert_agreement("break_even_point", sample, reference=compute_reference_break_even)


def test_average_precision_is_invariant_to_order_within_ties(backend):
    for y_true in set(itertools.permutations([1, 1, 0, 0])):
        value = gm.average_precision_score([*y_true, 1], [0.7, 0.7, 0.7, 0.7, 0.2])
        assert value == pytest.approx(8 / 15, abs=1e-15)


def test_average_precision_is_not_a_trapezoid(backend):
    assert gm.average_precision_score([1] + [0] * 9, [0.5] * 10) == 0.1


def test_average_precision_skips_zero_weight_rows(backend):
    value = gm.average_precision_score([0, 1, 0, 1], [9, 8, 4, 2], sample_weight=[0, 1, 1, 1])
    assert value == pytest.approx(5 / 6, abs=1e-15)


def test_break_even_interpolates_within_ties(backend):
    assert gm.break_even_point([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8]) == 0.5
    assert gm.break_even_point(["Yes", "Yes", "No", "No"], [9, 4, 4, 4]) == pytest.approx(2 / 3)


@given(multilabel_samples(scored=True) | multiclass_samples(), averages)
def test_averaged_average_precision_agrees(sample, average):
    assume_positive_support(sample, average)
    assert_agreement("average_precision_score", sample, average=average)


@given(probability_samples())
def test_ks_agrees(sample):
    def reference(*arrays, **options):
        fpr, tpr, _ = sklearn.metrics.roc_curve(*arrays, **options)
        return np.abs(tpr - fpr).max()

    assert_agreement("ks_statistic", sample, exact=True, reference=reference)
