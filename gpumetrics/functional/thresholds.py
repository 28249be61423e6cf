"""Confusion counts and metrics at each threshold, the gains table, and threshold selection."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import Array, Backend, to_host
from gpumetrics.backends.value_range import ValueRange, is_float
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.functional.curves import binarize_one_vs_rest
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.columns import ScoreColumn, WeightColumn, unscale_counts, validate_columns
from gpumetrics.inputs.data_frames import validate_row_order
from gpumetrics.inputs.options import (
    WeightType,
    raise_ambiguous_top,
    to_python_scalar,
    validate_choice,
    validate_count,
    validate_weight_type,
)
from gpumetrics.metrics import classification
from gpumetrics.metrics.name_parser import parse_metric
from gpumetrics.metrics.registry import Ratio
from gpumetrics.public_types import ArrayLike, Label, ResultArray
from gpumetrics.statistics.confusion_counts import ConfusionCounts
from gpumetrics.statistics.operating_points import (
    ThresholdTable,
    build_binary_threshold_table,
    iterate_threshold_tables,
)

_MAX_GAINS_BINS = 100_000
# The metric name of each function that `metric_at_thresholds` computes from confusion counts.
_METRIC_BY_FUNCTION_NAME = {
    "accuracy_score": "accuracy",
    "precision_score": "precision",
    "recall_score": "recall",
    "f1_score": "f1",
    "jaccard_score": "jaccard",
    "matthews_corrcoef": "mcc",
}
_POINT_METRICS = ("precision", "recall", "fpr", "specificity", "f1", "accuracy", "youden", "mcc")


class OperatingPoint(NamedTuple):
    """A threshold, with the counts and metrics of predicting positive at or above it.

    Attributes
    ----------
    threshold : float
        A row is predicted positive at ``score >= threshold``.
    tp, fp, fn, tn : float
        The number or total weight of true positives, false positives, false negatives and true
        negatives.
    precision : float
        tp / (tp + fp).
    recall : float
        The true positive rate, tp / (tp + fn).
    fpr : float
        The false positive rate, fp / (fp + tn).
    specificity : float
        The true negative rate, tn / (fp + tn).
    f1 : float
        The harmonic mean of precision and recall.
    accuracy : float
        The fraction of rows that are predicted correctly.
    youden : float
        Youden's J, which is ``recall - fpr``.
    mcc : float
        The Matthews correlation coefficient, or 0 where that is 0/0.

    Examples
    --------
    >>> from gpumetrics import best_threshold
    >>> point = best_threshold([0, 1, 0, 1, 1], [0.2, 0.3, 0.5, 0.6, 0.9], min_recall=1)
    >>> point.threshold, point.tp, point.fp, point.precision
    (0.3, 3, 1, 0.75)
    """

    threshold: float
    tp: float
    fp: float
    fn: float
    tn: float
    precision: float
    recall: float
    fpr: float
    specificity: float
    f1: float
    accuracy: float
    youden: float
    mcc: float


@retry_on_device_oom
def confusion_matrix_at_thresholds(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[ResultArray, ResultArray, ResultArray, ResultArray, ResultArray]:
    """Compute the confusion counts with each distinct score as the threshold.

    A row is predicted positive at ``score >= threshold``.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1. If it is given, all other
        classes are negative, however many there are.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    tn, fp, fn, tp : array of shape (n_thresholds,)
        The true negatives, false positives, false negatives and true positives, as floats.
    thresholds : array of shape (n_thresholds,)
        The distinct scores, from the highest down.

    Examples
    --------
    >>> tn, fp, fn, tp, thresholds = confusion_matrix_at_thresholds([0, 1, 1], [0.2, 0.1, 0.8])
    >>> fp.tolist(), tp.tolist()
    ([0.0, 1.0, 1.0], [1.0, 1.0, 2.0])
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        (table,) = iterate_threshold_tables(
            selected_backend, binarize_one_vs_rest(batch, pos_label)
        )
        counts = (
            selected_backend.to_float64(unscale_counts(count, batch.weights))
            for count in _to_confusion_counts(table)
        )
        tp, fn, fp, tn = map(selected_backend.to_output_array, counts)
        return tn, fp, fn, tp, selected_backend.to_output_array(table.thresholds)


@retry_on_device_oom
def metrics_at_thresholds(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    thresholds: float | ArrayLike | None = None,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> dict[str, ResultArray]:
    """Tabulate the counts and metrics of a binary classifier at each threshold.

    A row is predicted positive at ``score >= threshold``.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    thresholds : float or array-like of shape (n_thresholds,), optional
        The thresholds, in any order, which the table keeps. By default, they are the distinct
        scores from the highest down.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    dict of str to array of shape (n_thresholds,)
        A column for each field of `OperatingPoint`. For 0/0, ``precision``, ``f1`` and ``mcc`` are
        0 and the others are NaN. If only one class occurs, the call warns.

    Examples
    --------
    >>> table = metrics_at_thresholds([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8], thresholds=[0.2, 0.5])
    >>> table["recall"].tolist()
    [1.0, 0.5]
    """
    validate_row_order({"y_true": y_true, "y_score": y_score, "sample_weight": sample_weight})
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        table = build_binary_threshold_table(batch, pos_label)
        if not (table.positives and table.negatives):
            emit_warning("Some columns are undefined, as only one class is present in y_true.")
        if thresholds is not None:
            table = _look_up_thresholds(batch, table, thresholds)
        return {
            name: selected_backend.to_output_array(column)
            for name, column in _build_table_columns(batch, table).items()
        }


@retry_on_device_oom
def metric_at_thresholds(
    y_true: ArrayLike,
    y_score: ArrayLike,
    metric_func: Callable[..., Any],
    *,
    sample_weight: ArrayLike | None = None,
    metric_params: Mapping[str, Any] | None = None,
    backend: BackendName | None = None,
) -> tuple[ResultArray, ResultArray]:
    """Apply a metric of predicted labels with each distinct score as the threshold.

    Accuracy, precision, recall, F1, Jaccard and MCC, from here or from scikit-learn and with no
    `metric_params`, come from one sort. Any other function is called once for each threshold.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    metric_func : callable
        It takes `y_true`, and 0 or 1 for each row by ``score >= threshold``, as NumPy arrays.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row. It is passed on, without the rows whose weight is 0.
    metric_params : mapping, optional
        More keywords for `metric_func`.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    values : array of shape (n_thresholds,) or (n_thresholds, ...)
        What `metric_func` gives.
    thresholds : array of shape (n_thresholds,)
        The distinct scores, from the highest down.

    Examples
    --------
    >>> from gpumetrics import recall_score
    >>> metric_at_thresholds([0, 1, 1], [0.2, 0.1, 0.8], recall_score)[0].tolist()
    [0.5, 0.5, 1.0]
    """
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        (table,) = iterate_threshold_tables(
            selected_backend, batch.to_binary(batch.true_labels.get_code(1))
        )
        library = getattr(metric_func, "__module__", "").partition(".")[0]
        name = _METRIC_BY_FUNCTION_NAME.get(getattr(metric_func, "__name__", ""), "")
        is_count_metric = name and library in ("gpumetrics", "sklearn") and not metric_params
        has_both_classes = table.positives and table.negatives
        if is_count_metric and batch.true_labels.classes == [0, 1] and has_both_classes:
            values = _compute_metric_in_blocks(selected_backend, name, _to_confusion_counts(table))
            return selected_backend.to_output_array(values), selected_backend.to_output_array(
                table.thresholds
            )

        weights, options = batch.weights, dict(metric_params or {})
        row_selection = np.s_[:] if weights is None else to_host(weights.values) > 0
        if weights is not None:
            options["sample_weight"] = to_host(weights.values)[row_selection]
        codes, categories = (
            to_host(batch.true_labels.values)[row_selection],
            batch.true_labels.dictionary,
        )
        true_labels = (
            codes.astype(batch.true_labels.dtype) if categories is None else categories[codes]
        )
        scores = to_host(batch.scores.to_native_dtype())[row_selection]
        predictions = (
            (scores >= threshold).astype(np.int32) for threshold in to_host(table.thresholds)
        )
        values = np.array(
            [metric_func(true_labels, predicted, **options) for predicted in predictions]
        )
        values = selected_backend.to_backend_array(values)
        return selected_backend.to_output_array(values), selected_backend.to_output_array(
            table.thresholds
        )


def _compute_metric_in_blocks(backend: Backend, name: str, counts: ConfusionCounts) -> Array:
    return backend.map_row_blocks(
        lambda *blocks: _compute_metric_column(name, ConfusionCounts(*blocks), backend.xp), *counts
    )


def _count_scores_below(backend: Backend, sorted_scores: Array, scores: Array) -> Array:
    """Return the count of `sorted_scores`, which are ascending, below each of `scores`."""
    if is_float(sorted_scores.dtype):
        sorted_scores, scores = backend.to_float64(sorted_scores), backend.to_float64(scores)
    return backend.xp.searchsorted(sorted_scores, scores)


def _to_confusion_counts(table: ThresholdTable) -> ConfusionCounts:
    return ConfusionCounts(
        table.tp, table.positives - table.tp, table.fp, table.negatives - table.fp
    )


def _compute_metric_column(name: str, counts: ConfusionCounts, xp: Any) -> Array:
    """Return the metric `name` at each threshold, from the positive class's confusion counts."""
    metric = parse_metric(name)
    if name == "accuracy":  # The formula needs the correct rows of both classes.
        counts = counts._replace(tp=counts.tp + counts.tn, fn=counts.fn + counts.fp)
    if not metric.per_class:  # The formula sums over a class axis.
        counts = counts.map_fields(lambda count: count[:, None])
    ratio = metric.formula(counts)
    assert isinstance(ratio, Ratio)
    return ratio.compute_quotient(0 if metric.undefined_is_zero else math.nan, xp)


def _build_table_columns(batch: Batch, table: ThresholdTable) -> dict[str, Array]:
    """Return a column for each field of `OperatingPoint`."""
    counts = _to_confusion_counts(table)
    return {
        "threshold": table.thresholds,
        "tp": unscale_counts(counts.tp, batch.weights),
        "fp": unscale_counts(counts.fp, batch.weights),
        "fn": unscale_counts(counts.fn, batch.weights),
        "tn": unscale_counts(counts.tn, batch.weights),
        **{name: _compute_metric_in_blocks(batch.backend, name, counts) for name in _POINT_METRICS},
    }


def _look_up_thresholds(batch: Batch, table: ThresholdTable, thresholds: Any) -> ThresholdTable:
    """Return the counts of `table` at `thresholds`, which need not be among its scores."""
    backend, xp, scores = batch.backend, batch.backend.xp, batch.scores
    requested = ScoreColumn.from_argument(
        backend, "thresholds", np.array([thresholds]) if np.isscalar(thresholds) else thresholds
    )
    host_thresholds = to_host(requested.to_native_dtype())
    # Infinity is valid: `roc_curve` and `best_threshold` return it to predict no positives.
    validate_columns(
        requested.with_values(backend, np.where(np.isinf(host_thresholds), 0, host_thresholds))
    )
    threshold_keys = [
        scores.compute_threshold_bits(threshold) for threshold in host_thresholds.tolist()
    ]
    dtype, max_key = scores.value_range.dtype, scores.value_range.max_bits
    clipped = [ValueRange(dtype, min(key, max_key), max_key).minimum for key in threshold_keys]
    sorted_scores = table.thresholds[::-1].copy()
    counts_below = _count_scores_below(
        backend, sorted_scores, backend.to_backend_array(np.array(clipped, dtype))
    )
    is_within_range = backend.to_backend_array(np.array([key <= max_key for key in threshold_keys]))
    score_counts = (len(sorted_scores) - counts_below) * is_within_range
    tp, fp = (
        counts.take(xp.maximum(score_counts - 1, 0)) * (score_counts > 0) for counts in table[1:3]
    )
    return table._replace(thresholds=requested.to_native_dtype().copy(), tp=tp, fp=fp)


@retry_on_device_oom
def gains_table(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    n_bins: int = 10,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    weight_type: WeightType | None = None,
    backend: BackendName | None = None,
) -> dict[str, ResultArray]:
    """Tabulate cumulative gains: the top-scoring tenth of the rows, two tenths, and so on.

    A tie at a threshold counts in proportion, so `rows` and `positives` need not be integers.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    n_bins : int, default 10
        The number of equal steps, at most 100,000.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    weight_type : {"sampling", "value"}, optional
        It is needed with weights. The steps are equal in weight for ``"sampling"``, and in rows for
        ``"value"``. Either way, the columns `rows` and `positives` are sums of weights.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    dict of str to array of shape (n_bins,)
        The columns are `share`, `threshold` (the lowest score inside), `rows`, `positives`,
        `precision`, `recall` and `lift`.

    Examples
    --------
    >>> gains_table([1, 0, 0, 0], [0.9, 0.6, 0.3, 0.1], n_bins=2)["lift"].tolist()
    [2.0, 1.0]
    """
    validate_count("n_bins", n_bins, 1, _MAX_GAINS_BINS)
    validate_row_order({"y_true": y_true, "y_score": y_score, "sample_weight": sample_weight})
    validate_weight_type(weight_type)
    if sample_weight is not None and weight_type is None:
        raise_ambiguous_top("gains_table")
    selects_by_row_count = sample_weight is not None and weight_type == "value"
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        table = build_binary_threshold_table(
            batch, pos_label, keep_zero_weights=selects_by_row_count
        )
        if not table.positives:
            emit_warning("Recall and lift are undefined, as no row is positive.")
        # `selection` determines the top rows, and `table`, with the same thresholds, measures them.
        selection = (
            build_binary_threshold_table(replace(batch, weights=None), pos_label)
            if selects_by_row_count
            else table
        )
        xp, steps = selected_backend.xp, np.arange(1, n_bins + 1)
        top_sizes = steps * float(selection.positives + selection.negatives) / n_bins
        cumulative_sizes = selected_backend.to_float64(selection.tp + selection.fp)
        threshold_indices = xp.searchsorted(
            cumulative_sizes, selected_backend.to_backend_array(top_sizes * (1 - 1e-12))
        )
        indices = xp.concatenate([threshold_indices, xp.maximum(threshold_indices - 1, 0)])
        sums = [to_host(column.take(indices)) for column in (cumulative_sizes, table.tp, table.fp)]
        inclusive, exclusive = np.split(np.array(sums), 2, axis=1)
        exclusive *= to_host(threshold_indices) > 0
        tie_fractions = np.minimum((top_sizes - exclusive[0]) / (inclusive[0] - exclusive[0]), 1)
        _, tp, fp = exclusive + tie_fractions * (inclusive - exclusive)
        top_counts = tp + fp if selects_by_row_count else top_sizes
        counts = ConfusionCounts(
            tp, table.positives - tp, top_counts - tp, table.negatives - (top_counts - tp)
        )
        columns = {
            "share": steps / n_bins,
            "threshold": table.thresholds.take(threshold_indices),
            "rows": unscale_counts(top_counts, batch.weights, as_counts=False),
            "positives": unscale_counts(tp, batch.weights, as_counts=False),
            "precision": classification.compute_precision(counts).compute_quotient(),
            "recall": classification.compute_recall(counts).compute_quotient(),
            "lift": classification.compute_lift(counts).compute_quotient(),
        }
        return {
            name: selected_backend.to_output_array(selected_backend.to_backend_array(column))
            for name, column in columns.items()
        }


@retry_on_device_oom
def best_threshold(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    maximize: Literal["f1", "youden", "mcc", "accuracy", "precision", "recall"] | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    max_fpr: float | None = None,
    cost_fp: float | ArrayLike | None = None,
    cost_fn: float | ArrayLike | None = None,
    pos_label: Label | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> OperatingPoint:
    """Find the threshold that maximises a metric or costs least, within limits on others.

    Only scores that occur are candidates, and of equally good ones the highest wins. If none meets
    the limits, the call raises `ValueError`.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels, of two classes. Both must occur.
    y_score : array-like of shape (n_rows,)
        Scores, where higher means more positive.
    maximize : {"f1", "youden", "mcc", "accuracy", "precision", "recall"}, default "f1"
        The metric to maximise. ``"youden"`` is recall minus the false positive rate.
    min_precision : float, optional
        The lowest precision to accept, from 0 to 1.
    min_recall : float, optional
        The lowest recall to accept, from 0 to 1.
    max_fpr : float, optional
        The highest false positive rate to accept, from 0 to 1.
    cost_fp, cost_fn : float or array-like of shape (n_rows,), optional
        The cost of a false positive and of a false negative. With both, the total cost is minimised
        instead of a metric, and predicting no positives is a candidate, at infinity.
    pos_label : label, optional
        The positive class. It is inferred for pairs such as 0 and 1.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    OperatingPoint
        The threshold, with the counts and metrics of predicting positive at ``score >= threshold``.

    Examples
    --------
    >>> point = best_threshold([1, 1, 0, 0], [0.9, 0.4, 0.4, 0.4])
    >>> point.threshold, point.precision, point.recall
    (0.9, 1.0, 0.5)
    """
    if (cost_fp is None) != (cost_fn is None) or not (cost_fp is None or maximize is None):
        raise InputError(
            "conflicting_objectives", "Pass both cost_fp and cost_fn, or else maximize."
        )
    maximize = maximize or "f1"
    validate_choice(
        "maximize", maximize, ["f1", "youden", "mcc", "accuracy", "precision", "recall"]
    )
    limit_arguments = {"min_precision": min_precision, "min_recall": min_recall, "max_fpr": max_fpr}
    limits = {name: limit for name, limit in limit_arguments.items() if limit is not None}
    for name, limit in limits.items():
        if not 0 <= limit <= 1:
            raise InputError(
                "invalid_limit",
                "{argument} must be from 0 to 1, not {value}.",
                argument=name,
                value=limit,
            )

    validate_row_order(
        {
            "y_true": y_true,
            "y_score": y_score,
            "sample_weight": sample_weight,
            "cost_fp": cost_fp,
            "cost_fn": cost_fn,
        }
    )
    with select_backend(
        backend, y_score, y_true, sample_weight, needs_sort=True
    ) as selected_backend:
        batch = Batch.from_arguments(selected_backend, y_true, y_score, sample_weight)
        table = build_binary_threshold_table(batch, pos_label)
        if not (table.positives and table.negatives):
            raise InputError(
                "threshold_needs_two_classes",
                "No threshold is best, as only one class is present in y_true.",
            )
        # Values that differ only by rounding are equal.
        tolerance = 1e-15 if batch.weights is None else 1e-12

        costs: list[Array] = []
        if cost_fp is not None:
            table, *costs = _compute_threshold_costs(batch, table, pos_label, cost_fp, cost_fn)

        def compute_objective(tp: Array, fp: Array, *cost: Array) -> Array:
            counts = _to_confusion_counts(table._replace(tp=tp, fp=fp))
            values = (
                -cost[0] if cost else _compute_metric_column(maximize, counts, selected_backend.xp)
            )
            for name, limit in limits.items():
                bound, _, column = name.partition("_")
                margin = _compute_metric_column(column, counts, selected_backend.xp) - limit
                is_met = (margin if bound == "min" else -margin) >= -tolerance * limit
                values = selected_backend.xp.where(is_met, values, -math.inf)
            return values

        objectives = selected_backend.map_row_blocks(compute_objective, table.tp, table.fp, *costs)
        if (best := float(objectives.max())) == -math.inf:
            description = " and ".join(f"{name}={limit}" for name, limit in limits.items())
            raise InputError(
                "infeasible_limits",
                "No threshold meets {limits}. Relax a limit.",
                limits=description,
            )
        best_index = int((objectives >= best - (-1e-12 * best if costs else tolerance)).argmax())
        thresholds, tp, fp = (column[best_index : best_index + 1] for column in table[:3])
        point = _build_table_columns(batch, table._replace(thresholds=thresholds, tp=tp, fp=fp))
        return OperatingPoint(**{name: to_host(column).item() for name, column in point.items()})


def _compute_threshold_costs(
    batch: Batch, table: ThresholdTable, pos_label: Label | None, cost_fp: Any, cost_fn: Any
) -> tuple[ThresholdTable, Array]:
    """Return `table` with a first threshold of infinity, and each threshold's scaled total cost."""
    backend, xp = batch.backend, batch.backend.xp
    costs = _read_error_cost(batch, "cost_fp", cost_fp), _read_error_cost(batch, "cost_fn", cost_fn)
    # Scaling to a maximum of 1 prevents overflow in the sums.
    max_cost = max(float(cost if isinstance(cost, float) else cost.max()) for cost in costs) or 1
    fp_cost, fn_cost = (cost / max_cost for cost in costs)
    thresholds, tp, fp = (
        _prepend_value(xp, first, values)
        for first, values in (
            (math.inf, backend.to_float64(table.thresholds)),
            (0, table.tp),
            (0, table.fp),
        )
    )
    if isinstance(fp_cost, float) and isinstance(fn_cost, float):
        total = fp * fp_cost + (tp[-1] - tp) * fn_cost
    else:
        scored = batch.to_binary(batch.true_labels.get_positive_code(pos_label))
        row_costs = xp.where(scored.labels[:, 0] == scored.positive_label, fn_cost, fp_cost)
        row_costs = row_costs if scored.weights is None else row_costs * scored.weights
        score_costs = backend.build_ranking(
            scored._replace(weights=row_costs)
        ).compute_score_counts()
        counts_below = _count_scores_below(
            backend, score_costs.scores[::-1].copy(), table.thresholds
        )
        counts_below = _prepend_value(xp, len(score_costs.scores), counts_below.astype(np.int64))
        # Separate prefix sums from the two ends avoid the cancellation of subtracting from a total
        # that contains a huge cost.
        fp_totals, fn_totals = (
            _prepend_value(xp, 0, backend.compute_inclusive_sum(values))
            for values in (score_costs.negatives, score_costs.positives[::-1].copy())
        )
        counts_above = len(score_costs.scores) - counts_below
        total = fp_totals.take(counts_above) + fn_totals.take(counts_below)
    return table._replace(thresholds=thresholds, tp=tp, fp=fp), total


def _prepend_value(xp: Any, first: float, values: Array) -> Array:
    return xp.concatenate([xp.full(1, first, values.dtype), values])


def _read_error_cost(batch: Batch, name: str, cost: Any) -> Any:
    if isinstance(cost := to_python_scalar(cost), numbers.Real | str):
        if isinstance(cost, str) or not 0 <= float(cost) < math.inf:
            raise InputError(
                "invalid_cost",
                "{argument} must be a finite, non-negative number, not {value!r}.",
                argument=name,
                value=cost,
            )
        return float(cost)
    costs = WeightColumn.from_argument(batch.backend, name, cost)
    costs.may_be_zero = True
    validate_columns(batch.true_labels, costs)
    return costs.to_float64()
