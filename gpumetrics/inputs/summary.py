"""The mergeable summary of an input, and the options with which its task is inferred."""

import math
import numbers
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, Self, get_args

from gpumetrics.backends.protocol import HostArray
from gpumetrics.backends.value_range import is_float
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import MIN_TOTAL_WEIGHT, Batch
from gpumetrics.inputs.class_mapping import validate_classes_listed
from gpumetrics.inputs.class_scores import find_one_hot_error, find_row_sum_error
from gpumetrics.inputs.columns import PROBABILITY_TOLERANCE, apply_weight_scale
from gpumetrics.inputs.labels import EncodedLabels, ObservedClasses, to_label_array
from gpumetrics.inputs.logits import RowField
from gpumetrics.inputs.options import to_python_scalar, validate_choice

type TaskName = Literal["binary", "multiclass", "multilabel"]
type LabelFormat = Literal["numbers", "text", "bytes", "a matrix"]
type MetricNeeds = Literal["default", "decisions", "ranking", "other"]
"""The input that all the requested metrics are computed from, or "default" if none was named."""

# Placeholder reasons, never shown: for a check that was skipped, and one that a later row may fail.
_NOT_CHECKED, _FAILS_LATER = "the rows were not inspected", "a later row fails the check"


class DroppedLabel(NamedTuple):
    """An `ignore_index` of any type, whose rows the caller has already removed."""

    label: Any


class TaskOptions(NamedTuple):
    """The caller's options that affect how the rows are interpreted."""

    threshold: float | tuple[float, ...] | None  # one, or one for each label
    pos_label: Any
    labels: list[Any] | None
    task: TaskName | None
    label_set: frozenset[Any]
    is_class_symmetric: bool = False  # whether no metric depends on which class is positive
    has_queries: bool = False
    from_logits: bool = False
    ignore_index: int | None = None
    ignored_class: Any = None  # excluded from averages, even if it is predicted
    class_axis: int | None = None
    matrix_elements_are_rows: bool = (
        False  # an earlier batch showed that 2-D labels are not multilabel
    )
    # The row reductions that the metrics need of class logits, or None if they need the matrix.
    logit_fields: tuple[RowField, ...] | None = None
    metric_needs: MetricNeeds = "other"

    @property
    def allows_more_classes(self) -> bool:
        """Whether no option or metric implies that two true classes are all the classes."""
        binary_options = self.task, self.threshold, self.pos_label, self.labels
        has_no_option = all(option is None for option in binary_options) and not self.has_queries
        return has_no_option and self.metric_needs in ("default", "decisions")

    @property
    def may_be_grades(self) -> bool:
        implies_classes = self.pos_label is not None or self.labels or self.task == "multiclass"
        return self.has_queries and not implies_classes

    def with_tensor_options(self, from_logits: Any, ignore_index: Any, class_axis: Any) -> Self:
        """Validate the options for tensor input, and return a copy that has them."""
        validate_choice("from_logits", from_logits, (False, True))
        ignored_class = to_python_scalar(ignore_index)
        if isinstance(ignore_index, DroppedLabel):
            ignore_index, ignored_class = None, ignore_index.label
        ignore_index, class_axis = to_python_scalar(ignore_index), to_python_scalar(class_axis)
        for name, value in (("ignore_index", ignore_index), ("class_axis", class_axis)):
            if not isinstance(value, numbers.Integral | None):
                raise InputError(
                    "not_an_integer",
                    "{argument} must be a whole number, not {value}.",
                    argument=name,
                    value=repr(value),
                )
        if ignore_index in self.label_set - {None}:
            raise InputError(
                "ignored_label_is_listed",
                "labels lists {label}, which is the {@ignore_index}.",
                label=ignore_index,
            )
        return self._replace(
            from_logits=bool(from_logits),
            ignored_class=ignored_class,
            ignore_index=ignore_index,
            class_axis=class_axis,
        )

    @classmethod
    def from_arguments(
        cls, threshold: Any, pos_label: Any, labels: Any, task: TaskName | None
    ) -> Self:
        validate_choice("task", task, [*get_args(TaskName.__value__), None])
        threshold = parse_threshold(threshold)
        listed_labels = None if labels is None else to_label_array(labels).tolist()
        return cls(
            threshold,
            to_python_scalar(pos_label),
            listed_labels,
            task,
            frozenset(listed_labels or ()),
        )


def parse_threshold(threshold: Any) -> float | tuple[float, ...] | None:
    if (threshold := to_python_scalar(threshold)) is None:
        return None
    is_list = isinstance(threshold, list | tuple) or getattr(threshold, "ndim", 0) == 1
    thresholds = tuple(map(to_python_scalar, threshold)) if is_list else (threshold,)
    if not thresholds or not all(
        isinstance(value, numbers.Real) and not math.isnan(value) for value in thresholds
    ):
        raise InputError(
            "invalid_threshold",
            "{@threshold} must be a number, or one for each label, not {value}.",
            value=repr(threshold),
        )
    return thresholds if is_list else thresholds[0]


class InputSummary(NamedTuple):
    """The properties of the rows that determine their task. Summaries of batches can be merged."""

    # Equal in all batches.
    label_format: LabelFormat
    label_column_names: list[Any] | None
    has_text_predictions: bool  # whether the predictions are text
    column_count: int
    score_column_names: list[Any] | None  # of the score columns
    # Taken from the first batch.
    name: str  # of the argument that holds the predictions
    categories: list[Any] | None
    weight_half_exponent: int
    # Updated by each batch. Every field is monotonic.
    row_count: int
    classes: frozenset[Any]  # the true classes, or `labels`; empty for a label matrix
    min_score: float
    max_score: float
    is_integral: bool
    row_sum_error: str | None  # describes a row of scores that does not sum to 1
    one_hot_error: str | None  # describes a row of a label matrix that is not one-hot
    is_weighted: bool
    has_integer_weights: bool
    has_positive_weight: bool
    has_float_scores: bool
    has_logit_summary: bool  # whether some rows were irreversibly reduced as logits
    may_be_probabilities: bool  # whether the values lie in [0, 1] despite `from_logits`

    @classmethod
    def from_batch(cls, batch: Batch, options: TaskOptions, first_row: int = 0) -> Self:
        true_labels, scores, weights = batch.true_labels, batch.scores, batch.weights
        is_matrix, has_text = true_labels.values.ndim == 2, scores.dictionary is not None
        column_count = scores.values.size // len(scores.values)
        classes = frozenset(() if is_matrix else true_labels.classes)
        if not is_matrix and options.labels is not None:
            validate_classes_listed(true_labels, options.labels, classes := options.label_set)

        # These two checks take a pass each, so they run only if they can affect the task.
        row_sum_error: str | None = _NOT_CHECKED
        one_hot_error: str | None = _NOT_CHECKED
        has_logit_summary, may_sum_to_one = (
            batch.logit_summary is not None,
            options.task != "multilabel",
        )
        if batch.logit_summary is not None:
            is_in_range = batch.logit_summary.are_probabilities
            row_sum_error = None if is_in_range else row_sum_error
        else:
            is_in_range = not has_text and scores.are_probabilities
            if column_count > 1 and may_sum_to_one and batch.valid_mask is None and is_in_range:
                row_sum_error = find_row_sum_error(scores, first_row=first_row)
        may_be_single_label = (
            row_sum_error is None or options.from_logits or options.task is not None
        )
        if is_matrix and may_be_single_label and options.task != "multilabel":
            one_hot_error = find_one_hot_error(true_labels, first_row)
        has_negligible_weights = (
            weights and not weights.half_exponent and weights.value_range.maximum < MIN_TOTAL_WEIGHT
        )
        return cls(
            label_format=_get_label_format(true_labels),
            label_column_names=batch.label_column_names if is_matrix else None,
            has_text_predictions=has_text,
            column_count=column_count,
            score_column_names=batch.score_column_names if column_count > 1 else None,
            name=scores.name,
            categories=true_labels.categories,
            weight_half_exponent=0 if weights is None else weights.half_exponent,
            row_count=len(true_labels.values),
            classes=classes,
            min_score=0 if has_text else scores.value_range.minimum,
            max_score=0 if has_text else scores.value_range.maximum,
            is_integral=has_text or (scores.value_range.is_integral and not has_logit_summary),
            row_sum_error=row_sum_error,
            one_hot_error=one_hot_error,
            is_weighted=weights is not None,
            has_integer_weights=weights is None or weights.are_counts,
            has_positive_weight=not has_negligible_weights,
            has_float_scores=is_float(scores.dtype),
            has_logit_summary=has_logit_summary,
            may_be_probabilities=options.from_logits and is_in_range,
        )

    def merge_with(self, later: "InputSummary") -> "InputSummary":
        if self._invariants != later._invariants:
            for (name, old), (_, new) in zip(
                self._describe_invariants(), later._describe_invariants(), strict=True
            ):
                if old != new:
                    raise InputError(
                        "inconsistent_batches",
                        "The batches differ in their {argument}: first {first}, then {later}.",
                        argument=name,
                        first=str(old),
                        later=str(new),
                    )
        has_no_new_class = later.classes is self.classes or later.classes <= self.classes
        return self._replace(
            row_count=self.row_count + later.row_count,
            classes=self.classes if has_no_new_class else self.classes | later.classes,
            min_score=min(self.min_score, later.min_score),
            max_score=max(self.max_score, later.max_score),
            is_integral=self.is_integral and later.is_integral,
            row_sum_error=self.row_sum_error or later.row_sum_error,
            one_hot_error=self.one_hot_error or later.one_hot_error,
            is_weighted=self.is_weighted or later.is_weighted,
            has_integer_weights=self.has_integer_weights and later.has_integer_weights,
            has_positive_weight=self.has_positive_weight or later.has_positive_weight,
            has_float_scores=self.has_float_scores or later.has_float_scores,
            has_logit_summary=self.has_logit_summary or later.has_logit_summary,
            may_be_probabilities=self.may_be_probabilities and later.may_be_probabilities,
        )

    def iterate_continuations(self) -> Iterator["InputSummary"]:
        """Yield this summary, and each variant with another task that more rows could produce."""
        integral_options = (
            [False] if self.column_count == 1 else dict.fromkeys([self.is_integral, False])
        )
        row_sum_errors = dict.fromkeys([self.row_sum_error, self.row_sum_error or _FAILS_LATER])
        one_hot_errors = dict.fromkeys([self.one_hot_error, self.one_hot_error or _FAILS_LATER])
        for is_integral, row_sum_error, one_hot_error in product(
            integral_options, row_sum_errors, one_hot_errors
        ):
            later = self._replace(
                is_integral=is_integral, row_sum_error=row_sum_error, one_hot_error=one_hot_error
            )
            if self.may_be_probabilities:  # Later rows may confirm this, or refute it.
                yield later._replace(row_count=self.row_count + 1, min_score=0, max_score=1)
            yield later._replace(may_be_probabilities=False)

    def as_logits(self) -> "InputSummary":
        """Return a copy without the properties that indicate labels or probabilities."""
        return self._replace(is_integral=False, row_sum_error=_NOT_CHECKED)

    @property
    def has_text_labels(self) -> bool:
        return self.label_format in ("text", "bytes")

    @property
    def true_classes(self) -> ObservedClasses:
        return ObservedClasses("y_true", sorted(self.classes), self.categories)

    @property
    def may_be_labels(self) -> bool:
        """Whether the predictions are one column of integer values or of text."""
        return self.column_count == 1 and self.is_integral

    @property
    def is_in_unit_interval(self) -> bool:
        """Whether each score could be a probability."""
        return (
            self.min_score >= -PROBABILITY_TOLERANCE and self.max_score <= 1 + PROBABILITY_TOLERANCE
        )

    @property
    def range_description(self) -> str:
        return f"the scores run from {self.min_score:.4g} to {self.max_score:.4g}"

    @property
    def class_probability_error(self) -> str | None:
        return self.row_sum_error if self.is_in_unit_interval else self.range_description

    def validate_total_weight(self) -> None:
        if not self.has_positive_weight:
            raise InputError(
                "zero_weights",
                "{@sample_weight} is zero, or under {minimum:g}, in every row.",
                minimum=MIN_TOTAL_WEIGHT,
            )

    def unscale_counts(self, weighted_counts: HostArray) -> HostArray:
        """Convert sums of scaled weights to sums of the original weights."""
        unscaled_counts: HostArray = apply_weight_scale(
            weighted_counts, self.weight_half_exponent, self.has_integer_weights
        )
        return unscaled_counts

    @property
    def _invariants(self) -> tuple[Any, ...]:
        return (
            self.label_format,
            self.label_column_names,
            self.has_text_predictions,
            self.column_count,
            self.score_column_names,
        )

    def _describe_invariants(self) -> list[tuple[str, Any]]:
        column = "text" if self.has_text_predictions else "one column"
        predictions = f"{self.column_count:,} columns" if self.column_count > 1 else column
        names = [("columns", self.score_column_names), ("columns", self.label_column_names)]
        return [("y_true", self.label_format), (self.name, predictions), *names]


def _get_label_format(true_labels: EncodedLabels) -> LabelFormat:
    if true_labels.values.ndim == 2:
        return "a matrix"
    if true_labels.dictionary is None:
        return "numbers"
    return "bytes" if true_labels.dictionary.dtype.kind == "S" else "text"
