"""Losses of real-valued scores: hinge loss and squared error."""

import math
from typing import Literal, Unpack, overload

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import Array, to_host
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import parse_listed_classes
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.columns import (
    ScoreColumn,
    WeightColumn,
    compute_validated_sum,
    load_optional_weights,
    validate_columns,
    validate_equal_lengths,
)
from gpumetrics.inputs.data_frames import get_column_names
from gpumetrics.inputs.options import validate_choice
from gpumetrics.public_types import ArrayLike, CommonOptions, LabelList, ResultArray
from gpumetrics.utils.formatting import format_list


@retry_on_device_oom
def hinge_loss(
    y_true: ArrayLike,
    pred_decision: ArrayLike,
    *,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> float:
    """Compute the mean of max(0, 1 - margin).

    With more than two classes, the margin is the true class's score minus the highest other one.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,)
        The true labels.
    pred_decision : array-like of shape (n_rows,) or (n_rows, n_classes)
        The decision function of the greater of two classes, or a column for each of more classes
        in sorted order.
    labels : array-like, optional
        All the classes, if some are absent from `y_true`.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float
        The loss. The best is 0.

    Examples
    --------
    >>> hinge_loss([-1, 1], [-2, 0.5])
    0.25
    """
    with select_backend(backend, pred_decision, y_true, sample_weight) as selected_backend:
        batch = Batch.from_arguments(
            selected_backend, y_true, pred_decision, sample_weight, "pred_decision"
        )
        xp, true_labels, scores = selected_backend.xp, batch.true_labels, batch.scores.values
        if scores.ndim > 1:
            matrix = ClassScores.from_sorted_classes(batch, labels, get_column_names(pred_decision))
            class_codes, column_indices = matrix.true_columns, xp.arange(scores.shape[1])[:, None]

            def compute_margins(block: Array, class_codes: Array) -> Array:
                # The transpose lets NumPy vectorize over rows. Bounds of +inf for the true class
                # and -inf for the others replace a slower mask.
                by_class = xp.ascontiguousarray(block.T, np.float64)
                bounds = ((column_indices == class_codes) - 0.5) * math.inf
                return xp.minimum(by_class, bounds).max(0) - xp.minimum(by_class, -bounds).max(0)

        else:
            positive, class_codes = _get_hinge_positive_code(batch, labels), true_labels.values

            def compute_margins(block: Array, class_codes: Array) -> Array:
                return block * (-1.0 if positive is None else (class_codes == positive) * 2.0 - 1)

        losses = selected_backend.map_row_blocks(
            lambda *blocks: xp.maximum(1 - compute_margins(*blocks), 0), scores, class_codes
        )
        return batch.compute_weighted_sum(losses) / batch.total_weight


def _get_hinge_positive_code(batch: Batch, labels: LabelList | None) -> int | None:
    true_labels = batch.true_labels
    classes = true_labels.classes if labels is None else parse_listed_classes(true_labels, labels)
    if true_labels.values.ndim > 1 or len(classes) > 2:
        raise InputError(
            "one_column_needs_two_classes",
            "A 1-D pred_decision fits two classes, not {classes}. Pass a column for each.",
            classes=format_list(classes),
        )
    if len(classes) == 1 and classes[0] not in (-1, 0):
        raise InputError(
            "ambiguous_single_class",
            "y_true has only the class {label!r}, which could be the positive or the negative one. "
            "List both classes in labels.",
            label=classes[0],
        )
    return true_labels.get_code(max(classes)) if len(classes) == 2 else None


@overload
def mean_squared_error(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    multioutput: Literal["raw_values"],
    **options: Unpack[CommonOptions],
) -> ResultArray: ...
@overload
def mean_squared_error(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    multioutput: Literal["uniform_average"] | ArrayLike = ...,
    **options: Unpack[CommonOptions],
) -> float: ...
@retry_on_device_oom
def mean_squared_error(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    multioutput: Literal["uniform_average", "raw_values"] | ArrayLike = "uniform_average",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute the mean of (y_true - y_pred)^2.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_outputs)
        The true values, which may be any finite numbers.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_outputs)
        The predicted values, in the same shape.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    multioutput : {"uniform_average", "raw_values"} or array-like, default "uniform_average"
        How to combine the errors of the columns. ``"uniform_average"`` takes their mean, and
        ``"raw_values"`` gives each. An array holds a weight for each of two or more columns.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_outputs,)
        The error, or that of each column with ``multioutput="raw_values"``.

    Examples
    --------
    >>> mean_squared_error([0, 1, 1], [0.5, 0.5, 0])
    0.5
    """
    if isinstance(multioutput, str):
        validate_choice("multioutput", multioutput, ("uniform_average", "raw_values"))
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        targets = ScoreColumn.from_argument(selected_backend, "y_true", y_true, matrix=True)
        predicted = ScoreColumn.from_argument(selected_backend, "y_pred", y_pred, matrix=True)
        weights = load_optional_weights(selected_backend, sample_weight)
        if weights is not None:
            validate_equal_lengths(targets, weights)
            validate_columns(weights)
        if targets.values.shape[1:] != predicted.values.shape[1:]:
            raise InputError(
                "output_shape_mismatch",
                "y_true has shape {true_shape}, but y_pred has {predicted_shape}. "
                "They must have the same shape.",
                true_shape=tuple(targets.values.shape),
                predicted_shape=tuple(predicted.values.shape),
            )

        @np.errstate(invalid="ignore")
        def sum_squared_residuals(
            targets: Array, predicted: Array, weights: Array | None = None
        ) -> Array:
            residuals = (
                selected_backend.to_float64(targets) - selected_backend.to_float64(predicted)
            ).reshape(len(targets), -1)
            weighted = residuals if weights is None else residuals * weights[:, None]
            return selected_backend.xp.einsum("ij,ij->j", weighted, residuals)[None]

        weight_arrays = [] if weights is None else [weights.to_scaled()]
        arrays = targets.values, predicted.values, *weight_arrays
        sums = compute_validated_sum(
            lambda: selected_backend.map_row_blocks(sum_squared_residuals, *arrays),
            targets,
            predicted,
        )
        errors = sums.sum(axis=0) / (
            float(weight_arrays[0].sum()) if weight_arrays else len(targets.values)
        )
        if isinstance(multioutput, str):
            if multioutput == "uniform_average":
                return float(errors.mean())
            column_errors: ResultArray = selected_backend.to_output_array(errors)
            return column_errors

        column_weights = WeightColumn.from_argument(selected_backend, "multioutput", multioutput)
        validate_columns(column_weights)
        if len(errors) == 1 or len(column_weights.values) != len(errors):
            raise InputError(
                "multioutput_length_mismatch",
                "multioutput needs a weight for each of several columns, but has "
                "{weight_count} for {column_count}.",
                weight_count=len(column_weights.values),
                column_count=len(errors),
            )
        return float(np.average(errors, weights=to_host(column_weights.values)))
