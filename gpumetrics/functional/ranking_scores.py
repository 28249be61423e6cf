"""Average precision, the break-even point and the KS statistic, which each score a ranking."""

from collections.abc import Callable
from typing import Unpack, overload

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import (
    Backend,
    BinaryScores,
    HostArray,
    RankingFields,
    RankingSums,
)
from gpumetrics.exceptions import InputError
from gpumetrics.functional.averaging import (
    COLUMN_AVERAGES,
    ColumnAverage,
    average_column_scores,
    warn_if_nan,
)
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.data_frames import get_column_names, validate_row_order
from gpumetrics.inputs.labels import EncodedLabels
from gpumetrics.inputs.options import validate_choice
from gpumetrics.metrics import ranking
from gpumetrics.public_types import ArrayLike, BinaryOptions, Label, ResultArray
from gpumetrics.statistics.sorting import rank_columns


@overload
def average_precision_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: ColumnAverage = ...,
    **options: Unpack[BinaryOptions],
) -> float: ...
@overload
def average_precision_score(
    y_true: ArrayLike, y_score: ArrayLike, *, average: None, **options: Unpack[BinaryOptions]
) -> ResultArray: ...
@retry_on_device_oom
def average_precision_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: ColumnAverage | None = "macro",
    pos_label: Label | None = 1,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute average precision: the mean, over the positives, of the precision at their score.

    This sums the steps of the precision-recall curve. Nothing is interpolated.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a matrix of 0 and 1, which is scored column by column.
    y_score : array-like of shape (n_rows,) or (n_rows, n_classes)
        For binary labels, the score of the positive class. Otherwise, a column for each class in
        sorted order, or for each column of `y_true`. Columns that are named after the classes are
        read by name.
    average : {"macro", "weighted", "micro", "samples"} or None, default "macro"
        How to combine the columns, as in `roc_auc_score`. None gives the score of each.
    pos_label : label, default 1
        The positive class of binary labels. With other input, it must stay 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The score, which is 0, with a warning, where no row is positive. With ``average=None`` it is
        an array by sorted class or by column, but still a float for binary labels.

    Examples
    --------
    >>> average_precision_score([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    0.8333333333333333
    """
    validate_choice("average", average, COLUMN_AVERAGES)
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        if batch.true_labels.values.ndim == 1 and len(batch.true_labels.codes) <= 2:
            scored = batch.to_binary(batch.true_labels.get_positive_code(pos_label))
            return float(_compute_average_precision(selected_backend, scored)[0].item())
        if pos_label != 1:
            raise InputError(
                "pos_label_needs_two_classes",
                "pos_label applies only to binary labels. Omit pos_label={pos_label!r}.",
                pos_label=pos_label,
            )
        if batch.true_labels.values.ndim == 2:
            return average_column_scores(
                selected_backend, batch.to_multilabel(), _compute_average_precision, average
            )
        matrix = ClassScores.from_sorted_classes(batch, None, get_column_names(y_score))
        return average_column_scores(
            selected_backend,
            matrix.binary_scores,
            _compute_average_precision,
            average,
            matrix.class_order,
        )


@retry_on_device_oom
def break_even_point(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the precision at the point where it equals recall.

    With P positives, this is their fraction of the P top-scoring rows. A tie at that threshold
    counts in proportion.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The precision, from 0 to 1. It is NaN, with a warning, if no row is positive.

    Examples
    --------
    >>> break_even_point([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    0.5
    """
    sums = _compute_binary_ranking_sums(
        y_true,
        y_score,
        lambda true_labels: true_labels.get_scorer_positive_code(pos_label),
        sample_weight,
        backend,
    )
    values = ranking.compute_break_even(sums)
    warn_if_nan(values, "The break-even point is undefined, as no row of y_true is positive.")
    return float(values.item())


@retry_on_device_oom
def ks_statistic(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the Kolmogorov-Smirnov statistic between the scores of two classes.

    This is the largest gap between the true and the false positive rate, in either direction.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The gap, from 0 to 1. It is NaN, with a warning, if only one class occurs.

    Examples
    --------
    >>> ks_statistic([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    0.5
    """
    sums = _compute_binary_ranking_sums(
        y_true,
        y_score,
        lambda true_labels: true_labels.get_positive_code(pos_label),
        sample_weight,
        backend,
    )
    values = ranking.compute_ks(sums)
    warn_if_nan(values, "The KS statistic is undefined, as only one class is present in y_true.")
    return float(values.item())


def _compute_binary_ranking_sums(
    y_true: ArrayLike,
    y_score: ArrayLike,
    select_positive_code: Callable[[EncodedLabels], int | None],
    sample_weight: ArrayLike | None,
    backend: BackendName | None,
) -> RankingSums:
    validate_row_order({"y_true": y_true, "y_score": y_score, "sample_weight": sample_weight})
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        batch.true_labels.validate_binary()
        return rank_columns(
            selected_backend, batch.to_binary(select_positive_code(batch.true_labels))
        ).compute_sums(RankingFields.ALL)


def _compute_average_precision(
    backend: Backend, scored: BinaryScores
) -> tuple[HostArray, HostArray]:
    sums = rank_columns(backend, scored).compute_sums(RankingFields.PRECISION)
    values = ranking.compute_average_precision(sums)
    warn_if_nan(values, "Average precision is set to 0 where y_true has no positive class.")
    return np.where(sums.positives > 0, values, 0.0), sums.positives
