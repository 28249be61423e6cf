"""Confusion matrices, and the scores derived from them: MCC, kappa and likelihood ratios."""

import math
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import Array, to_host
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.functional.averaging import (
    count_confusion_by_class,
    count_confusion_by_row,
    read_class_counts,
    warn_if_single_class,
)
from gpumetrics.inputs.columns import unscale_counts
from gpumetrics.inputs.options import validate_choice
from gpumetrics.inputs.predicted_labels import (
    EncodedLabelPairs,
    load_label_pairs,
    load_labels_or_indicators,
)
from gpumetrics.metrics import classification
from gpumetrics.metrics.registry import Ratio
from gpumetrics.public_types import ArrayLike, LabelList, ResultArray
from gpumetrics.utils.formatting import format_list

_NORMALIZATION_AXES = {"true": 1, "pred": 0, "all": None}


@retry_on_device_oom
def confusion_matrix(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    normalize: Literal["true", "pred", "all"] | None = None,
    backend: BackendName | None = None,
) -> ResultArray:
    """Count the rows for each pair of a true and a predicted class.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    y_pred : array-like of shape (n_rows,)
        The predicted labels.
    labels : array-like, optional
        The classes to count, in order. By default, they are all that occur, sorted.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    normalize : {"true", "pred", "all"}, optional
        Divides by the sum of each row of the matrix (``"true"``), of each column (``"pred"``) or of
        all elements (``"all"``). 0/0 gives 0.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    array of shape (n_classes, n_classes)
        The matrix, with the true classes as rows and the predicted classes as columns.

    Examples
    --------
    >>> confusion_matrix(["cat", "dog", "dog"], ["cat", "cat", "dog"])
    array([[1, 0],
           [1, 1]])
    """
    validate_choice("normalize", normalize, [*_NORMALIZATION_AXES, None])
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_label_pairs(selected_backend, y_true, y_pred, sample_weight)
        matrix = _compute_confusion_matrix(predictions, labels)
        if matrix.shape == (1, 1):
            emit_warning(
                "A single label was found. To get a larger matrix, pass labels.", UserWarning
            )
        if normalize is None:
            matrix = unscale_counts(matrix, predictions.weights)
        else:
            totals = matrix.sum(axis=_NORMALIZATION_AXES[normalize], keepdims=True)
            matrix = matrix / (totals + (totals == 0))
        result: ResultArray = selected_backend.to_output_array(matrix)
    return result


@retry_on_device_oom
def multilabel_confusion_matrix(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    labels: LabelList | None = None,
    samplewise: bool = False,
    backend: BackendName | None = None,
) -> ResultArray:
    """Compute a 2 x 2 confusion matrix for each class or label against the rest.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    labels : array-like, optional
        The classes to count, in order. For multilabel input, they are column indices. By default,
        they are all that occur, sorted.
    samplewise : bool, default False
        Whether to give a matrix for each row instead. This needs multilabel input.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    array of shape (n_classes, 2, 2) or (n_rows, 2, 2)
        The matrices, each laid out as ``[[tn, fp], [fn, tp]]``.

    Examples
    --------
    >>> multilabel_confusion_matrix([[1, 0], [1, 1]], [[1, 0], [0, 1]]).tolist()
    [[[0, 0], [1, 1]], [[1, 0], [0, 1]]]
    """
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_labels_or_indicators(selected_backend, y_true, y_pred, sample_weight)
        if samplewise:
            counts, weights = count_confusion_by_row(predictions, labels)
            counts = counts if weights is None else counts.map_fields(lambda count: count * weights)
        else:
            counts = count_confusion_by_class(predictions, labels)
        matrices = counts.to_binary_matrices()
        result: ResultArray = selected_backend.to_output_array(
            unscale_counts(matrices, predictions.weights, as_counts=False)
        )
    return result


def _compute_confusion_matrix(predictions: EncodedLabelPairs, labels: LabelList | None) -> Array:
    """Return the confusion matrix of the classes in `labels`, by default of all classes."""
    if labels is None:
        return predictions.compute_confusion_matrix()
    class_indices = predictions.find_class_indices(labels)
    present_indices = class_indices[class_indices >= 0]
    if len(np.unique(present_indices)) < len(present_indices):
        raise InputError(
            "duplicate_labels", "labels must not list a class twice. Remove the duplicates."
        )
    matrix = predictions.compute_confusion_matrix(class_indices)
    if not matrix.any() and not predictions.occurrences[0, present_indices].any():
        raise InputError(
            "labels_not_in_y_true",
            "At least one of labels must be in {argument}. The classes that occur are {classes}.",
            argument=predictions.true_labels.name,
            classes=format_list(predictions.classes),
        )
    return matrix


@retry_on_device_oom
def matthews_corrcoef(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the Matthews correlation (MCC) of true and predicted labels.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of any number of classes.
    y_pred : array-like of shape (n_rows,)
        The predicted labels.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The correlation, from -1 to 1. It is 0 if either input is constant.

    Examples
    --------
    >>> matthews_corrcoef([0, 0, 1, 1, 1, 0], [0, 1, 1, 1, 0, 0])
    0.3333333333333333
    """
    counts = read_class_counts(y_true, y_pred, sample_weight, backend)
    warn_if_single_class(counts)
    return float(classification.compute_mcc(counts).compute_quotient(0))


@retry_on_device_oom
def cohen_kappa_score(
    y1: ArrayLike,
    y2: ArrayLike,
    *,
    labels: LabelList | None = None,
    weights: Literal["linear", "quadratic"] | None = None,
    sample_weight: ArrayLike | None = None,
    replace_undefined_by: float = math.nan,
    backend: BackendName | None = None,
) -> float:
    """Compute Cohen's kappa: the agreement of two raters, corrected for chance.

    Kappa is 1 minus the ratio of their observed disagreement to that expected by chance.

    Parameters
    ----------
    y1 : array-like of shape (n_rows,)
        The labels from one rater, such as the truth.
    y2 : array-like of shape (n_rows,)
        The labels from the other, such as a model.
    labels : array-like, optional
        The classes to count, in the order that `weights` measures distances in. By default, they
        are all that occur, sorted.
    weights : {"linear", "quadratic"}, optional
        Makes a disagreement cost the distance between the positions of its two classes, or the
        square of it. By default, each costs 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    replace_undefined_by : float, default NaN
        The result, with a warning, where chance gives no disagreement. It must be NaN or lie in
        [-1, 1].
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        Kappa, which is 1 for full agreement and 0 for that of chance.

    Examples
    --------
    >>> cohen_kappa_score([0, 0, 1, 1], [0, 1, 1, 1])
    0.5
    """
    validate_choice("weights", weights, ["linear", "quadratic", None])
    if abs(replace_undefined_by) > 1:
        raise InputError(
            "invalid_kappa_replacement",
            "replace_undefined_by must be in [-1, 1] or NaN, not {value}.",
            value=replace_undefined_by,
        )
    with select_backend(backend, y2, y1, sample_weight) as selected_backend:
        predictions = load_label_pairs(selected_backend, y1, y2, sample_weight, names=("y1", "y2"))
        if labels is None and weights is None:
            kappa = classification.compute_kappa(count_confusion_by_class(predictions))
        else:
            matrix = to_host(_compute_confusion_matrix(predictions, labels))
            distances = abs(np.arange(1.0 - len(matrix), len(matrix)))
            costs = {None: np.sign, "linear": np.abs, "quadratic": np.square}[weights](distances)
            # A strided view of this Toeplitz matrix allocates no memory.
            cost_matrix = sliding_window_view(costs, len(matrix))[::-1]
            y1_counts, y2_counts = (matrix.sum(axis, dtype=float) for axis in (1, 0))
            expected = np.einsum("i,ij,j", y1_counts, cost_matrix, y2_counts)
            observed = np.einsum("ij,ij", cost_matrix, matrix)
            kappa = Ratio(expected - y1_counts.sum() * observed, expected)
    if kappa.is_undefined:
        emit_warning(
            "Kappa is undefined, as chance gives no disagreement. "
            f"It is set to {replace_undefined_by}."
        )
    return float(kappa.compute_quotient(replace_undefined_by))


@retry_on_device_oom
def class_likelihood_ratios(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    replace_undefined_by: float | dict[str, float] = math.nan,
    backend: BackendName | None = None,
) -> tuple[float, float]:
    """Compute how much a positive and a negative prediction multiply the odds of being positive.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_pred : array-like of shape (n_rows,)
        The predicted labels.
    labels : array-like, optional
        The negative class, then the positive one. By default, the greater label is positive.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    replace_undefined_by : float or dict, default NaN
        The value, with a warning, of a ratio whose denominator is 0. It is NaN, 1.0, or a dict with
        the keys ``"LR+"`` (at least 1) and ``"LR-"`` (from 0 to 1). Any other ratio is NaN, with a
        warning, if no row is positive.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    positive_ratio : float
        LR+, the true positive rate over the false positive rate.
    negative_ratio : float
        LR-, the false negative rate over the true negative rate.

    Examples
    --------
    >>> class_likelihood_ratios([0, 0, 0, 0, 1, 1], [1, 0, 0, 0, 1, 0])
    (2.0, 0.6666666666666666)
    """
    replacements = _parse_ratio_replacements(replace_undefined_by)
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_label_pairs(selected_backend, y_true, y_pred, sample_weight)
        matrix = (
            to_host(_compute_confusion_matrix(predictions, labels))
            if len(predictions.classes) <= 2
            else np.zeros(0)
        )
    if matrix.shape != (2, 2):
        raise InputError(
            "likelihood_ratios_need_two_classes",
            "Likelihood ratios need two classes, and these occur: {classes}. "
            "If one is absent, list both in labels.",
            classes=format_list(predictions.classes),
        )
    tn, fp, fn, tp = matrix.ravel().tolist()
    ratios = []
    for name, positive_count, negative_count in (("LR+", tp, fp), ("LR-", fn, tn)):
        if negative_count and tp + fn:
            ratios.append(positive_count * (tn + fp) / (negative_count * (tp + fn)))
        else:
            ratios.append(math.nan if negative_count else float(replacements[name]))
            cause = (
                "no row is positive" if negative_count else "no negative row gets that prediction"
            )
            emit_warning(f"{name} is undefined, as {cause}. It is set to {ratios[-1]}.")
    return ratios[0], ratios[1]


def _parse_ratio_replacements(replacement: float | dict[str, float]) -> dict[str, float]:
    values = (
        replacement if isinstance(replacement, dict) else {"LR+": replacement, "LR-": replacement}
    )
    if set(values) != {"LR+", "LR-"} or values["LR+"] < 1 or values["LR-"] < 0 or values["LR-"] > 1:
        raise InputError(
            "invalid_ratio_replacement",
            "replace_undefined_by must be NaN, 1.0, or a dict with 'LR+' at least 1 and 'LR-' "
            "from 0 to 1, not {value!r}.",
            value=replacement,
        )
    return values
