"""Validated labels, predictions and weights of one model, and their concatenation."""

import copy
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpumetrics.backends.interop import get_cuda_device_id
from gpumetrics.backends.protocol import Array, Backend, BinaryScores, HostArray
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import (
    Column,
    ScoreColumn,
    WeightColumn,
    load_optional_weights,
    validate_columns,
    validate_equal_lengths,
)
from gpumetrics.inputs.data_frames import align_column_order
from gpumetrics.inputs.labels import EncodedLabels, select_integer_dtype
from gpumetrics.inputs.logits import LogitSummary

# Within these bounds, no product of sums of weights leaves the range of float64.
MAX_BATCH_WEIGHT, MIN_TOTAL_WEIGHT = 1e50, 1e-50


class BatchWeights(WeightColumn):
    """Weights that are summed across batches, and therefore never scaled."""

    may_be_zero = True

    def validate_range(self, value_range: ValueRange) -> None:
        super().validate_range(value_range)
        if value_range.maximum > MAX_BATCH_WEIGHT:
            raise InputError(
                "batch_weight_overflow",
                "{argument} reaches {maximum:g}. In batches, weights go up to {limit:g}.",
                argument=self.name,
                maximum=value_range.maximum,
                limit=MAX_BATCH_WEIGHT,
            )

    @property
    def half_exponent(self) -> int:
        return 0


@dataclass
class Batch:
    """One model's predictions for some rows, with their labels and weights, on one backend.

    Each `BinaryScores` of it has scaled weights: ratios are exact, but weighted counts are scaled.
    """

    true_labels: EncodedLabels
    scores: ScoreColumn  # or predicted labels; task inference decides which
    weights: WeightColumn | None
    score_column_names: list[Any] | None = None  # of the score columns
    label_column_names: list[Any] | None = None
    row_counts: HostArray | None = None  # the multiplicity of each row, if duplicates were merged
    grades: ScoreColumn | None = None  # graded relevance, with queries
    valid_mask: Array | None = None  # False for each ignored element of a label matrix
    logit_summary: LogitSummary | None = None  # replaces logits; `scores` is then a placeholder

    @classmethod
    def from_arguments(
        cls, backend: Backend, y_true: Any, y_score: Any, sample_weight: Any, name: str = "y_score"
    ) -> Self:
        true_labels = EncodedLabels.from_argument(backend, "y_true", y_true, matrix=True)
        if true_labels.values.ndim == 2:
            y_score = align_column_order(y_true, y_score)
        scores = ScoreColumn.from_argument(backend, name, y_score, matrix=True)
        weights = load_optional_weights(backend, sample_weight)
        validate_columns(true_labels, scores, weights)
        return cls(true_labels, scores, weights)

    @property
    def backend(self) -> Backend:
        return self.true_labels.backend

    @property
    def scaled_weights(self) -> Array | None:
        return None if self.weights is None else self.weights.to_scaled()

    @property
    def total_weight(self) -> float:
        scaled_weights = self.scaled_weights
        return (
            len(self.true_labels.values) if scaled_weights is None else float(scaled_weights.sum())
        )

    def compute_weighted_sum(self, values: Array) -> float:
        """Return the sum of `values`, one per row, weighted by the scaled weights."""
        scaled_weights = self.scaled_weights
        return float((values if scaled_weights is None else values * scaled_weights).sum())

    def to_binary(self, positive_code: int | None, column: int | None = None) -> BinaryScores:
        """Return the binary problem of one score column against the class `positive_code`.

        If `positive_code` is None, every row is negative.
        """
        scores = self.scores.values if column is None else self.scores.values[:, column]
        labels = self.true_labels.values
        if scores.ndim > 1 or labels.ndim > 1:
            raise self.create_shape_error("both must be 1-D")
        if positive_code is None:
            labels, positive_code = self.backend.xp.zeros(len(labels), np.uint8), 1
        value_range = self.scores.value_range
        return BinaryScores(
            scores[:, None], value_range, labels[:, None], positive_code, False, self.scaled_weights
        )

    def to_one_vs_rest(self, class_indices: Array) -> BinaryScores:
        """Return one binary problem per column, whose positives are the rows with its index."""
        scores = self.scores
        return BinaryScores(
            scores.values, scores.value_range, class_indices[:, None], 0, True, self.scaled_weights
        )

    def to_multilabel(self) -> BinaryScores:
        """Return one binary problem per column, against the same column of the labels."""
        self.true_labels.validate_indicators()
        scores, labels = self.scores.values, self.true_labels.values
        if scores.shape != labels.shape:
            raise self.create_shape_error("with a matrix of labels they must be the same")
        return BinaryScores(scores, self.scores.value_range, labels, 1, False, self.scaled_weights)

    def create_shape_error(self, rule: str) -> InputError:
        true_labels, scores = self.true_labels, self.scores
        return InputError(
            "shape_mismatch",
            "{label_argument} has shape {label_shape} and {score_argument} has shape "
            "{score_shape}, but {rule}.",
            label_argument=true_labels.name,
            label_shape=true_labels.values.shape,
            score_argument=scores.name,
            score_shape=scores.values.shape,
            rule=rule,
        )

    def validate_inputs(self, *, copy: bool = False) -> Self:
        """Validate the columns and return the batch. Shared columns are validated once."""
        true_labels, scores, weights = self.true_labels, self.scores, self.weights
        # Copy first: validation synchronizes with the GPU, so the caller can then reuse its memory.
        for column in (
            (true_labels, None if self.logit_summary else scores, weights) if copy else ()
        ):
            if column is not None:
                column.values = column.values.copy()
        validate_equal_lengths(true_labels, scores)
        is_text = scores.dictionary is not None and scores.values.ndim == 1
        validate_columns(true_labels, None if is_text else scores, weights)
        if true_labels.values.ndim == 2:
            if scores.values.ndim == 1:
                raise InputError(
                    "expected_prediction_matrix",
                    "{@y_true} is a matrix, so the predictions must have the same shape.",
                )
            self.to_multilabel()  # Validates the label values and the shapes.
        if self.grades is not None and scores.values.shape[1:] > (2,):
            raise InputError(
                "grades_with_class_scores",
                "With {@queries}, {@y_true} reads as grades, but {argument} has a column for each "
                "of {class_count:,} classes. If it means those, pass task='multiclass'.",
                argument=scores.name,
                class_count=scores.values.shape[1],
            )
        return self

    @property
    def element_count(self) -> int:
        """The approximate number of stored prediction elements."""
        return 4 * len(self.logit_summary) if self.logit_summary else int(self.scores.values.size)

    @cached_property
    def predicted_labels(self) -> EncodedLabels:
        """The predictions, interpreted as class labels."""
        scores = self.scores
        labels = EncodedLabels(scores.backend, scores.name, scores.values, scores.dictionary)
        labels.validate_range(
            scores.value_range if scores.dictionary is None else _get_code_range(labels)
        )
        return labels

    @property
    def concatenation_key(self) -> Hashable:
        """A key that is equal for batches that can be concatenated.

        It includes the dtype of the scores, because a threshold is rounded to that dtype.
        """
        device_id = None if self.backend.xp is np else get_cuda_device_id(self.scores.values)
        weights = "" if self.weights is None else self.weights.dtype.str
        absent_fields = self.valid_mask is None, self.logit_summary is None
        return device_id, self.true_labels.dtype, self.scores.dtype, weights, absent_fields

    def to_backend(self, backend: Backend) -> Self:
        true_labels, scores, weights = self.true_labels, self.scores, self.weights
        logit_summary = self.logit_summary and self.logit_summary.to_backend(backend)
        return replace(
            self,
            true_labels=true_labels.with_values(backend, true_labels.values),
            scores=logit_summary.create_placeholder(backend, scores.name)
            if logit_summary
            else scores.with_values(backend, scores.values),
            weights=weights and weights.with_values(backend, weights.values),
            valid_mask=None
            if self.valid_mask is None
            else backend.to_backend_array(self.valid_mask),
            logit_summary=logit_summary,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the values of a placeholder, which pickle would expand to their full shape."""
        if self.logit_summary is None:
            return vars(self)
        scores = copy.copy(self.scores)
        scores.values = None
        return vars(replace(self, scores=scores))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.logit_summary:
            self.scores = self.logit_summary.create_placeholder(self.backend, self.scores.name)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate `batches`, which have the same `concatenation_key`."""
    if len(batches) == 1:
        return batches[0]
    weights = [batch.weights for batch in batches if batch.weights is not None]
    first, backend = batches[0], batches[0].backend
    logit_summary = first.logit_summary and LogitSummary.from_chunks(
        backend, [batch.logit_summary for batch in batches if batch.logit_summary]
    )
    valid_masks = [batch.valid_mask for batch in batches if batch.valid_mask is not None]
    return replace(
        first,
        true_labels=_concatenate_columns([batch.true_labels for batch in batches]),
        scores=logit_summary.create_placeholder(backend, first.scores.name)
        if logit_summary
        else _concatenate_columns([batch.scores for batch in batches]),
        weights=_concatenate_columns(weights) if weights else None,
        valid_mask=backend.concatenate(valid_masks) if valid_masks else None,
        logit_summary=logit_summary,
    )


def _concatenate_columns[ColumnT: Column](columns: Sequence[ColumnT]) -> ColumnT:
    first, backend = columns[0], columns[0].backend
    arrays: list[Array] = [column.values for column in columns]
    dictionary = None
    if first.dictionary is not None:
        dictionaries = [np.asarray(column.dictionary) for column in columns]
        dictionary = np.unique(np.concatenate(dictionaries))
        value_range = ValueRange(np.min_scalar_type(len(dictionary)), 0, len(dictionary) - 1)
        tables = (
            dictionary.searchsorted(column_dictionary).astype(value_range.dtype)
            for column_dictionary in dictionaries
        )
        arrays = [
            backend.to_backend_array(table).take(codes)
            for table, codes in zip(tables, arrays, strict=True)
        ]
    else:
        value_range = functools.reduce(ValueRange.merge, (column.value_range for column in columns))
        if isinstance(first, EncodedLabels) and first.dtype.kind == "f":
            # Validation cast each column to the smallest integer dtype for its own range.
            value_range = value_range._replace(
                dtype=select_integer_dtype(value_range.min_bits, value_range.max_bits, first.name)
            )
            arrays = [values.astype(value_range.dtype) for values in arrays]
    concatenated = first.with_values(backend, backend.concatenate(arrays))
    concatenated.set_value_range(value_range)
    concatenated.dictionary = dictionary
    concatenated.dtype = first.dtype if dictionary is None else value_range.dtype
    return concatenated


def _get_code_range(labels: EncodedLabels) -> ValueRange:
    assert labels.dictionary is not None
    return ValueRange(labels.values.dtype, 0, len(labels.dictionary) - 1)
