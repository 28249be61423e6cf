"""Heuristics that detect what the predictions hold, from their contingency table or range.

They detect three cases: predicted labels that encode the true classes differently; a sample of a
multiclass task with at most two true classes, which resembles integer scores of a binary task; and
labels or probabilities that were passed with `from_logits=True`.
"""

import math
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_mapping import MappingAgreement
from gpumetrics.inputs.labels import HasClasses, canonicalize_label, has_text_classes
from gpumetrics.inputs.summary import InputSummary, TaskOptions
from gpumetrics.messages import Message
from gpumetrics.utils.formatting import format_list

# With fewer rows, a weak model of many classes may predict no true class by chance.
_MIN_ROWS_FOR_DISJOINT_CLASSES = 30
_MIN_ROWS_FOR_MAPPING = 3
_DISTINCT_CLASSES_REMEDY = Message(
    "distinct_classes",
    "If they are all distinct classes, {remedy}.",
    remedy=Message("remedy.list_distinct_classes", "list them in labels"),
)
_DISABLE_LOGITS_REMEDY = Message("remedy.disable_from_logits", "Pass from_logits=False")

# Two validation batches, such as those of a sanity check before training.
SMALL_SAMPLE_ROWS = 256
_MAX_CLASS_INDEX = (1 << 20) - 1
# The default metrics apply to either interpretation, so a larger input is not worth an extra pass.
_MAX_ROWS_WITH_DEFAULT_METRICS = 1 << 16
# Larger predictions count as class indices only if they repeat, as an untrained model's do.
_MAX_SMALL_CLASS_INDEX, _MIN_ROWS_PER_PREDICTED_CLASS = 31, 4
# Either of these shows that the predictions rank the two true classes.
_MIN_SCORE_AUC, _MIN_SCORE_Z = 0.65, 2.5

# This many logits lie within [0, 1] only if they are nearly constant, as an untrained model's are.
_MIN_PROBABILITY_COUNT = 20
# Probabilities span this much of [0, 1], or come this close to an end, relative to their range.
_MIN_PROBABILITY_RANGE, _MAX_RELATIVE_GAP = 0.5, 0.02


class ContingencyTable(Protocol):
    """A sparse contingency table in host memory. A pair of labels may have several entries."""

    @property
    def true_labels(self) -> HostArray: ...

    @property
    def predicted_labels(self) -> HostArray: ...

    @property
    def row_counts(self) -> HostArray:
        """The number of rows with a nonzero weight in each entry."""


type PairCounter = Callable[[], ContingencyTable]
"""Counting takes a pass over the rows, so a rule calls this only after its cheap conditions."""


type LabelMapping = dict[Any, Any]
"""The true class that each predicted label may stand for."""


def validate_label_encoding(
    true_labels: HasClasses, predicted: HasClasses, row_count: int, count_pairs: PairCounter
) -> None:
    """Raise if the predictions fit `true_labels` only after their labels are remapped."""
    true_set, predicted_set = set(true_labels.classes), set(predicted.classes)
    if predicted_set <= true_set:
        return
    pairs = None
    for mapping in _generate_mappings(true_labels, predicted.classes):
        pairs = pairs or count_pairs()
        if _fits_better(mapping, pairs):
            changes = [f"{old!r} as {new!r}" for old, new in mapping.items() if old != new]
            raise InputError(
                "label_encoding_mismatch",
                "{description}. The predictions fit better with {changes}. Convert them to the "
                "labels of {@y_true}. {remedy}",
                description=_describe_classes(true_labels, predicted),
                changes=format_list(changes, 5, str),
                remedy=_DISTINCT_CLASSES_REMEDY,
            )
    # An untrained model predicts arbitrary class indices, but not arbitrary text.
    is_comparable = has_text_classes(true_labels) or len(true_set) == len(predicted_set) > 2
    has_enough_rows = row_count >= _MIN_ROWS_FOR_DISJOINT_CLASSES or (
        has_text_classes(true_labels) and 1 < len(true_set) == len(predicted_set) < row_count
    )
    if true_set.isdisjoint(predicted_set) and is_comparable and has_enough_rows:
        raise InputError(
            "disjoint_classes",
            "{description}, so no prediction can be correct. Convert the predictions to the "
            "labels of {@y_true}. {remedy}",
            description=_describe_classes(true_labels, predicted),
            remedy=_DISTINCT_CLASSES_REMEDY,
        )


def _describe_classes(true_labels: HasClasses, predicted: HasClasses) -> Message:
    return Message(
        "observed_classes",
        "{@y_true} has the classes {true_classes}, but {argument} has {predicted_classes}",
        true_classes=format_list(true_labels.classes),
        argument=predicted.name,
        predicted_classes=format_list(predicted.classes),
    )


def _generate_mappings(true_labels: HasClasses, predicted: list[Any]) -> Iterator[LabelMapping]:
    """Yield the mappings that the two sorted lists of classes suggest."""
    classes = true_labels.classes
    if has_text_classes(true_labels):
        by_text = {_normalize_text(label): label for label in classes}
        matches = {
            label: by_text[text]
            for label in sorted(set(predicted) - set(classes))
            if (text := _normalize_text(label)) in by_text
        }
        if matches:
            yield matches
        return
    if predicted[0] == classes[0] - 1 and predicted[-1] < classes[-1]:
        yield {label: label + 1 for label in predicted}
    if predicted[-1] == classes[-1] + 1 and predicted[0] > classes[0]:
        yield {label: label - 1 for label in predicted}
    if predicted[0] >= 0 and predicted[-1] < len(classes):  # The result of an argmax.
        yield {label: classes[int(label)] for label in predicted}
    if classes == list(range(len(predicted))):  # The result of a label encoder.
        yield dict(zip(predicted, classes, strict=True))


def _normalize_text(label: str | bytes) -> str:
    return canonicalize_label(unicodedata.normalize("NFKC", str(label)))


def _fits_better(mapping: LabelMapping, pairs: ContingencyTable) -> bool:
    """Return whether `mapping` improves agreement on the rows whose prediction it changes."""
    indices: dict[Any, int] = {}
    entries, correct_count = [], 0
    columns = pairs.true_labels.tolist(), pairs.predicted_labels.tolist(), pairs.row_counts.tolist()
    for true_label, prediction, count in zip(*columns, strict=True):
        if (mapped := mapping.get(prediction, prediction)) != prediction:
            correct_count += count * (prediction == true_label)
            pair = [indices.setdefault(label, len(indices)) for label in (true_label, mapped)]
            entries.append((*pair, count))
    if sum(count for *_, count in entries) < _MIN_ROWS_FOR_MAPPING:
        return False
    true_indices, mapped_indices, counts = np.array(entries, np.int64).T
    is_match = true_indices == mapped_indices
    if isinstance(columns[0][0], str | bytes):  # A similar spelling is evidence by itself.
        return bool(2 * counts[is_match].sum() > counts.sum())
    outcomes = [
        np.bincount(class_indices, counts * mask, len(indices))
        for class_indices, mask in (
            (true_indices, is_match),
            (true_indices, ~is_match),
            (mapped_indices, ~is_match),
        )
    ]
    return MappingAgreement(correct_count, np.array(outcomes)).favors_alternative


def is_multiclass_sample(
    summary: InputSummary, options: TaskOptions, count_pairs: PairCounter
) -> bool:
    """Return whether integer predictions are the labels of more classes than `y_true` has."""
    if not _allows_class_indices(summary, options):
        return False
    pairs, classes = count_pairs(), sorted(summary.classes)
    counts, predicted = pairs.row_counts.astype(np.float64), pairs.predicted_labels
    is_other_class = ~np.isin(predicted, classes)
    if not counts[is_other_class].any():
        return False
    is_positive, is_correct = pairs.true_labels == classes[-1], pairs.true_labels == predicted
    has_one_class = len(classes) == 1
    is_accurate = _is_majority(is_correct, counts) and (
        has_one_class or _is_majority(is_correct, counts * (predicted == classes[-1]))
    )
    if options.metric_needs == "default":
        # As scores, the other predictions would be the most positive ones.
        return is_accurate and not _is_majority(is_positive, counts * is_other_class)
    if is_accurate:
        return has_one_class or _compute_auc(is_other_class, is_positive, counts)[1] < _MIN_SCORE_Z
    has_repeats = len(np.unique(predicted)) * _MIN_ROWS_PER_PREDICTED_CLASS <= summary.row_count
    has_small_indices = summary.max_score <= _MAX_SMALL_CLASS_INDEX
    starts_sorted_data = classes[0] <= 1 and summary.row_count <= SMALL_SAMPLE_ROWS
    if not starts_sorted_data or not (has_small_indices or has_repeats):
        return False
    auc, z_score = _compute_auc(predicted, is_positive, counts)
    return auc < _MIN_SCORE_AUC and abs(z_score) < _MIN_SCORE_Z


def _allows_class_indices(summary: InputSummary, options: TaskOptions) -> bool:
    """Check the conditions that need no pass over the rows."""
    if not (summary.may_be_labels and options.allows_more_classes) or summary.has_text_predictions:
        return False
    if summary.label_format != "numbers" or len(classes := summary.classes) > 2:
        return False
    if options.metric_needs == "default" and summary.row_count > _MAX_ROWS_WITH_DEFAULT_METRICS:
        return False
    has_only_true_classes = {summary.min_score, summary.max_score} <= classes and (
        summary.max_score - summary.min_score <= 1
    )
    return (
        not has_only_true_classes
        and not isinstance(min(classes), bool)
        and min(*classes, summary.min_score) >= 0
        and 1 < summary.max_score <= _MAX_CLASS_INDEX
    )


def _is_majority(mask: HostArray, counts: HostArray) -> bool:
    return bool(2 * counts[mask].sum() > counts.sum())


def _compute_auc(
    scores: HostArray, is_positive: HostArray, counts: HostArray
) -> tuple[float, float]:
    """Return the ROC AUC, and the z-score of the Mann-Whitney test with its tie correction."""
    score_indices = np.unique(scores, return_inverse=True)[1]
    totals = np.bincount(score_indices, counts)
    positives = np.bincount(score_indices, counts * is_positive)
    row_count = totals.sum()
    pair_count = positives.sum() * (row_count - positives.sum())
    if not pair_count or totals.max() == row_count:
        return 0.5, 0.0
    centered_ranks = totals.cumsum() - (totals + row_count) / 2
    rank_sum = float(positives @ centered_ranks)
    variance = pair_count * (totals @ centered_ranks**2) / (row_count * (row_count - 1))
    return 0.5 + rank_sum / pair_count, rank_sum / math.sqrt(variance)


def are_non_logits(
    summary: InputSummary, options: TaskOptions, count_pairs: PairCounter | None
) -> bool:
    """Return whether the predictions are certainly labels or class probabilities."""
    if _has_unit_row_sums(summary):
        return not summary.has_logit_summary
    if not summary.is_integral or (summary.column_count > 1 and summary.label_format != "a matrix"):
        return False
    if (
        summary.has_text_predictions
        or len(summary.classes) > 2
        or _is_multiclass_column(summary, options)
    ):
        return True
    # Equal floats may be the logits of a layer that was initialized with zeros.
    if summary.has_float_scores and summary.min_score == summary.max_score:
        return False
    if summary.may_be_probabilities:
        return True
    if summary.column_count > 1 or count_pairs is None:
        return False
    if {summary.min_score, summary.max_score} <= summary.classes:
        return set(count_pairs().predicted_labels.tolist()) <= summary.classes
    return not summary.has_float_scores and is_multiclass_sample(summary, options, count_pairs)


def describe_logit_ambiguity(summary: InputSummary, *, is_softmax: bool) -> str | None:
    """Return why predictions that are read as logits may be probabilities, or else None."""
    if _has_unit_row_sums(summary):
        return Message(
            "logits_sum_to_one",
            "{@from_logits=True} is set, but each row of {argument} sums to 1, as probabilities "
            "do. {remedy}",
            argument=summary.name,
            remedy=_DISABLE_LOGITS_REMEDY,
        )
    value_count = summary.row_count * summary.column_count
    if is_softmax or not summary.may_be_probabilities or value_count < _MIN_PROBABILITY_COUNT:
        return None
    score_range, gap = (
        summary.max_score - summary.min_score,
        min(summary.min_score, 1 - summary.max_score),
    )
    if score_range < _MIN_PROBABILITY_RANGE and gap >= _MAX_RELATIVE_GAP * score_range:
        return None
    return Message(
        "logits_in_unit_interval",
        "{@from_logits=True} is set, but all {value_count:,} values of {argument} lie between "
        "{minimum:.4g} and {maximum:.4g}, as probabilities do. Apply a sigmoid to any "
        "predictions that are logits. {remedy}",
        value_count=value_count,
        argument=summary.name,
        minimum=summary.min_score,
        maximum=summary.max_score,
        remedy=_DISABLE_LOGITS_REMEDY,
    )


def _has_unit_row_sums(summary: InputSummary) -> bool:
    """Return whether all rows sum to 1. A single row of logits may do so by chance."""
    return summary.may_be_probabilities and summary.row_sum_error is None and summary.row_count > 1


def _is_multiclass_column(summary: InputSummary, options: TaskOptions) -> bool:
    return summary.column_count == 1 and options.task == "multiclass"
