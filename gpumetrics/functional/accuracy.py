"""Accuracy, balanced accuracy, top-k accuracy, and the zero-one and Hamming losses."""

import math

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.exceptions import emit_warning
from gpumetrics.functional.averaging import (
    count_confusion_by_class,
    count_confusion_by_row,
    read_class_counts,
    warn_if_single_class,
)
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import compute_class_indices, parse_listed_classes
from gpumetrics.inputs.class_scores import ClassScores, validate_sorted_labels
from gpumetrics.inputs.columns import unscale_counts
from gpumetrics.inputs.data_frames import get_column_names
from gpumetrics.inputs.options import validate_count
from gpumetrics.inputs.predicted_labels import IndicatorMatrices, load_labels_or_indicators
from gpumetrics.metrics import classification
from gpumetrics.metrics.registry import Ratio
from gpumetrics.public_types import ArrayLike, LabelList


@retry_on_device_oom
def accuracy_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the fraction of rows that are predicted correctly.

    A multilabel row is correct only if all its labels are.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    normalize : bool, default True
        If False, count the correct rows instead.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The fraction of correct rows or, without `normalize`, their number or total weight.

    Examples
    --------
    >>> accuracy_score([2, 2, 3, 1, 3], [1, 2, 3, 1, 2])
    0.6
    """
    return _count_correct_and_incorrect(y_true, y_pred, normalize, sample_weight, backend)[0]


@retry_on_device_oom
def zero_one_loss(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the fraction of rows that are predicted incorrectly.

    A multilabel row is incorrect if any of its labels is.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    normalize : bool, default True
        If False, count the incorrect rows instead.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The fraction of incorrect rows or, without `normalize`, their number or total weight.

    Examples
    --------
    >>> zero_one_loss([2, 2, 3, 1, 3], [1, 2, 3, 1, 2])
    0.4
    """
    return _count_correct_and_incorrect(y_true, y_pred, normalize, sample_weight, backend)[1]


@retry_on_device_oom
def hamming_loss(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the fraction of labels that are predicted incorrectly.

    Each element of a multilabel matrix counts separately. For other input, this is `zero_one_loss`.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The loss, from 0 (best) to 1.

    Examples
    --------
    >>> hamming_loss([[0, 1], [1, 1]], [[0, 0], [1, 1]])
    0.25
    """
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_labels_or_indicators(selected_backend, y_true, y_pred, sample_weight)
        counts = count_confusion_by_class(predictions)
    if isinstance(predictions, IndicatorMatrices):
        return float((counts.fn + counts.fp).sum() / np.sum(counts))
    return float(classification.compute_error_rate(counts).compute_quotient())


@retry_on_device_oom
def balanced_accuracy_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    adjusted: bool = False,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean recall of the classes.

    A class that has no true rows is left out, with a warning.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    y_pred : array-like of shape (n_rows,)
        The predicted labels.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    adjusted : bool, default False
        Whether to rescale the score so that chance gives 0, while the best stays 1. With one true
        class, the result is then NaN, with a warning.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The mean recall, from 0 to 1. It can be negative if `adjusted`.

    Examples
    --------
    >>> balanced_accuracy_score([0, 0, 0, 0, 1], [0, 0, 1, 1, 1])
    0.75
    """
    counts = read_class_counts(y_true, y_pred, sample_weight, backend)
    recalls = classification.compute_balanced_accuracy(counts)
    if recalls.denominator < len(counts.tp):
        emit_warning("y_pred has classes that are not in y_true. They are left out.", UserWarning)
    else:
        warn_if_single_class(counts)
    value = float(
        Ratio(recalls.numerator - adjusted, recalls.denominator - adjusted).compute_quotient()
    )
    if math.isnan(value):
        emit_warning(
            "Adjusted balanced accuracy is undefined, as only one class is present in y_true."
        )
    return value


def _count_correct_and_incorrect(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    normalize: bool,
    sample_weight: ArrayLike | None,
    backend: BackendName | None,
) -> tuple[float, float]:
    """Return the weighted counts of correct and incorrect rows, as fractions if `normalize`."""
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_labels_or_indicators(selected_backend, y_true, y_pred, sample_weight)
        if isinstance(predictions, IndicatorMatrices):
            counts, weights = count_confusion_by_row(predictions)
            is_incorrect = counts.fn + counts.fp > 0
            totals = np.array(
                [
                    (mask if weights is None else mask * weights).sum()
                    for mask in (~is_incorrect, is_incorrect)
                ]
            )
        else:
            totals = predictions.class_counts[:2].sum(axis=1)
    correct, incorrect = (
        totals / totals.sum() if normalize else unscale_counts(totals, predictions.weights)
    ).tolist()
    return float(correct), float(incorrect)


@retry_on_device_oom
def top_k_accuracy_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    k: int = 2,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the fraction of rows whose true class is among their `k` top-scoring classes.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    y_score : array-like of shape (n_rows, n_classes) or (n_rows,)
        A column for each class in sorted order. Of equal scores, the later column ranks higher. For
        two classes, it may be the score of the greater one alone. That class then ranks first above
        0.5 if all scores lie in [0, 1], and otherwise above 0. Columns that are named after the
        classes are read by name.
    k : int, default 2
        The number of top classes. If it covers all classes, every row is correct, with a warning.
    normalize : bool, default True
        If False, count the correct rows instead.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    labels : array-like, optional
        All the classes in sorted order, if some are absent from `y_true`.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The fraction of correct rows or, without `normalize`, their number or total weight.

    Examples
    --------
    >>> top_k_accuracy_score([0, 1, 2, 2], [[5, 3, 2], [4, 3, 2], [2, 4, 3], [7, 2, 1]])
    0.75
    """
    validate_count("k", k, 1)
    validate_sorted_labels(labels)
    with select_backend(backend, y_score, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        true_labels, scores = batch.true_labels, batch.scores
        classes = (
            true_labels.classes if labels is None else parse_listed_classes(true_labels, labels)
        )
        if len(classes) == 2 and scores.values.ndim == true_labels.values.ndim == 1:
            threshold = (
                0.5 if scores.value_range.minimum >= 0 and scores.value_range.maximum <= 1 else 0
            )
            is_correct = (
                (scores.to_float64() > threshold) == compute_class_indices(true_labels, classes)
            ) | (k > 1)
        else:
            is_binary = (
                len(classes) == 2 and true_labels.values.ndim == 1 and scores.values.shape[1] == 2
            )
            read_matrix = (
                ClassScores.from_sorted_labels if is_binary else ClassScores.from_sorted_classes
            )
            matrix = read_matrix(batch, labels, get_column_names(y_score))
            is_correct, classes = matrix.is_in_top_k(k, last_wins=True), matrix.classes
        if k >= len(classes):
            emit_warning(f"Every row is correct, as k={k} covers all {len(classes)} classes.")
        if normalize:
            return batch.compute_weighted_sum(is_correct) / batch.total_weight
        return float(
            (is_correct if batch.weights is None else is_correct * batch.weights.values).sum()
        )
