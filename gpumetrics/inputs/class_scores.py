"""Score matrices with a column per class, and their reductions over each row."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from gpumetrics.backends.protocol import Array, BinaryScores, ClassScoreRows, RowReductions
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import (
    ClassMapping,
    MappingAgreement,
    compute_class_indices,
    get_column_labels,
    infer_class_mapping,
    infer_classes_from_names,
    infer_sorted_classes,
)
from gpumetrics.inputs.columns import ScoreColumn, validate_columns
from gpumetrics.inputs.labels import EncodedLabels, resolve_binary_classes, to_label_list
from gpumetrics.inputs.logits import LogitSummary, RowField, Softmax
from gpumetrics.messages import Message

# Rows of probabilities that were rounded, or kept in half precision, sum to 1 within this.
ROW_SUM_TOLERANCE = 0.01
# Logits do not sum to 1 in this many rows, so this sample distinguishes them from probabilities.
_LOGIT_DETECTION_ROWS = 1024


class ClassScores:
    """A score matrix with its labels. `classes` holds the class of each column."""

    def __init__(
        self,
        rows: Batch,
        classes: list[Any],
        *,
        are_logits: bool = False,
        logit_summary: LogitSummary | None = None,
    ) -> None:
        if logit_summary and classes != list(range(len(classes))):
            raise InputError(
                "labels_not_class_indices",
                "Earlier labels were read as column numbers. Pass labels.",
            )
        self.are_logits, self._logit_summary = are_logits, logit_summary
        self.batch, self.classes = rows, classes
        self.backend, self._xp, self._scores = rows.backend, rows.backend.xp, rows.scores.values

    @classmethod
    def from_inferred_classes(
        cls, rows: Batch, labels: Any, names: list[Any] | None
    ) -> "ClassScores":
        """Map the columns to classes as `evaluate` does. The true labels may be one-hot."""
        column_arguments = rows.scores.name, rows.scores.values.shape[1], labels, names
        if rows.true_labels.values.ndim == 1:
            mapping = infer_class_mapping(rows.true_labels, *column_arguments)
            matrix = cls(rows, mapping.classes)
            if mapping.alternative_mapping is not None:
                mapping.validate_agreement(matrix.count_agreement(mapping), rows.scores.name)
            return matrix
        rows.to_multilabel()  # Validates the label values and the shapes.
        if reason := find_one_hot_error(rows.true_labels):
            raise InputError("not_one_hot", "{reason}", reason=reason)
        return cls(rows, get_column_labels(*column_arguments))

    @classmethod
    def from_sorted_classes(
        cls, rows: Batch, labels: Any, names: list[Any] | None
    ) -> "ClassScores":
        """Map the columns to classes as scikit-learn does: in sorted order, unless named."""
        if rows.scores.values.ndim == 1 or rows.true_labels.values.ndim == 2:
            raise rows.create_shape_error(
                "multiclass input is 1-D labels with a column of scores for each class"
            )
        return cls(rows, infer_sorted_classes(rows.true_labels, rows.scores, labels, names))

    @classmethod
    def from_sorted_labels(cls, rows: Batch, labels: Any, names: list[Any] | None) -> "ClassScores":
        """Map the columns to classes for a function whose scikit-learn version takes no matrix.

        In such a function, `labels` does not define the column order.
        """
        if labels is not None:
            label_list = to_label_list(labels)
            if (labels := infer_classes_from_names(label_list, names, rows.scores.name)) is None:
                validate_sorted_labels(labels := label_list)
        return cls.from_inferred_classes(rows, labels, names)

    @cached_property
    def true_columns(self) -> Array:
        """The column index of each row's true class."""
        true_labels = self.batch.true_labels
        if true_labels.values.ndim == 1:
            return compute_class_indices(true_labels, self.classes)
        return self.backend.map_row_blocks(lambda block: block.argmax(axis=1), true_labels.values)

    def count_agreement(self, mapping: ClassMapping) -> MappingAgreement:
        return mapping.count_agreement(self.batch.true_labels, self.true_columns, self.top_columns)

    def get_positive_column(self, pos_label: Any) -> int:
        """Return the column index of the positive class of a binary task."""
        return self.classes.index(
            resolve_binary_classes(self.batch.true_labels.name, self.classes, pos_label)[1]
        )

    def select_column(self, index: int) -> BinaryScores:
        """Return the one-vs-rest problem of the class in column `index`."""
        scores = self._scores[:, index : index + 1]
        return self.binary_scores._replace(scores=scores, positive_label=index, one_vs_rest=False)

    def compute_margin(self, index: int) -> tuple[ScoreColumn, BinaryScores]:
        """Return column `index` minus the other of two columns, and its binary problem.

        Two logits are defined only up to their difference.
        """
        values = self.backend.map_row_blocks(
            partial(subtract_other_column, column=index), self._scores
        )
        validate_columns(margins := ScoreColumn(self.backend, self.batch.scores.name, values))
        return margins, self.select_column(index)._replace(
            scores=values[:, None], value_range=margins.value_range
        )

    def to_binary(self, index: int) -> BinaryScores:
        """Return the binary problem of column `index`, ranked by probability or else by margin."""
        head = self.batch.scores.with_values(self.backend, self._scores[:_LOGIT_DETECTION_ROWS])
        return (
            self.select_column(index)
            if are_class_probabilities(head)
            else self.compute_margin(index)[1]
        )

    @property
    def binary_scores(self) -> BinaryScores:
        return self.batch.to_one_vs_rest(self.true_columns)

    @property
    def class_order(self) -> list[int]:
        """The column indices, ordered by class label."""
        return sorted(
            range(len(self.classes)), key=lambda index: _get_sort_key(self.classes[index])
        )

    @cached_property
    def top_columns(self) -> Array:
        """The argmax of each row. A tie goes to the first column."""
        return self._get_order_field(RowField.TOP_CLASS).astype(self.true_columns.dtype, copy=False)

    def is_in_top_k(self, k: int, *, last_wins: bool = False) -> Array:
        """Return whether each row's true class is among its `k` highest scores.

        A tie goes to the first column, or to the last with `last_wins`.
        """
        if last_wins:
            return self._reduce_rows(last_wins=True).classes_ahead < k
        return self._get_order_field(RowField.TRUE_CLASS_RANK) < k

    def compute_squared_errors(self) -> Array:
        """Return each row's squared distance from its one-hot label."""
        true_probabilities = self.true_probabilities
        squares = (
            self.softmax.sums_of_squares if self.are_logits else self._reductions.sum_of_squares
        )
        return (
            self._xp.maximum(squares - true_probabilities * true_probabilities, 0)
            + (1 - true_probabilities) ** 2
        )

    @property
    def true_probabilities(self) -> Array:
        return self.softmax.true_probabilities if self.are_logits else self._reductions.true_score

    @property
    def top_probabilities(self) -> Array:
        return self.softmax.top_probabilities if self.are_logits else self._reductions.top_score

    @cached_property
    def softmax(self) -> Softmax:
        """The softmax of the scores, which must be logits."""
        return Softmax(self._xp, self._logit_summary or self._reductions)

    @cached_property
    def _reductions(self) -> RowReductions:
        return self._reduce_rows(last_wins=False)

    def _get_order_field(self, field: RowField) -> Array:
        """Return a reduction that depends only on the order of a row's scores."""
        return (
            self._logit_summary.fields[field]
            if self._logit_summary
            else field.get_array(self._reductions)
        )

    def _reduce_rows(self, *, last_wins: bool) -> RowReductions:
        rows = ClassScoreRows(
            self._scores[:, :, None], self.true_columns[:, None], None, self.are_logits, last_wins
        )
        return self.backend.reduce_rows(rows, with_sums=True)


def validate_sorted_labels(labels: Any) -> None:
    if labels is not None and (label_list := to_label_list(labels)) != sorted(label_list):
        raise InputError(
            "unsorted_labels", "labels must be in sorted order, like the columns of y_score."
        )


def find_row_sum_error(
    scores: ScoreColumn, tolerance: float = ROW_SUM_TOLERANCE, *, first_row: int = 0
) -> str | None:
    """Describe the first row whose sum differs from 1 by more than `tolerance`, if any."""
    sums = scores.backend.reduce_rows(
        ClassScoreRows(scores.values[:, :, None]), with_sums=True
    ).score_sum
    is_invalid = ~(abs(sums - 1) <= tolerance * (1 + 1e-6))  # 0.33 three times is within 1%.
    if not is_invalid.any():
        return None
    row = int(is_invalid.argmax())
    return Message(
        "invalid_row_sum",
        "row {row} of {argument} sums to {total:.6g}",
        row=first_row + row,
        argument=scores.name,
        total=float(sums[row]),
    )


def are_class_probabilities(scores: ScoreColumn) -> bool:
    return scores.are_probabilities and find_row_sum_error(scores) is None


@np.errstate(over="ignore")
def subtract_other_column(scores: Array, column: int) -> Array:
    """Return `column` minus the other of two columns, in float64."""
    return scores[:, column].astype(np.float64, copy=False) - scores[:, 1 - column]


def find_one_hot_error(true_labels: EncodedLabels, first_row: int = 0) -> str | None:
    """Describe the first row of a label matrix that is not one-hot, if any."""
    is_invalid = (
        true_labels.backend.map_row_blocks(lambda block: block.sum(axis=1), true_labels.values) != 1
    )
    if not is_invalid.any():
        return None
    row = first_row + int(is_invalid.argmax())
    return Message(
        "not_one_hot",
        "{argument} must be one-hot, but has no single class at row {row}.",
        argument=true_labels.name,
        row=row,
    )


def _get_sort_key(label: Any) -> tuple[bool, Any]:
    return isinstance(label, str), label
