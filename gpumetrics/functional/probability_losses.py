"""Losses of probabilities: log loss, the Brier score, their D² scores and calibration error."""

import math
from typing import Any, Literal

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import (
    HostArray,
    LabelPairs,
    LossRequest,
    LossTotals,
)
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import parse_listed_classes
from gpumetrics.inputs.class_scores import ClassScores, find_row_sum_error
from gpumetrics.inputs.columns import (
    PROBABILITY_TOLERANCE,
)
from gpumetrics.inputs.conversion import is_bfloat16
from gpumetrics.inputs.data_frames import get_column_names, match_label_columns, validate_row_order
from gpumetrics.inputs.labels import to_label_array
from gpumetrics.inputs.options import validate_choice, validate_count
from gpumetrics.metrics import probabilistic
from gpumetrics.public_types import ArrayLike, Label, LabelList
from gpumetrics.statistics.loss_sums import (
    get_top_class_scores,
    sum_multiclass_losses,
    sum_quantile_bins,
)
from gpumetrics.utils.formatting import format_list

_MAX_CALIBRATION_BINS = 100_000


@retry_on_device_oom
def log_loss(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute log loss (cross-entropy): the mean of -ln of the true class's probability.

    Probabilities are clipped to [eps, 1 - eps], where eps is the machine epsilon of their type.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a one-hot matrix.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes)
        The probability of the greater of two classes, or a column for each class in sorted order.
        Values must lie in [0, 1], and a row that does not sum to 1 warns. Columns that are named
        after the classes are read by name.
    normalize : bool, default True
        If False, give the sum over the rows instead of the mean.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    labels : array-like, optional
        All the classes, if some are absent from 1-D `y_true`. It does not reorder the columns.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The loss, in nats. The best is 0.

    Examples
    --------
    >>> round(log_loss(["no", "yes"], [0.5, 0.5]), 6)
    0.693147
    """
    with select_backend(backend, y_proba, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_proba, sample_weight, "y_proba")
        total = _sum_log_loss(batch, labels, get_column_names(y_proba))
        mean: float = total / batch.total_weight
        if normalize:
            return mean
        return mean * float(
            len(batch.true_labels.values) if batch.weights is None else batch.weights.values.sum()
        )


@retry_on_device_oom
def brier_score_loss(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Label | None = None,
    labels: LabelList | None = None,
    scale_by_half: bool | Literal["auto"] = "auto",
    backend: BackendName | None = None,
) -> float:
    """Compute the Brier score: the mean squared distance from probabilities to the one-hot truth.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a one-hot matrix.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes)
        The probability of the positive class, or a column for each class in sorted order. Values
        must lie in [0, 1], and a row that does not sum to 1 warns. Columns that are named after the
        classes are read by name.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    pos_label : label, optional
        The class whose probability a 1-D `y_proba` holds. By default, it is the greater of two
        numbers, or is inferred for text such as "no" and "yes".
    labels : array-like, optional
        All the classes of a matrix `y_proba`, if some are absent from 1-D `y_true`. It does not
        reorder the columns.
    scale_by_half : bool or "auto", default "auto"
        Whether to halve the score. ``"auto"`` does so for two classes, which gives the mean of (p -
        y)^2.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The score, from 0 (best) to 1 if it is halved, and otherwise to 2.

    Examples
    --------
    >>> brier_score_loss([0, 1], [0.5, 1.0])
    0.125
    """
    validate_choice("scale_by_half", scale_by_half, ("auto", True, False))
    with select_backend(backend, y_proba, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_proba, sample_weight, "y_proba")
        total = _sum_squared_error(batch, pos_label, labels, get_column_names(y_proba))
        is_halved = (
            batch.scores.values.shape[1:] <= (2,) if scale_by_half == "auto" else scale_by_half
        )
        return float(total / batch.total_weight / (2 if is_halved else 1))


@retry_on_device_oom
def calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 10,
    strategy: Literal["uniform", "quantile"] = "uniform",
    pos_label: Label | None = None,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the expected calibration error: the mean gap between probability and frequency.

    The rows are binned by probability, and each bin's gap is weighted by its fraction of the rows.
    For two classes, the probability is that of the positive one. For more, it is that of each row's
    top class, and the frequency is how often that class is the true one.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a one-hot matrix.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes)
        The probability of the positive class, or a column for each class. The rows of a matrix must
        sum to 1 within 0.01.
    n_bins : int, default 10
        The number of bins, at most 100,000.
    strategy : {"uniform", "quantile"}, default "uniform"
        Whether the bins are equally wide, or hold equally many rows. A tie is never split.
    pos_label : label, optional
        The positive one of two classes. It is inferred for pairs such as 0 and 1.
    labels : array-like, optional
        The class of each column of `y_proba`, as in `evaluate`.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The error, from 0 (best) to 1.

    Examples
    --------
    >>> round(calibration_error([1, 0], [0.8, 1.0], n_bins=2), 6)
    0.4
    """
    validate_choice("strategy", strategy, ("uniform", "quantile"))
    validate_count("n_bins", n_bins, 1, _MAX_CALIBRATION_BINS)
    validate_row_order({"y_true": y_true, "y_proba": y_proba, "sample_weight": sample_weight})
    y_proba = match_label_columns(get_column_names(y_true), y_proba, "y_proba")
    with select_backend(backend, y_proba, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_proba, sample_weight, "y_proba")
        batch.scores.validate_probabilities(PROBABILITY_TOLERANCE)
        if batch.scores.values.ndim == 1:
            batch.true_labels.validate_binary("For more classes, y_proba needs a column for each.")
            scored = batch.to_binary(batch.true_labels.get_scorer_positive_code(pos_label))
        else:
            if problem := find_row_sum_error(batch.scores):
                raise InputError(
                    "invalid_probability_sum",
                    "y_proba must hold probabilities, but {problem}.",
                    problem=problem,
                )
            matrix = ClassScores.from_inferred_classes(batch, labels, get_column_names(y_proba))
            if len(matrix.classes) == 2:
                scored = matrix.select_column(matrix.get_positive_column(pos_label))
            elif pos_label is not None:
                raise InputError(
                    "pos_label_needs_two_classes",
                    "pos_label applies only to two classes, but y_proba has {class_count}. "
                    "Omit pos_label.",
                    class_count=len(matrix.classes),
                )
            else:
                scored = get_top_class_scores(matrix)
        if strategy == "uniform":
            sums = selected_backend.sum_losses(scored, LossRequest(bin_count=n_bins))
        else:
            sums = sum_quantile_bins(selected_backend, scored, n_bins)
    return float(probabilistic.compute_calibration_error(sums).compute_quotient().item())


def _sum_log_loss(batch: Batch, labels: LabelList | None, names: list[Any] | None) -> float:
    batch.scores.validate_probabilities()
    if batch.scores.values.ndim == 1:
        classes = (
            batch.true_labels.classes
            if labels is None
            else parse_listed_classes(batch.true_labels, labels)
        )
        if len(classes) != 2:
            raise InputError(
                "one_column_needs_two_classes",
                "A 1-D y_proba needs two classes, not {classes}. "
                "Pass a column for each class or, if one is absent, list both in labels.",
                classes=format_list(classes),
            )
        _warn_if_unsorted(labels)
        losses = _sum_binary_losses(
            batch, batch.true_labels.get_code(max(classes)), LossRequest(_get_score_epsilon(batch))
        )
    elif batch.true_labels.values.ndim == 2:
        _warn_if_unnormalized(batch)
        return _sum_indicator_log_loss(batch)
    else:
        losses = sum_multiclass_losses(
            _read_class_probabilities(batch, labels, names), _get_score_epsilon(batch)
        )
    return float(losses.log_loss.item())


def _sum_squared_error(
    batch: Batch, pos_label: Label | None, labels: LabelList | None, names: list[Any] | None
) -> float:
    """Return the squared error summed over rows and classes, so a binary row counts twice."""
    true_labels, requested = batch.true_labels, LossRequest(squared_error=True)
    batch.scores.validate_probabilities()
    if batch.scores.values.ndim == 1:
        true_labels.validate_binary("For more classes, y_proba needs a column for each.")
        if pos_label is not None:
            positive = true_labels.get_code(pos_label)
        elif true_labels.dictionary is None and true_labels.codes not in ([0], [-1]):
            positive = true_labels.codes[-1]
        else:
            positive = true_labels.get_scorer_positive_code(None)
        return 2 * float(_sum_binary_losses(batch, positive, requested).squared_error.item())
    if true_labels.values.ndim == 2:
        _warn_if_unnormalized(batch)
        return float(batch.backend.sum_losses(batch.to_multilabel(), requested).squared_error.sum())
    return batch.compute_weighted_sum(
        _read_class_probabilities(batch, labels, names).compute_squared_errors()
    )


def _get_score_epsilon(batch: Batch) -> float:
    """Return the machine epsilon of the scores' dtype. That of float32 is used for bfloat16."""
    dtype = np.dtype(np.float32) if is_bfloat16(batch.scores.dtype) else batch.scores.dtype
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def _sum_binary_losses(
    batch: Batch, positive_code: int | None, requested: LossRequest
) -> LossTotals:
    return batch.backend.sum_losses(batch.to_binary(positive_code), requested)


def _sum_indicator_log_loss(batch: Batch) -> float:
    """Sum the log loss for an indicator matrix y_true, in which only the 1s contribute a term."""
    xp, scored, epsilon = batch.backend.xp, batch.to_multilabel(), _get_score_epsilon(batch)

    def sum_row_losses(probabilities: Any, labels: Any) -> Any:
        return -(xp.log(xp.minimum(xp.maximum(probabilities, epsilon), 1 - epsilon)) * labels).sum(
            axis=1
        )

    return batch.compute_weighted_sum(
        batch.backend.map_row_blocks(sum_row_losses, scored.scores, scored.labels)
    )


def _read_class_probabilities(
    batch: Batch, labels: LabelList | None, names: list[Any] | None
) -> ClassScores:
    matrix = ClassScores.from_sorted_classes(batch, labels, names)
    _warn_if_unsorted(labels)
    _warn_if_unnormalized(batch)
    return matrix


def _warn_if_unsorted(labels: LabelList | None) -> None:
    if labels is not None and (classes := to_label_array(labels).tolist()) != sorted(classes):
        emit_warning(
            "labels is not sorted, but the columns of y_proba are taken to be.", UserWarning
        )


def _warn_if_unnormalized(batch: Batch) -> None:
    epsilon = 2**-7 if is_bfloat16(batch.scores.dtype) else _get_score_epsilon(batch)
    if problem := find_row_sum_error(batch.scores, math.sqrt(epsilon)):
        emit_warning(f"Probabilities should sum to 1, but {problem}.", UserWarning)


@retry_on_device_oom
def d2_log_loss_score(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute D²: 1 minus the ratio of the log loss to that of predicting the class frequencies.

    Parameters
    ----------
    y_true, y_proba, sample_weight, labels, backend
        As in `log_loss`.

    Returns
    -------
    float
        At most 1 (best), and 0 for that baseline. With one row it is NaN, and the call warns.

    Examples
    --------
    >>> d2_log_loss_score([0, 1], [0.5, 0.5])
    0.0
    """
    with select_backend(backend, y_proba, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_proba, sample_weight, "y_proba")
        if _warn_if_single_row(batch):
            return math.nan
        loss, epsilon = (
            _sum_log_loss(batch, labels, get_column_names(y_proba)),
            _get_score_epsilon(batch),
        )
        class_counts = _count_true_classes(batch)
        return _compute_skill_score(
            loss,
            -class_counts @ np.log((class_counts / batch.total_weight).clip(epsilon, 1 - epsilon)),
        )


@retry_on_device_oom
def d2_brier_score(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Label | None = None,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute D²: 1 minus the ratio of the Brier score to that of predicting class frequencies.

    Parameters
    ----------
    y_true, y_proba, sample_weight, pos_label, labels, backend
        As in `brier_score_loss`.

    Returns
    -------
    float
        At most 1 (best), and 0 for that baseline. With one row it is NaN, and the call warns.

    Examples
    --------
    >>> d2_brier_score([0, 1], [0.25, 0.75])
    0.75
    """
    with select_backend(backend, y_proba, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_proba, sample_weight, "y_proba")
        if _warn_if_single_row(batch):
            return math.nan
        error = _sum_squared_error(batch, pos_label, labels, get_column_names(y_proba))
        class_counts = _count_true_classes(batch)
        total = class_counts.sum() if batch.true_labels.values.ndim == 1 else batch.total_weight
        return _compute_skill_score(error, class_counts @ (1 - class_counts / total))


def _warn_if_single_row(batch: Batch) -> bool:
    """Return whether there is only one row, and warn if so."""
    if is_single_row := len(batch.true_labels.values) == 1:
        emit_warning("D² is undefined for a single row.")
    return is_single_row


def _count_true_classes(batch: Batch) -> HostArray:
    """Return the weighted count of the true rows of each class."""
    true_labels, backend = batch.true_labels, batch.backend
    if true_labels.values.ndim == 2:
        matrices = backend.count_binary_confusion(
            batch.to_multilabel(), batch.scores.value_range.min_bits
        )
        return np.asarray(matrices[:, 0, 1].sum(axis=-1))
    classes = range(len(true_labels.codes))
    class_indices = true_labels.remap_codes(list(classes))
    class_counts: HostArray = backend.count_class_outcomes(
        LabelPairs(class_indices, class_indices, classes, batch.scaled_weights)
    )[0]
    return class_counts


def _compute_skill_score(loss: float, baseline_loss: Any) -> float:
    if baseline_loss == 0:
        emit_warning("D² is undefined, as only one class is present in y_true.")
        return -math.inf if loss else math.nan
    return float(1 - loss / baseline_loss)
