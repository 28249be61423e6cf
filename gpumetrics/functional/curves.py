"""ROC, precision-recall and detection error tradeoff curves, and the area under a curve."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import Array, Backend, BinaryScores
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.columns import ScoreColumn, compute_validated_sum, validate_equal_lengths
from gpumetrics.inputs.data_frames import get_column_names, match_label_columns
from gpumetrics.public_types import ArrayLike, Label, LabelList, ResultArray
from gpumetrics.statistics.operating_points import (
    CurveThinning,
    ThresholdTable,
    iterate_threshold_tables,
)

# A matrix of scores gives lists of arrays. A type checker cannot tell a matrix from a column, so
# this is the type for a column, which is the usual input.
type CurveArrays = tuple[ResultArray, ResultArray, ResultArray]


@retry_on_device_oom
def roc_curve(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    drop_intermediate: bool = True,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> CurveArrays:
    """Compute the ROC curve: the false and true positive rates at each threshold.

    With a matrix of scores, each of the three results is a list. It has an array for each class in
    sorted order, or for each column if `y_true` is a matrix too.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a one-hot or multilabel matrix of 0 and 1.
    y_score : array-like of shape (n_rows,) or (n_rows, n_classes)
        Scores, where higher means more positive. A matrix has a column for each class.
    pos_label : label, optional
        The positive class for 1-D scores. It is inferred for pairs such as 0 and 1. If it is given,
        all other classes are negative, however many there are.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    drop_intermediate : bool, default True
        Whether to leave out each point that lies midway between its neighbours. That of the highest
        score always stays.
    labels : array-like, optional
        For a matrix of scores, all the classes in sorted order, if some are absent.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    fpr : array of shape (n_points,)
        The false positive rates. They are NaN, with a warning, if no row is negative.
    tpr : array of shape (n_points,)
        The true positive rates. They are NaN, with a warning, if no row is positive.
    thresholds : array of shape (n_points,)
        Infinity, then the distinct scores from the highest down. A row is predicted positive at
        ``score >= threshold``.

    Examples
    --------
    >>> fpr, tpr, thresholds = roc_curve([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    >>> fpr.tolist(), tpr.tolist()
    ([0.0, 0.0, 0.5, 0.5, 1.0], [0.0, 0.5, 0.5, 1.0, 1.0])
    """
    thinning: CurveThinning | None = "corners" if drop_intermediate else None
    return _compute_curves(
        _build_roc_curve, thinning, y_true, y_score, pos_label, sample_weight, labels, backend
    )


@retry_on_device_oom
def precision_recall_curve(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    drop_intermediate: bool = False,
    labels: LabelList | None = None,
    backend: BackendName | None = None,
) -> CurveArrays:
    """Compute precision and recall at each threshold.

    With a matrix of scores, each of the three results is a list of arrays, as in `roc_curve`.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_classes)
        The true labels, or a one-hot or multilabel matrix of 0 and 1.
    y_score : array-like of shape (n_rows,) or (n_rows, n_classes)
        Scores, where higher means more positive. A matrix has a column for each class.
    pos_label : label, optional
        The positive class for 1-D scores. It is inferred for pairs such as 0 and 1. If it is given,
        all other classes are negative, however many there are.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    drop_intermediate : bool, default False
        Whether to leave out each point whose recall equals that of both its neighbours.
    labels : array-like, optional
        For a matrix of scores, all the classes in sorted order, if some are absent.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    precision : array of shape (n_thresholds + 1,)
        The precision at each threshold, then a last 1 that has no threshold.
    recall : array of shape (n_thresholds + 1,)
        The recall at each threshold, then a last 0. If no row is positive, it is 1 at every
        threshold, with a warning.
    thresholds : array of shape (n_thresholds,)
        The distinct scores, from the lowest up.

    Examples
    --------
    >>> precision, recall, thresholds = precision_recall_curve([0, 1, 1], [0.2, 0.1, 0.8])
    >>> recall.tolist(), thresholds.tolist()
    ([1.0, 0.5, 0.5, 0.0], [0.1, 0.2, 0.8])
    """
    thinning: CurveThinning | None = "recall_steps" if drop_intermediate else None
    return _compute_curves(
        _build_precision_recall_curve,
        thinning,
        y_true,
        y_score,
        pos_label,
        sample_weight,
        labels,
        backend,
    )


@retry_on_device_oom
def det_curve(
    y_true: ArrayLike,
    y_score: ArrayLike,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    drop_intermediate: bool = False,
    *,
    backend: BackendName | None = None,
) -> CurveArrays:
    """Compute the detection error tradeoff (DET) curve: both error rates at each threshold.

    The curve runs from the last point with no false negatives to the first with no false positives.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes. Both must occur.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    drop_intermediate : bool, default False
        Whether to leave out each point whose false negative rate equals that of both neighbours.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    fpr : array of shape (n_points,)
        The false positive rates.
    fnr : array of shape (n_points,)
        The false negative rates.
    thresholds : array of shape (n_points,)
        The distinct scores, from the lowest up. Infinity comes last if a negative row has the
        highest score.

    Examples
    --------
    >>> fpr, fnr, thresholds = det_curve([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    >>> fpr.tolist(), fnr.tolist()
    ([0.5, 0.5, 0.0], [0.0, 0.5, 0.5])
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        batch.true_labels.validate_binary()
        thinning: CurveThinning | None = "inner_recall_steps" if drop_intermediate else None
        (table,) = iterate_threshold_tables(
            selected_backend, binarize_one_vs_rest(batch, pos_label), thinning
        )
        if not (table.positives and table.negatives):
            raise InputError(
                "det_curve_needs_two_classes",
                "A DET curve is undefined, as only one class is present in y_true.",
            )
        fpr, tpr, thresholds = _build_roc_curve(selected_backend, table)
        point_range = slice(int((fpr == 0).sum()) - 1, int((tpr < 1).sum()) + 1)
        fpr, fnr, thresholds = (
            array[point_range][::-1].copy() for array in (fpr, 1 - tpr, thresholds)
        )
        return (
            selected_backend.to_output_array(fpr),
            selected_backend.to_output_array(fnr),
            selected_backend.to_output_array(thresholds),
        )


@retry_on_device_oom
def auc(x: ArrayLike, y: ArrayLike, *, backend: BackendName | None = None) -> float:
    """Compute the area under a curve by the trapezoid rule.

    Parameters
    ----------
    x : array-like of shape (n_points,)
        The x coordinates of two or more points. They must be monotonic.
    y : array-like of shape (n_points,)
        The y coordinates.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The area, which is the same in either direction of `x`.

    Examples
    --------
    >>> auc([0, 0.5, 1], [0, 1, 1])
    0.75
    """
    with select_backend(backend, x, y) as selected_backend:
        columns = (
            ScoreColumn.from_argument(selected_backend, "x", x),
            ScoreColumn.from_argument(selected_backend, "y", y),
        )
        validate_equal_lengths(*columns)
        x_values, y_values = (column.values for column in columns)
        if len(x_values) < 2:
            raise InputError("too_few_points", "An area needs at least 2 points, but x has 1.")

        @np.errstate(invalid="ignore")
        def sum_trapezoids(*endpoints: Array) -> Array:
            """Return twice the area of a block of trapezoids, and the range of their widths."""
            x_left, x_right, y_left, y_right = map(selected_backend.to_float64, endpoints)
            widths = x_right - x_left
            area = selected_backend.xp.einsum("i,i", widths, y_left + y_right)
            return selected_backend.xp.stack([area, widths.min(), widths.max()])[None]

        endpoints = x_values[:-1], x_values[1:], y_values[:-1], y_values[1:]
        areas, min_widths, max_widths = compute_validated_sum(
            lambda: selected_backend.map_row_blocks(sum_trapezoids, *endpoints), *columns
        ).T
        if min_widths.min() < 0 < max_widths.max():
            widths = selected_backend.xp.diff(columns[0].to_float64())
            reversal_index = max(int((widths < 0).argmax()), int((widths > 0).argmax()))
            raise InputError(
                "x_not_monotonic",
                "x is neither increasing nor decreasing: it turns at row {row}. "
                "Sort the points by x.",
                row=reversal_index,
            )
        return float(areas.sum()) / (-2 if min_widths.min() < 0 else 2)


def binarize_one_vs_rest(batch: Batch, pos_label: Label | None) -> BinaryScores:
    """Return the binary problem. With `pos_label`, y_true may have any number of classes."""
    if pos_label is not None:
        return batch.to_binary(batch.true_labels.get_code(pos_label))
    batch.true_labels.validate_binary("To rank one class against the rest, pass pos_label.")
    return batch.to_binary(batch.true_labels.get_positive_code(None))


def _compute_curves(
    build_curve: Callable[[Backend, ThresholdTable], CurveArrays],
    thinning: CurveThinning | None,
    y_true: ArrayLike,
    y_score: ArrayLike,
    pos_label: Label | None,
    sample_weight: ArrayLike | None,
    labels: LabelList | None,
    backend: BackendName | None,
) -> CurveArrays:
    """Apply `build_curve` to the threshold table of 1-D scores, or to that of each column."""
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        y_score = match_label_columns(get_column_names(y_true), y_score, "y_score")
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        column_order: list[int] | None = None
        if batch.scores.values.ndim == 1:
            problems = [binarize_one_vs_rest(batch, pos_label)]
        elif pos_label is not None:
            raise batch.create_shape_error(
                "with pos_label the scores must be those of that class alone"
            )
        elif batch.true_labels.values.ndim == 2:
            problems, column_order = (
                [batch.to_multilabel()],
                list(range(batch.scores.values.shape[1])),
            )
        else:
            matrix = ClassScores.from_sorted_labels(batch, labels, get_column_names(y_score))
            column_order = matrix.class_order
            problems = (
                [matrix.to_binary(0), matrix.to_binary(1)]
                if len(column_order) == 2
                else [matrix.binary_scores]
            )
        tables = (
            table
            for scored in problems
            for table in iterate_threshold_tables(selected_backend, scored, thinning)
        )
        curves = [
            [
                selected_backend.to_output_array(array)
                for array in build_curve(selected_backend, table)
            ]
            for table in tables
        ]
    x, y, thresholds = (
        curves[0]
        if column_order is None
        else ([curves[column][axis] for column in column_order] for axis in range(3))
    )
    return cast("CurveArrays", (x, y, thresholds))


def _build_roc_curve(backend: Backend, table: ThresholdTable) -> CurveArrays:
    xp = backend.xp
    fpr, tpr, thresholds = (xp.empty(len(table.tp) + 1, np.float64) for _ in range(3))
    thresholds[:1], thresholds[1:] = math.inf, backend.to_float64(table.thresholds)
    for rate, cumulative_counts, total, binary_class in (
        (fpr, table.fp, table.negatives, "negative"),
        (tpr, table.tp, table.positives, "positive"),
    ):
        if total:
            rate[:1] = 0
            xp.divide(cumulative_counts, float(total), out=rate[1:])
        else:
            emit_warning(
                f"A rate of the ROC curve is undefined, "
                f"as no {binary_class} class is present in y_true."
            )
            rate.fill(math.nan)
    return fpr, tpr, thresholds


def _build_precision_recall_curve(backend: Backend, table: ThresholdTable) -> CurveArrays:
    xp = backend.xp
    thresholds, tp, fp = (column[::-1] for column in table[:3])
    precision, recall = (xp.empty(len(tp) + 1, np.float64) for _ in range(2))
    precision[-1:], recall[-1:] = 1, 0
    xp.divide(tp, tp + fp, out=precision[:-1])
    if table.positives:
        xp.divide(tp, float(table.positives), out=recall[:-1])
    else:
        emit_warning("Recall is set to 1, as no positive class is present in y_true.")
        recall[:-1] = 1
    return precision, recall, thresholds.copy()
