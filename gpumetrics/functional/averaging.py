"""Class selection and micro, macro, weighted and per-sample averaging of scores."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from gpumetrics.backends.dispatch import BackendName, select_backend
from gpumetrics.backends.protocol import Backend, BinaryScores, HostArray, to_host
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.inputs.labels import validate_pos_label
from gpumetrics.inputs.options import to_python_scalar, validate_choice
from gpumetrics.inputs.predicted_labels import (
    EncodedLabelPairs,
    IndicatorMatrices,
    load_label_pairs,
    load_labels_or_indicators,
)
from gpumetrics.metrics.registry import MetricDefinition, Ratio, compute_weighted_mean
from gpumetrics.public_types import ArrayLike, BinaryOptions, Label, LabelList, ResultArray
from gpumetrics.statistics.confusion_counts import ConfusionCounts
from gpumetrics.statistics.sorting import expand_to_label_matrix, flatten_for_micro_average
from gpumetrics.utils.formatting import format_list

type ClassAverage = Literal["binary", "micro", "macro", "weighted", "samples"]
type ColumnAverage = Literal["micro", "macro", "weighted", "samples"]
type ZeroDivision = Literal["warn"] | float
# Returns the score of each column, and its weighted count of positives.
type ColumnScorer = Callable[[Backend, BinaryScores], tuple[HostArray, HostArray]]

COLUMN_AVERAGES = ("macro", "micro", "weighted", "samples", None)
_ABSENT_CLASS = object()  # A sentinel for `labels` that selects one class that does not occur.


class PerClassOptions(BinaryOptions, total=False):
    """The keyword arguments that the overloads of the per-class scores have in common."""

    labels: LabelList | None
    zero_division: ZeroDivision


class ScoreAverager(NamedTuple):
    """The confusion counts of the requested classes or rows, and how to average their scores."""

    predictions: EncodedLabelPairs | IndicatorMatrices
    confusion_counts: ConfusionCounts
    average: ClassAverage | None
    zero_division: ZeroDivision
    row_weights: HostArray | None  # only with average="samples"

    @classmethod
    def from_predictions(
        cls,
        predictions: EncodedLabelPairs | IndicatorMatrices,
        labels: LabelList | None,
        average: ClassAverage | None,
        zero_division: ZeroDivision,
    ) -> Self:
        if zero_division == zero_division:  # NaN is valid, but equals none of the choices.
            validate_choice("zero_division", zero_division, ["warn", 0, 1, math.nan])
        if average == "samples":
            counts, row_weights = count_confusion_by_row(predictions, labels)
        else:
            counts, row_weights = count_confusion_by_class(predictions, labels), None
        if average == "micro":
            counts = counts.sum_over_classes()
        return cls(predictions, counts, average, zero_division, row_weights)

    def compute_values(self, metric: MetricDefinition, *, should_warn: bool = True) -> HostArray:
        """Return the value of `metric` for each class or row, with `zero_division` for 0/0."""
        ratio = metric.formula(self.confusion_counts)
        assert isinstance(ratio, Ratio)
        if should_warn and self.zero_division == "warn" and ratio.is_undefined.any():
            scope = (
                "a row" if self.average == "samples" else f"a class, as {metric.undefined_reason}"
            )
            emit_warning(
                f"{metric.title} is 0/0 for {scope}, and is set to 0. "
                "Choose the value with zero_division."
            )
        return ratio.compute_quotient(0 if self.zero_division == "warn" else self.zero_division)

    def compute_score(
        self, metric: MetricDefinition, *, should_warn: bool = True
    ) -> float | ResultArray:
        """Return the average of `metric`, or its per-class values if `average` is None."""
        values = self.compute_values(metric, should_warn=should_warn)
        if self.average is None:
            return self.to_output_array(values)
        weights = self.confusion_counts.support if self.average == "weighted" else self.row_weights
        return _average_scores(values, weights, skip_nan=True)

    def to_output_array(self, values: HostArray) -> ResultArray:
        with self.predictions.backend as backend:
            result: ResultArray = backend.to_output_array(values)
        return result


def create_averager(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    labels: LabelList | None,
    pos_label: Label | None,
    average: ClassAverage | None,
    sample_weight: ArrayLike | None,
    zero_division: ZeroDivision,
    backend: BackendName | None,
) -> ScoreAverager:
    """Validate the arguments of a per-class score, and compute the confusion counts it needs."""
    validate_choice("average", average, [*get_args(ClassAverage.__value__), None])
    if average != "binary" and pos_label not in (None, 1):
        emit_warning(
            f"pos_label={pos_label!r} is ignored with average={average!r}. "
            "To score one class, pass labels=[pos_label].",
            UserWarning,
        )
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_labels_or_indicators(selected_backend, y_true, y_pred, sample_weight)
        if average == "binary":
            labels = _select_binary_labels(predictions, to_python_scalar(pos_label))
        return ScoreAverager.from_predictions(predictions, labels, average, zero_division)


def read_class_counts(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    backend: BackendName | None,
) -> ConfusionCounts:
    """Read 1-D labels, and return the confusion counts of every class."""
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        return count_confusion_by_class(
            load_label_pairs(selected_backend, y_true, y_pred, sample_weight)
        )


def warn_if_single_class(counts: ConfusionCounts) -> None:
    if len(counts.tp) == 1:
        emit_warning("A single label was found in y_true and y_pred.", UserWarning)


def count_confusion_by_class(
    predictions: EncodedLabelPairs | IndicatorMatrices, labels: Any = None
) -> ConfusionCounts:
    """Return the confusion counts of each class or column in `labels`, by default of all."""
    if isinstance(predictions, IndicatorMatrices):
        return ConfusionCounts(
            *predictions.count_by_label()[:, predictions.get_column_indices(labels)]
        )
    counts = predictions.class_counts
    if labels is None:
        class_indices: Any = predictions.present_indices
    else:
        class_indices = [-1] if labels is _ABSENT_CLASS else predictions.find_class_indices(labels)
    # A class that does not occur has index -1, which selects this appended column of zeros.
    counts = np.concatenate([counts, np.zeros((3, 1), counts.dtype)], axis=1)
    return ConfusionCounts.from_class_counts(*counts).map_fields(
        lambda column: column[class_indices]
    )


def count_confusion_by_row(
    predictions: EncodedLabelPairs | IndicatorMatrices, labels: Any = None
) -> tuple[ConfusionCounts, HostArray | None]:
    """Return the confusion counts over each row's labels, and the relative weights of the rows."""
    if not isinstance(predictions, IndicatorMatrices):
        raise InputError(
            "samplewise_needs_multilabel",
            "average='samples' and samplewise=True need multilabel input, but y_true and y_pred "
            "are 1-D. Pass matrices of 0 and 1.",
        )
    return ConfusionCounts(*predictions.count_by_row(labels)), predictions.get_host_weights()


def average_column_scores(
    backend: Backend,
    scored: BinaryScores,
    compute_scores: ColumnScorer,
    average: ColumnAverage | None,
    column_order: list[int] | None = None,
) -> float | ResultArray:
    """Return the average score of the columns or, without `average`, each in `column_order`."""
    row_weights = None
    if average == "micro":
        scored = flatten_for_micro_average(backend, scored)
    elif average == "samples":
        row_weights = None if scored.weights is None else to_host(scored.weights)
        scored = expand_to_label_matrix(backend, scored)
        scored = scored._replace(scores=scored.scores.T, labels=scored.labels.T, weights=None)

    values, support = (array.ravel() for array in compute_scores(backend, scored))
    if average is None:
        result: ResultArray = backend.to_output_array(
            values if column_order is None else values[column_order]
        )
        return result
    weights = support if average == "weighted" else row_weights
    return _average_scores(values, weights, skip_nan=False)


def warn_if_nan(values: HostArray, message: str) -> None:
    if math.isnan(values.item() if values.size == 1 else values.sum()):
        emit_warning(message)


def _average_scores(values: HostArray, weights: HostArray | None, *, skip_nan: bool) -> float:
    """Return the mean of `values`, weighted by `weights` unless that is None.

    `skip_nan` selects between scikit-learn's two conventions. With it, as for precision, NaN values
    are excluded, and the mean is unweighted if the remaining weights are all 0. Without it, as for
    ROC AUC, a NaN with positive weight propagates, and the mean is 0 if all weights are 0.
    """
    is_included = ~np.isnan(values) if skip_nan else np.ones(len(values), bool)
    if weights is None or (skip_nan and not weights[is_included].any()):
        weights = is_included
    elif skip_nan:
        weights = is_included * weights
    return float(
        compute_weighted_mean(values, weights).compute_quotient(math.nan if skip_nan else 0)
    )


def _select_binary_labels(
    predictions: EncodedLabelPairs | IndicatorMatrices, pos_label: Any
) -> Any:
    """Return the `labels` that `average="binary"` implies, or raise if the input is not binary."""
    if isinstance(predictions, IndicatorMatrices):
        reason = "the input is multilabel"
    elif len(classes := predictions.classes) > 2:
        reason = f"there are {len(classes):,}: {format_list(classes)}"
    else:
        validate_pos_label(pos_label, classes)
        return [pos_label] if pos_label in classes else _ABSENT_CLASS
    raise InputError(
        "binary_average_needs_two_classes",
        "average='binary' needs two classes, but {reason}. "
        "Choose another average, such as 'macro', or None for each class.",
        reason=reason,
    )
