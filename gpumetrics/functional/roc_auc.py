"""The area under the ROC curve, of all the rows or within groups."""

import math
from typing import Any, Literal, Unpack, overload

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import Backend, BinaryScores, HostArray, RankingFields
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.functional.averaging import (
    COLUMN_AVERAGES,
    ColumnAverage,
    ColumnScorer,
    average_column_scores,
    warn_if_nan,
)
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_scores import ClassScores, find_row_sum_error, validate_sorted_labels
from gpumetrics.inputs.data_frames import get_column_names, validate_row_order
from gpumetrics.inputs.grouping import read_groups
from gpumetrics.inputs.options import validate_choice
from gpumetrics.metrics import ranking
from gpumetrics.metrics.ranking import compute_partial_roc_auc
from gpumetrics.metrics.registry import Ratio, compute_weighted_mean
from gpumetrics.public_types import (
    ArrayLike,
    BinaryOptions,
    CommonOptions,
    Label,
    LabelList,
    ResultArray,
)
from gpumetrics.statistics.operating_points import PartialAreaStatistic
from gpumetrics.statistics.rank_sums import compute_pairwise_u_statistics
from gpumetrics.statistics.row_grouping import ALL_ROWS
from gpumetrics.statistics.sorting import rank_columns

_SINGLE_CLASS_WARNING = "ROC AUC is undefined where only one class is present in y_true."


class _AucOptions(CommonOptions, total=False):
    max_fpr: float | None
    multi_class: Literal["raise", "ovr", "ovo"]
    labels: LabelList | None


@overload
def roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: ColumnAverage = ...,
    **options: Unpack[_AucOptions],
) -> float: ...
@overload
def roc_auc_score(
    y_true: ArrayLike, y_score: ArrayLike, *, average: None, **options: Unpack[_AucOptions]
) -> ResultArray: ...
@retry_on_device_oom
def roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: ColumnAverage | None = "macro",
    sample_weight: ArrayLike | None = None,
    max_fpr: float | None = None,
    multi_class: Literal["raise", "ovr", "ovo"] = "raise",
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute the area under the ROC curve.

    This is how often a positive row outscores a negative one, with a tie counting half.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a matrix of 0 and 1, which is scored column by column. Of two labels,
        the greater is positive.
    y_score : array-like of shape (n_rows,) or (n_rows, n_classes)
        For binary labels, the score of the positive class, or a column for each class. Two logits
        are ranked by their difference. For multiclass labels, probabilities with a column for each
        class in sorted order, whose rows sum to 1 within 0.01. Columns that are named after the
        classes are read by name.
    average : {"macro", "weighted", "micro", "samples"} or None, default "macro"
        How to combine the columns. Binary labels ignore it.

        - ``"macro"`` takes the mean of the columns' areas.
        - ``"weighted"`` weights that mean by each column's positives.
        - ``"micro"`` ranks all the elements together.
        - ``"samples"`` ranks within each row, and takes the mean. `y_true` must be a matrix.
        - None gives the area of each column.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    max_fpr : float, optional
        Takes the area only up to this false positive rate, in (0, 1], and standardises it so that
        chance gives 0.5 and the best is 1. It does not apply to multiclass labels.
    multi_class : {"raise", "ovr", "ovo"}, default "raise"
        Multiclass labels need ``"ovr"``, for each class against the rest, or ``"ovo"``, for each
        against each other. ``"ovo"`` takes no `sample_weight`, and only the averages ``"macro"``
        and ``"weighted"``, which weights a pair of classes by its rows.
    labels : array-like, optional
        For a matrix of scores, all the classes in sorted order, if some are absent.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The area, which is NaN, with a warning, where only one class occurs. With ``average=None``
        it is an array by sorted class or by column, but still a float for binary labels.

    Examples
    --------
    >>> roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    0.75
    >>> y_score = [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.1, 0.6, 0.3]]
    >>> roc_auc_score([0, 1, 2], y_score, multi_class="ovr", average=None).tolist()
    [1.0, 0.5, 0.75]
    """
    validate_choice("average", average, COLUMN_AVERAGES)
    validate_choice("multi_class", multi_class, ("raise", "ovr", "ovo"))
    compute_areas = (
        _compute_full_auc
        if max_fpr is None or max_fpr == 1
        else _create_partial_auc_scorer(max_fpr)
    )
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        true_labels, row_shape = batch.true_labels, batch.scores.values.shape[1:]
        if true_labels.values.ndim == 2:
            return average_column_scores(
                selected_backend, batch.to_multilabel(), compute_areas, average
            )
        if len(true_labels.codes) == 2 and row_shape == (2,):
            matrix = ClassScores.from_sorted_labels(batch, labels, get_column_names(y_score))
            scored = matrix.to_binary(matrix.class_order[1])
            return float(compute_areas(selected_backend, scored)[0].item())
        if len(true_labels.codes) <= 2 and row_shape <= (2,):
            scored = batch.to_binary(true_labels.codes[-1], 1 if row_shape else None)
            return float(compute_areas(selected_backend, scored)[0].item())

        if compute_areas is not _compute_full_auc:
            raise InputError(
                "max_fpr_with_multiclass",
                "max_fpr does not apply to multiclass input. Omit max_fpr={max_fpr}.",
                max_fpr=max_fpr,
            )
        matrix = _read_class_probabilities(batch, multi_class, labels, get_column_names(y_score))
        if multi_class == "ovo":
            return _compute_one_vs_one_auc(matrix, average)
        validate_choice(
            "average for multiclass input", average, ("macro", "weighted", "micro", None)
        )
        return average_column_scores(
            selected_backend, matrix.binary_scores, compute_areas, average, matrix.class_order
        )


@overload
def grouped_roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    groups: ArrayLike,
    *,
    average: Literal["weighted", "macro"] = ...,
    **options: Unpack[BinaryOptions],
) -> float: ...
@overload
def grouped_roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    groups: ArrayLike,
    *,
    average: None,
    **options: Unpack[BinaryOptions],
) -> tuple[ResultArray, ResultArray]: ...
@retry_on_device_oom
def grouped_roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    groups: ArrayLike,
    *,
    average: Literal["weighted", "macro"] | None = "weighted",
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float | tuple[ResultArray, ResultArray]:
    """Compute ROC AUC within each group of rows, and average it over the groups.

    The average leaves out each group that has only one class.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_score : array-like of shape (n_rows,) or (n_rows, 2)
        The score of the positive class, or a column for each class, as in `evaluate`.
    groups : array-like of shape (n_rows,)
        The group of each row, such as a user or a query.
    average : {"weighted", "macro"} or None, default "weighted"
        ``"weighted"`` counts each group by its size, which is its total weight, and ``"macro"``
        counts all alike. None gives the area of each group.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or tuple of two arrays of shape (n_groups,)
        The mean area, which is NaN, with a warning, if no group has both classes. With
        ``average=None``, the sorted groups and their areas, which are NaN, with a warning, where a
        group has one class.

    Examples
    --------
    >>> grouped_roc_auc_score([0, 1, 0, 1], [0.2, 0.6, 0.4, 0.3], ["a", "a", "b", "b"])
    0.5
    >>> keys, areas = grouped_roc_auc_score([0, 1, 0, 1], [2, 6, 4, 3], [7, 7, 9, 9], average=None)
    >>> keys.tolist(), areas.tolist()
    ([7, 9], [1.0, 0.0])
    """
    validate_choice("average", average, ("weighted", "macro", None))
    validate_row_order(
        {"y_true": y_true, "y_score": y_score, "sample_weight": sample_weight, "groups": groups}
    )
    with select_backend(
        backend, y_score, y_true, sample_weight, groups, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        batch.true_labels.validate_binary()
        keys, row_groups = read_groups(selected_backend, "groups", groups, batch.true_labels)
        names = keys.names
        if batch.scores.values.shape[1:] == (2,):
            matrix = ClassScores.from_inferred_classes(batch, None, get_column_names(y_score))
            scored = matrix.to_binary(matrix.get_positive_column(pos_label))
        else:
            scored = batch.to_binary(batch.true_labels.get_scorer_positive_code(pos_label))
        sums = rank_columns(selected_backend, scored._replace(groups=row_groups)).compute_sums(
            RankingFields.U_STATISTIC
        )
        if average is None:
            areas = ranking.compute_roc_auc(sums)[0]
            warn_if_nan(areas, _SINGLE_CLASS_WARNING)
            if names.dtype.kind in "biuf":
                names = selected_backend.to_output_array(names)
            return names, selected_backend.to_output_array(areas)
    areas = ranking.compute_roc_auc(sums)
    sizes = sums.positives + sums.negatives if average == "weighted" else 1
    mean = compute_weighted_mean(areas, ~np.isnan(areas) * sizes, axis=1).compute_quotient()
    warn_if_nan(mean, "Grouped ROC AUC is undefined, as no group has both classes.")
    return float(mean.item())


def _compute_full_auc(backend: Backend, scored: BinaryScores) -> tuple[HostArray, HostArray]:
    sums = rank_columns(backend, scored).compute_sums(RankingFields.U_STATISTIC)
    values = ranking.compute_roc_auc(sums)
    warn_if_nan(values, _SINGLE_CLASS_WARNING)
    return values, sums.positives


def _create_partial_auc_scorer(max_fpr: float) -> ColumnScorer:
    """Return a function that computes the McClish-standardized partial AUC of each column."""
    if not 0 < max_fpr <= 1:
        raise InputError(
            "invalid_max_fpr", "max_fpr must be above 0 and at most 1, not {value}.", value=max_fpr
        )

    def compute_areas(backend: Backend, scored: BinaryScores) -> tuple[HostArray, HostArray]:
        sums = PartialAreaStatistic(max_fpr=max_fpr).compute_from_ranking(
            rank_columns(backend, scored), ALL_ROWS
        )
        values, positives = (
            compute_partial_roc_auc(sums, max_fpr).compute_quotient(),
            sums.positives,
        )
        warn_if_nan(values, _SINGLE_CLASS_WARNING)
        return values, positives

    return compute_areas


def _read_class_probabilities(
    batch: Batch, multi_class: str, labels: LabelList | None, names: list[Any] | None
) -> ClassScores:
    if multi_class == "raise":
        raise InputError(
            "multi_class_required",
            "For more than two classes, multi_class must be 'ovr' (each class against the rest) "
            "or 'ovo' (each against each other).",
        )
    validate_sorted_labels(labels)
    matrix = ClassScores.from_sorted_classes(batch, labels, names)
    if problem := find_row_sum_error(batch.scores):
        raise InputError(
            "invalid_probability_sum",
            "Multiclass ROC AUC needs probabilities, but {problem}. Apply softmax, or pass "
            "one-hot labels to rank each column unchanged.",
            problem=problem,
        )
    return matrix


def _compute_one_vs_one_auc(matrix: ClassScores, average: ColumnAverage | None) -> float:
    """Return the one-vs-one AUC of Hand and Till, over the pairs of classes that occur."""
    if average is None:
        raise NotImplementedError("average=None is not implemented for multi_class='ovo'.")
    validate_choice("average for multi_class='ovo'", average, ("macro", "weighted"))
    if matrix.batch.weights is not None:
        raise InputError(
            "weights_with_one_vs_one",
            "sample_weight does not apply to multi_class='ovo'. Omit it, or use 'ovr'.",
        )
    doubled_u_statistics, class_sizes = compute_pairwise_u_statistics(matrix)
    is_pair = np.outer(class_sizes > 0, class_sizes > 0) & ~np.eye(len(class_sizes), dtype=bool)
    if not is_pair.any():
        emit_warning(_SINGLE_CLASS_WARNING)
        return math.nan
    areas = Ratio(doubled_u_statistics, 2 * np.outer(class_sizes, class_sizes)).compute_quotient()
    pair_weights = (
        is_pair * (class_sizes + class_sizes[:, None]) if average == "weighted" else is_pair
    )
    return float(compute_weighted_mean(areas.ravel(), pair_weights.ravel()).compute_quotient())
