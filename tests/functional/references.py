"""Helpers for comparing the metric functions with scikit-learn's."""

import numpy as np
import sklearn.metrics
from hypothesis import assume
from hypothesis import strategies as st

import gpumetrics as gm
from tests.agreement import assert_same

averages = st.sampled_from(["micro", "macro", "weighted", "samples", None])


def assert_matches_sklearn(name, *arguments, **options):
    actual = getattr(gm, name)(*arguments, **options)
    assert_same(actual, getattr(sklearn.metrics, name)(*arguments, **options))


def wrap_with_ranks(function):
    """Pass ranks to `function`: scikit-learn subtracts adjacent scores, which can overflow."""

    def call_with_ranks(y_true, y_score, **options):
        return function(y_true, np.unique(y_score, return_inverse=True)[1], **options)

    return call_with_ranks


def assume_positive_support(sample, average):
    """With no positives, scikit-learn's weighted average is 0 as ours is, but does not warn."""
    y_true = sample.y_true if sample.weights is None else sample.y_true[sample.weights > 0]
    assume(average != "weighted" or y_true.any())
