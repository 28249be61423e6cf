"""Sigmoid and softmax of logits, computed only for the row reductions that the metrics need."""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum, auto
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpumetrics.backends.protocol import Array, Backend, ClassScoreRows, RowReductions
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import PROBABILITY_TOLERANCE, ScoreColumn

# The finite logit that replaces -inf for a masked class. Its probability is 0 too.
MASKED_LOGIT = float(np.finfo(np.float32).min) / 4
# A row is near uniform if its mean probability exceeds this fraction of its maximum.
_NEAR_UNIFORM_RATIO = 0.9
# Rounded probabilities sum to 1 within 0.01, and the derivative of expm1 on [0, 1] is at most e.
_EXPM1_SUM_TOLERANCE = 0.03


def sigmoid(xp: Any, logits: Array) -> Array:
    decay = xp.exp(-abs(logits))
    return xp.maximum(decay, logits > 0) / (1 + decay)


def compute_binary_log_loss(xp: Any, labels: Array, logits: Array) -> Array:
    return xp.log1p(xp.exp(-abs(logits))) + xp.maximum(logits * (1 - 2 * labels), 0)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


class LogitColumn(ScoreColumn):
    """A score column of logits. In a matrix, -inf masks a class and becomes `MASKED_LOGIT`."""

    def validate_range(self, value_range: ValueRange) -> None:
        if self.dictionary is None and self.values.ndim == 2 and value_range.minimum == -math.inf:
            dtype = np.float64 if self.dtype.itemsize == 8 else np.float32
            self.values = self.backend.xp.maximum(self.to_float64(), MASKED_LOGIT).astype(
                dtype, copy=False
            )
            self.dtype, (value_range,) = (
                self.values.dtype,
                self.backend.compute_value_ranges(self.values),
            )
        super().validate_range(value_range)


class RowField(IntEnum):
    """One of the arrays of `RowReductions`."""

    TRUE_CLASS = auto()
    TOP_CLASS = auto()
    TRUE_CLASS_RANK = auto()
    TRUE_SCORE = auto()
    TOP_SCORE = auto()
    MIN_SCORE = auto()
    SUM = auto()
    SUM_OF_SQUARES = auto()

    def get_array(self, reductions: RowReductions) -> Array:
        """Return this field of `reductions`, without evaluating the others."""
        match self:
            case RowField.TRUE_CLASS:
                return reductions.true_class
            case RowField.TOP_CLASS:
                return reductions.top_class
            case RowField.TRUE_CLASS_RANK:
                return reductions.classes_ahead
            case RowField.TRUE_SCORE:
                return reductions.true_score
            case RowField.TOP_SCORE:
                return reductions.top_score
            case RowField.MIN_SCORE:
                return reductions.lowest_score
            case RowField.SUM:
                return reductions.score_sum
            case RowField.SUM_OF_SQUARES:
                return reductions.sum_of_squares


class LogitSummary:
    """A subset of the `RowReductions` of logits, stored instead of the logits themselves."""

    def __init__(
        self, fields: dict[RowField, Array], class_count: int, *, are_probabilities: bool = False
    ) -> None:
        self.fields, self.class_count, self.are_probabilities = (
            fields,
            class_count,
            are_probabilities,
        )

    @classmethod
    def from_logits(
        cls, backend: Backend, rows: ClassScoreRows, requested: Collection[RowField]
    ) -> Self:
        """Reduce `rows` to the `requested` fields and those that validation needs.

        On CUDA this is one kernel launch and no synchronization.
        """
        reductions = backend.reduce_rows(rows, with_sums=RowField.SUM in requested)
        fields = [RowField.TRUE_CLASS, RowField.TOP_CLASS, RowField.TOP_SCORE, *requested]
        if not reductions.top_score_propagates_nan:
            fields.append(RowField.MIN_SCORE)
        return cls({field: field.get_array(reductions) for field in fields}, rows.scores.shape[1])

    @classmethod
    def from_chunks(cls, backend: Backend, summaries: Sequence[Self]) -> Self:
        """Concatenate the rows of `summaries`, which have the same fields."""
        first = summaries[0]
        if len(summaries) == 1:
            return first
        fields = {
            field: backend.concatenate([summary.fields[field] for summary in summaries])
            for field in first.fields
        }
        return cls(fields, first.class_count)

    def __len__(self) -> int:
        return len(self.fields[RowField.TOP_CLASS])

    def to_backend(self, backend: Backend) -> Self:
        fields = {field: backend.to_backend_array(array) for field, array in self.fields.items()}
        return type(self)(fields, self.class_count)

    def validate_finite(self, xp: Any, name: str) -> None:
        """Reject NaN and infinity, except for -inf in a row that has a finite logit."""
        is_valid = xp.isfinite(self.fields[RowField.TOP_SCORE])
        if (min_scores := self.fields.get(RowField.MIN_SCORE)) is not None:
            is_valid &= min_scores == min_scores
        if not is_valid.all():
            raise InputError(
                "non_finite_logit",
                "{argument} has a missing value (NaN) or an infinite one at row {row}.",
                argument=name,
                row=int((~is_valid).argmax()),
            )

    def select_rows(
        self, backend: Backend, row_indices: Array | None, requested: Collection[RowField]
    ) -> Self:
        """Return the top class and the `requested` fields at `row_indices`, or of all rows."""
        fields = {field: self.fields[field] for field in (RowField.TOP_CLASS, *requested)}
        if row_indices is not None:
            fields = {field: backend.gather(array, row_indices) for field, array in fields.items()}
        are_probabilities = self.matches_probabilities(backend.xp)
        return type(self)(fields, self.class_count, are_probabilities=are_probabilities)

    @np.errstate(all="ignore")
    def matches_probabilities(self, xp: Any) -> bool:
        """Return whether each row has the reductions of non-negative values that sum to 1.

        Return False without `RowField.SUM`: the metrics are then equal for either interpretation.
        """
        fields, top = self.fields, self.fields[RowField.TOP_SCORE]
        if RowField.SUM not in fields or not top.max() <= 1 + PROBABILITY_TOLERANCE:
            return False
        # expm1 is convex, which bounds its sum over values from 0 to `top` that add up to 1.
        expm1_sum, expm1_top = (
            fields[RowField.SUM] * xp.exp(top) - self.class_count,
            xp.exp(top) - 1,
        )
        min_field = RowField.MIN_SCORE if RowField.MIN_SCORE in fields else RowField.TRUE_SCORE
        is_match = fields[min_field] >= -PROBABILITY_TOLERANCE
        is_match &= expm1_sum >= expm1_top + 1 - top - _EXPM1_SUM_TOLERANCE
        is_match &= expm1_sum * top <= expm1_top + _EXPM1_SUM_TOLERANCE * top
        return bool((is_match | (fields[RowField.TRUE_CLASS] < 0)).all())

    def create_placeholder(self, backend: Backend, name: str) -> ScoreColumn:
        """Return a zero-stride score column with the logits' shape. Its values are never read."""
        values = backend.xp.broadcast_to(
            backend.xp.empty(1, np.float32), (len(self), self.class_count)
        )
        scores = ScoreColumn(backend, name, values, matrix=True)
        scores.set_value_range(ValueRange(values.dtype, 0, 0))
        return scores


class Softmax:
    """The row reductions of the softmax probabilities, derived from those of the logits."""

    def __init__(self, xp: Any, logits: RowReductions | LogitSummary) -> None:
        self._xp, self._logits = xp, logits

    def get_logit_field(self, field: RowField) -> Array:
        logits = self._logits
        return logits.fields[field] if isinstance(logits, LogitSummary) else field.get_array(logits)

    @cached_property
    def log_sum(self) -> Array:
        """The log-sum-exp of each row, after subtracting its top logit."""
        return self._xp.log(self.get_logit_field(RowField.SUM))

    @cached_property
    def log_loss(self) -> Array:
        true_logits = self._xp.maximum(self.get_logit_field(RowField.TRUE_SCORE), MASKED_LOGIT)
        return self.get_logit_field(RowField.TOP_SCORE) - true_logits + self.log_sum

    @cached_property
    def true_probabilities(self) -> Array:
        return self._xp.exp(-self.log_loss)

    @cached_property
    def top_probabilities(self) -> Array:
        return 1 / self.get_logit_field(RowField.SUM)

    @cached_property
    def sums_of_squares(self) -> Array:
        return self.get_logit_field(RowField.SUM_OF_SQUARES) * self.top_probabilities**2

    def compute_log_softmax(self, scores: ScoreColumn) -> ScoreColumn:
        """Return the log-softmax of `scores`. It ranks as the softmax does and never underflows."""
        backend = scores.backend
        # Near-uniform rows need float64, since all their probabilities are near 1 / K. The
        # precision is chosen per row, so that equal rows tie even across batches.
        max_float32_sum = (
            0 if scores.dtype.itemsize == 8 else _NEAR_UNIFORM_RATIO * scores.values.shape[1]
        )
        needs_float64 = self.get_logit_field(RowField.SUM) > max_float32_sum
        is_all_float32 = not needs_float64.any()

        def normalize_block(block: Array, top: Array, log_sum: Array, is_float64: Array) -> Array:
            shifted = block - top[:, None]
            shifted -= log_sum[:, None]
            if is_all_float32:
                return shifted.astype(np.float32)
            if not max_float32_sum:
                return shifted
            return self._xp.where(is_float64[:, None], shifted, shifted.astype(np.float32))

        row_values = self.get_logit_field(RowField.TOP_SCORE), self.log_sum, needs_float64
        values = backend.map_row_blocks(normalize_block, scores.values, *row_values)
        log_probabilities = LogitColumn(backend, scores.name, values, matrix=True)
        log_probabilities.validate_range(backend.compute_value_ranges(values)[0])
        return log_probabilities
