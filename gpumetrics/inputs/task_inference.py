"""Inference of the task from an `InputSummary`. Every executor calls `infer_task`."""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_mapping import (
    ClassMapping,
    get_column_labels,
    infer_class_mapping,
    validate_classes_listed,
)
from gpumetrics.inputs.encoding import to_exact_array
from gpumetrics.inputs.labels import (
    HasClasses,
    UnknownPositiveError,
    find_known_pair,
    has_text_classes,
    resolve_binary_classes,
    validate_binary_classes,
    validate_no_padding_for_labels,
    validate_no_padding_for_scores,
)
from gpumetrics.inputs.prediction_format import (
    PairCounter,
    are_non_logits,
    describe_logit_ambiguity,
    is_multiclass_sample,
    validate_label_encoding,
)
from gpumetrics.inputs.summary import InputSummary, TaskName, TaskOptions
from gpumetrics.messages import Message
from gpumetrics.utils.formatting import format_list

_LABELS_REASON = "the predictions are labels, not scores"
_MULTICLASS_REMEDY = Message(
    "predicted_multiclass_labels",
    "For predicted labels of more classes, {remedy}",
    remedy=Message("remedy.select_multiclass", "pass task='multiclass'"),
)
_SCORES_REMEDY = Message("remedy.pass_threshold", "For scores, pass {@threshold}")
_SCORES_OR_LABELS_REMEDY = Message(
    "remedy.pass_threshold_or_task",
    "{scores}. {labels}",
    scores=_SCORES_REMEDY,
    labels=_MULTICLASS_REMEDY,
)
_LOGITS_REMEDY = Message(
    "remedy.pass_from_logits",
    "For logits, pass {@from_logits}. For other scores, pass {@threshold}",
)
_SINGLE_COLUMN_REMEDY = Message(
    "remedy.pass_single_column", "Pass the one column that it is meant for"
)


class PredictionFormat(enum.Enum):
    """The format of the predictions."""

    SCORES = enum.auto()
    LABELS = enum.auto()
    TWO_PROBABILITIES = enum.auto()  # The score is the positive class's column.
    TWO_LOGITS = enum.auto()  # The score is that column minus the other.


class Task(NamedTuple):
    """The interpretation of the labels and the predictions."""

    kind: TaskName
    prediction_format: PredictionFormat
    classes: list[Any]  # for a binary task, the negative and then the positive class
    class_mapping: ClassMapping | None = None  # if each class has a score column
    threshold: float | tuple[float, ...] = 0.5
    # The reason that the predictions cannot supply each of these, or None if they can.
    no_scores_reason: str | None = None
    no_probabilities_reason: str | None = None
    no_decisions_reason: str | None = None
    from_logits: bool = False  # Thresholds are then still probabilities.

    def find_threshold_error(self, threshold: float | tuple[float, ...]) -> str | None:
        """Return the reason that `threshold` cannot be applied, or None if it can."""
        if self.prediction_format is PredictionFormat.LABELS:
            return _LABELS_REASON
        if self.from_logits and not all(0 < value < 1 for value in np.ravel(threshold)):
            return Message(
                "threshold_not_probability",
                "with {@from_logits} a threshold is a probability, between 0 and 1",
            )
        if (
            not self.from_logits
            and self.prediction_format is PredictionFormat.TWO_LOGITS
            and not isinstance(threshold, tuple)
            and 0 < threshold <= 1
        ):
            return Message(
                "ambiguous_threshold",
                "its two columns are not probabilities, so {threshold:g} could be a probability, "
                "one column's score or their difference. {remedy}",
                threshold=threshold,
                remedy=_SINGLE_COLUMN_REMEDY,
            )
        return "the task is multiclass" if self.kind == "multiclass" else None

    @property
    def positive_column(self) -> int:
        """The column index of the positive class, for a binary task with two score columns."""
        assert self.class_mapping is not None
        return self.class_mapping.classes.index(self.classes[1])

    @property
    def effective_threshold(self) -> float | tuple[float, ...] | None:
        """The threshold that converts scores to decisions, or None if there is none."""
        is_used = (
            self.kind != "multiclass" and self.prediction_format is not PredictionFormat.LABELS
        )
        return self.threshold if is_used and not self.no_decisions_reason else None

    @property
    def statistics_key(self) -> Hashable:
        """A key that is equal for tasks that give the same statistics for any batch."""
        return (
            self.kind,
            self.prediction_format is PredictionFormat.TWO_LOGITS,
            self.threshold,
            self.from_logits,
        )


def infer_task(
    summary: InputSummary,
    options: TaskOptions,
    find_predicted_classes: Callable[[], HasClasses] | None = None,
    count_pairs: PairCounter | None = None,
) -> Task:
    """Return the task of the rows that `summary` describes.

    `predicted` returns the distinct predictions, and `count_pairs` their contingency table with the
    true labels. Both are needed only if the predictions may be labels.
    """
    count_pairs = count_pairs and functools.cache(count_pairs)
    if options.from_logits and are_non_logits(summary, options, count_pairs):
        options = options._replace(from_logits=False)
    if not options.from_logits:
        return _infer_validated_task(summary, options, find_predicted_classes, count_pairs)
    task = _infer_validated_task(summary.as_logits(), options, None, None)
    if not (
        ambiguity := describe_logit_ambiguity(summary, is_softmax=task.class_mapping is not None)
    ):
        return task
    if options.metric_needs != "ranking":
        raise InputError("ambiguous_logits", "{reason}.", reason=ambiguity)
    # A sigmoid preserves the order of the scores, so both interpretations give the same ranking.
    return task._replace(no_probabilities_reason=ambiguity, no_decisions_reason=ambiguity)


def _infer_validated_task(
    summary: InputSummary,
    options: TaskOptions,
    predicted: Callable[[], HasClasses] | None,
    count_pairs: PairCounter | None,
) -> Task:
    try:
        if is_matrix := summary.column_count > 1:
            task = _infer_matrix_task(summary, options)
        else:
            task = _infer_column_task(summary, options, predicted, count_pairs)
    except UnknownPositiveError as error:
        # `pos_label` is not required if no metric depends on it.
        are_labels = (
            summary.may_be_labels and predicted and set(predicted().classes) <= summary.classes
        )
        if not (options.is_class_symmetric and (is_matrix or are_labels)):
            if _may_be_class_indices(summary, options) and not are_labels:
                raise UnknownPositiveError(
                    "unknown_positive",
                    "{cause} {remedy}.",
                    cause=error.message,
                    remedy=_MULTICLASS_REMEDY,
                ) from None
            raise
        return _infer_validated_task(
            summary, options._replace(task="multiclass"), predicted, count_pairs
        )
    if options.from_logits:
        threshold = 0.5 if options.threshold is None else options.threshold
        task = Task(*task[:4], threshold, from_logits=True)
        if task.kind != "multiclass" and (reason := task.find_threshold_error(threshold)):
            raise InputError(
                "threshold_not_applicable",
                "{@threshold} does not apply to {argument}: {reason}.",
                argument=summary.name,
                reason=reason,
            )
    if options.task not in (None, task.kind):
        remedy = " Pass one column of scores, or two." * (options.task == "binary")
        raise InputError(
            "task_mismatch",
            "task={task!r} does not fit {@y_true} and {argument}, which are {kind}.{remedy}",
            task=options.task,
            argument=summary.name,
            kind=task.kind,
            remedy=remedy,
        )
    if options.pos_label is not None and task.kind != "binary":
        raise InputError(
            "pos_label_not_applicable",
            "{@pos_label} applies to binary input, and {argument} is {kind}.",
            argument=summary.name,
            kind=task.kind,
        )
    if options.threshold is not None and task.kind == "multiclass":
        raise InputError(
            "threshold_not_applicable",
            "{@threshold} does not apply to {argument}, which is multiclass.",
            argument=summary.name,
        )
    if isinstance(thresholds := options.threshold, tuple):
        if task.kind != "multilabel":
            raise InputError(
                "threshold_list_not_applicable",
                "{@threshold} is a list, one for each label, but {argument} is binary.",
                argument=summary.name,
            )
        if len(thresholds) != summary.column_count:
            raise InputError(
                "threshold_count_mismatch",
                "{@threshold} lists {threshold_count:,}, but {argument} has {label_count:,} "
                "labels.",
                threshold_count=len(thresholds),
                argument=summary.name,
                label_count=summary.column_count,
            )
    return task


def infer_score_columns(summary: InputSummary, options: TaskOptions) -> ClassMapping | None:
    """Return the class of each score column, or None unless labels are 1-D and scores 2-D."""
    if summary.column_count == 1 or summary.label_format == "a matrix":
        return None
    return infer_class_mapping(
        summary.true_classes,
        summary.name,
        summary.column_count,
        options.labels,
        summary.score_column_names,
    )


def validate_predicted_labels(
    summary: InputSummary, options: TaskOptions, predicted: HasClasses
) -> None:
    """Raise for predicted labels that cannot be classes, in time linear in their count."""
    if summary.has_text_labels != has_text_classes(predicted):
        raise InputError(
            "label_type_mismatch",
            "{@y_true} and {argument} ({classes}) must both be text, or both be numbers. For the "
            "scores of one of two classes, say which with {@pos_label}.",
            argument=predicted.name,
            classes=format_list(predicted.classes),
        )
    if options.labels is not None:
        validate_classes_listed(predicted, options.labels, options.label_set)


def _infer_column_task(
    summary: InputSummary,
    options: TaskOptions,
    predicted: Callable[[], HasClasses] | None,
    count_pairs: PairCounter | None,
) -> Task:
    classes = options.labels or summary.true_classes.classes
    if (
        options.labels is None
        and not summary.has_text_predictions
        and (len(classes) <= 2 or not summary.is_integral)
    ):
        validate_no_padding_for_scores(summary.true_classes, 2)
    if options.task == "binary":
        validate_binary_classes(summary.true_classes)
    is_binary = len(classes) <= 2 and options.task != "multiclass"
    if is_binary and count_pairs and is_multiclass_sample(summary, options, count_pairs):
        is_binary = False
    elif is_binary and not summary.has_text_predictions:
        extremes = {summary.min_score, summary.max_score}
        has_known_positive = options.pos_label is not None or extremes == {-1, 1}
        # With one true class, the predictions may reveal the other class.
        reveals_other_class = has_known_positive and len(classes) == 1 and classes[0] in extremes
        classes = resolve_binary_classes("y_true", classes, options.pos_label)
        fit_labels = summary.is_integral and (extremes <= set(classes) or reveals_other_class)
        if not (fit_labels and predicted and len(predicted().classes) <= 2):
            return _create_score_task("binary", classes, summary, options)
    elif not summary.is_integral and len(classes) <= 2:
        raise InputError(
            "missing_class_columns",
            "With task='multiclass', {argument} needs a column for each class.",
            argument=summary.name,
        )
    elif not summary.is_integral:
        raise InputError(
            "too_many_classes",
            "{argument} is one column of scores, which fits two classes, but {label_argument} has "
            "{class_count:,}: {classes}. Is one of them an invalid label? {remedy}.",
            argument=summary.name,
            label_argument="labels" if options.labels else "y_true",
            class_count=len(classes),
            classes=format_list(classes),
            remedy=Message("remedy.pass_class_columns", "Otherwise pass a column for each class"),
        )
    assert predicted is not None
    return _infer_label_task(summary, options, predicted(), count_pairs, is_binary)


def _infer_label_task(
    summary: InputSummary,
    options: TaskOptions,
    predicted: HasClasses,
    count_pairs: PairCounter | None,
    is_binary: bool,
) -> Task:
    validate_predicted_labels(summary, options, predicted)
    if (classes := options.labels) is None:
        validate_no_padding_for_labels(true_labels := summary.true_classes, predicted)
        classes = _merge_classes(true_labels.classes, predicted.classes)
        if count_pairs is not None:
            validate_label_encoding(true_labels, predicted, summary.row_count, count_pairs)
    if not is_binary or (len(classes) > 2 and _is_multiclass_text(summary, options)):
        return Task("multiclass", PredictionFormat.LABELS, classes)._replace(
            no_scores_reason=_LABELS_REASON, no_probabilities_reason=_LABELS_REASON
        )
    if len(classes) > 2:
        raise InputError(
            "unexpected_predicted_class",
            "{@y_true} has the classes {true_classes}, but {argument} has {predicted_classes}. "
            "{remedy}.",
            true_classes=format_list(summary.true_classes.classes),
            argument=predicted.name,
            predicted_classes=format_list(predicted.classes),
            remedy=Message(
                "remedy.accept_predicted_classes", "If all are classes, pass task='multiclass'"
            ),
        )
    return _create_label_task(
        "binary", resolve_binary_classes("y_true", classes, options.pos_label)
    )


def _is_multiclass_text(summary: InputSummary, options: TaskOptions) -> bool:
    """Return whether a third predicted label makes the task multiclass.

    It does, unless that would change the metrics of a binary task.
    """
    is_symmetric = (
        options.is_class_symmetric or find_known_pair(summary.true_classes.classes) is None
    )
    return options.allows_more_classes and is_symmetric


def _may_be_class_indices(summary: InputSummary, options: TaskOptions) -> bool:
    is_numeric = summary.label_format == "numbers" and not summary.has_text_predictions
    return summary.may_be_labels and is_numeric and summary.min_score >= 0 and options.task is None


def _infer_matrix_task(summary: InputSummary, options: TaskOptions) -> Task:
    not_probabilities = summary.class_probability_error
    column_arguments = (
        summary.name,
        summary.column_count,
        options.labels,
        summary.score_column_names,
    )
    if (columns := infer_score_columns(summary, options)) is None:
        if options.from_logits and options.task is None and not summary.one_hot_error:
            raise InputError(
                "ambiguous_one_hot_logits",
                "Each row of {@y_true} has exactly one 1. For a softmax over the columns, pass "
                "task='multiclass'. For a sigmoid of each, pass task='multilabel'.",
            )
        is_single_label = not (not_probabilities or summary.one_hot_error)
        if options.task == "multilabel" or (options.task is None and not is_single_label):
            if summary.is_integral and summary.is_in_unit_interval:
                return _create_label_task("multilabel", get_column_labels(*column_arguments))
            return _create_score_task(
                "multilabel", get_column_labels(*column_arguments), summary, options
            )
        if summary.one_hot_error:
            raise InputError("not_one_hot", "{reason}", reason=summary.one_hot_error)
        columns = ClassMapping(get_column_labels(*column_arguments))

    logits_reason = not_probabilities and Message(
        "not_class_probabilities",
        "{reason}, so these are not probabilities; pass {@from_logits}",
        reason=not_probabilities,
    )
    if summary.column_count > 2 or options.task == "multiclass":
        return Task("multiclass", PredictionFormat.SCORES, columns.classes, columns)._replace(
            no_scores_reason=logits_reason, no_probabilities_reason=logits_reason
        )
    classes = resolve_binary_classes("y_true", columns.classes, options.pos_label)
    if not logits_reason:
        task = _create_score_task("binary", classes, summary, options)
        return task._replace(
            prediction_format=PredictionFormat.TWO_PROBABILITIES, class_mapping=columns
        )
    task = Task("binary", PredictionFormat.TWO_LOGITS, classes, columns, options.threshold or 0.0)
    if not options.from_logits and (reason := task.find_threshold_error(task.threshold)):
        raise InputError(
            "threshold_not_applicable",
            "{@threshold} does not apply to {argument}: {reason}.",
            argument=summary.name,
            reason=reason,
        )
    return task._replace(no_probabilities_reason=logits_reason)


def _create_score_task(
    kind: TaskName, classes: list[Any], summary: InputSummary, options: TaskOptions
) -> Task:
    task = Task(kind, PredictionFormat.SCORES, classes)
    if options.threshold is not None:
        task = task._replace(threshold=options.threshold)
    if summary.is_in_unit_interval:
        return task
    if _may_be_class_indices(summary, options):
        remedy = _SCORES_OR_LABELS_REMEDY
    elif summary.is_integral and summary.min_score >= 0:
        remedy = _SCORES_REMEDY
    else:
        remedy = _LOGITS_REMEDY
    score_range = summary.range_description
    no_threshold_reason = Message(
        "no_default_threshold",
        "{score_range}, so the threshold has no default. {remedy}",
        score_range=score_range,
        remedy=remedy,
    )
    return task._replace(
        no_probabilities_reason=f"{score_range}, so they are not probabilities",
        no_decisions_reason=no_threshold_reason if options.threshold is None else None,
    )


def _create_label_task(kind: TaskName, classes: list[Any]) -> Task:
    """Return the task of predicted labels, which rank as 1 if positive and otherwise as 0."""
    not_probabilities = "the predictions are labels, not probabilities"
    return Task(kind, PredictionFormat.LABELS, classes)._replace(
        no_probabilities_reason=not_probabilities
    )


def _merge_classes(true_classes: list[Any], predicted_classes: list[Any]) -> list[Any]:
    """Return the sorted union of the classes in one dtype, which is bool if `true_classes` are."""
    union = np.unique(to_exact_array([*true_classes, *predicted_classes]))
    are_bools = isinstance(true_classes[0], bool) and set(union.tolist()) <= {0, 1}
    return list((union.astype(bool) if are_bools else union).tolist())
