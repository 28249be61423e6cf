"""Checks columns of predicted labels against the scores and the true labels.

Detects labels derived from scores, inverted scores, confidence columns, correctness flags, and
spelling variants of a class such as "Cat" and "cat".
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset import column_names
from gpumetrics.dataset.detection.candidates import (
    CORRECTNESS,
    NOT_NUMBERS,
    ModelCandidates,
    compute_correlation_sign,
    is_agreement_significant,
)
from gpumetrics.dataset.label_column import NO_CLASS, LabelColumn
from gpumetrics.exceptions import InputError
from gpumetrics.io.columns import ALL_ROWS, NumericColumn, RowSelection, get_sample_rows
from gpumetrics.io.value_parsing import fold_label, is_missing_value, parse_integer_label
from gpumetrics.utils.formatting import format_list


def is_derived_from_scores(candidates: ModelCandidates, column: str) -> bool:
    """Return whether the labels in `column` are the decisions of another candidate's scores."""
    for matrix in (candidates.numeric_columns[name] for name in candidates.matrices):
        values, predicted = matrix.values, candidates.compute_predicted_indices(column)
        has_class_columns = values.shape[1:] == (len(candidates.true_labels.classes),)
        if has_class_columns and np.array_equal(values.argmax(axis=1), predicted):
            return True
    for columns in candidates.class_scores.values():
        predicted = candidates.compute_predicted_indices(column, list(columns))
        if _is_argmax_of_columns(candidates, predicted, list(columns.values())):
            return True
    if len(candidates.true_labels.classes) != 2 or not candidates.scores:
        return False
    predicted = _get_binary_decisions(candidates, column)
    return any(
        candidates.confidences.get(score) == column
        or _is_thresholded_score(candidates, predicted, score)
        for score in candidates.scores
    )


def validate_score_direction(candidates: ModelCandidates, column: str) -> None:
    """Raise if `column` is positive where a score is low, so that it scores the negative class."""
    if (
        len(candidates.true_labels.classes) != 2
        or not candidates.scores
        or not column_names.suggests_class(column)
    ):
        return
    predicted = _get_binary_decisions(candidates, column)
    inverted = np.where(predicted == NO_CLASS, NO_CLASS, 1 - predicted)
    for score in candidates.scores:
        if {0, 1} <= set(np.unique(predicted)) and _is_thresholded_score(
            candidates, inverted, score
        ):
            negative = candidates.true_labels.get_binary_classes()[0]
            raise InputError(
                "inverted_score",
                "{score!r} in {source} is high where {column!r} is the negative class, so it would "
                "rank backwards. Pass --positive {negative_class}, or choose the columns with "
                "--score.",
                score=score,
                source=candidates.source.name,
                column=column,
                negative_class=negative,
            )


def mark_confidence_columns(candidates: ModelCandidates, others: list[str], *, named: bool) -> None:
    """Record in `candidates` each score that is the probability of the predicted class.

    The predicted labels are searched for in `others`. Unless the scores were `named`, raise if one
    may be such a confidence but no column's name pairs it with labels.
    """
    if len(candidates.true_labels.classes) != 2:
        return
    source, columns_by_model = candidates.source, defaultdict(list)
    for column in sorted(set(others) - {"", *candidates.scores, *candidates.matrices}):
        columns_by_model[column_names.get_model_tokens(column)].append(column)
    for score in candidates.scores:
        numbers = candidates.numeric_columns[score]
        is_low = np.sum(numbers.sample < 0.5) > np.sum(numbers.sample >= 0.5)
        if is_low or not numbers.are_probabilities:
            continue
        companions = columns_by_model[column_names.get_model_tokens(score)]
        companions = [
            c for c in companions if source.is_in_every_shard(c) and not source.is_list_column(c)
        ]
        matches = [column for column in companions if _is_confidence_in(candidates, column, score)]
        # A column correlated with the labels is a score, even if it also matches a copy of them.
        if matches and compute_correlation_sign(numbers, candidates.true_labels):
            matches = [column for column in matches if not _may_copy_labels(candidates, column)]
        if len(matches) == 1 and not _may_copy_labels(candidates, matches[0]):
            candidates.confidences[score] = matches[0]
        elif not named and _is_never_below_half(numbers):
            _validate_not_confidence(candidates, score, matches)


def _is_never_below_half(numbers: NumericColumn) -> bool:
    if (numbers.sample < 0.5).any():
        return False
    return bool(0.5 <= np.nanmin(values := numbers.to_float64()) < np.nanmax(values))


def _get_binary_decisions(candidates: ModelCandidates, column: str) -> HostArray:
    """Return the predicted labels as 1 for the positive class, 0 for the other, or `NO_CLASS`."""
    return candidates.compute_predicted_indices(column, candidates.true_labels.get_binary_classes())


def _is_argmax_of_columns(
    candidates: ModelCandidates, predicted: HostArray, columns: list[str]
) -> bool:
    def get_scores(rows: RowSelection) -> HostArray:
        return np.array([candidates.numeric_columns[column].to_float64(rows) for column in columns])

    if len(columns) == 2:
        return _has_separating_threshold(
            lambda rows: np.diff(get_scores(rows), axis=0)[0], predicted, default_threshold=0
        )
    for rows in (get_sample_rows(len(predicted)), ALL_ROWS):
        scores, class_indices = get_scores(rows), predicted[rows]
        is_below_maximum = scores[class_indices, np.arange(len(class_indices))] < scores.max(axis=0)
        if (class_indices == NO_CLASS).all() or is_below_maximum[class_indices != NO_CLASS].any():
            return False
    return True


def _is_thresholded_score(candidates: ModelCandidates, predicted: HostArray, score: str) -> bool:
    """Return whether `predicted` thresholds `score`. A thresholded feature is a separate model."""
    return _has_separating_threshold(
        candidates.numeric_columns[score].to_float64, predicted, default_threshold=0.5
    ) and candidates.is_likely_score(score)


def _has_separating_threshold(
    get_scores: Callable[[RowSelection], HostArray], predicted: HostArray, default_threshold: float
) -> bool:
    """Return whether some threshold on the scores reproduces `predicted`.

    If `predicted` is constant, only `default_threshold` is considered.
    """
    for rows in (get_sample_rows(len(predicted)), ALL_ROWS):
        scores = get_scores(rows)
        highest_negative = np.fmax.reduce(scores[predicted[rows] == 0], initial=-np.inf)
        lowest_positive = np.fmin.reduce(scores[predicted[rows] == 1], initial=np.inf)
        if highest_negative > lowest_positive:
            return False
    if np.isinf(highest_negative) or np.isinf(lowest_positive):
        return bool(highest_negative <= default_threshold <= lowest_positive)
    return bool(np.nanmin(scores) < np.nanmax(scores))


def _is_confidence_in(candidates: ModelCandidates, column: str, score: str) -> bool:
    """Return whether `score` reproduces `column` as a confidence, but not as a positive score."""
    predicted, numbers = (
        _get_binary_decisions(candidates, column),
        candidates.numeric_columns[score],
    )

    def get_positive_scores(rows: RowSelection) -> HostArray:
        return np.where(
            predicted[rows] == 1, numbers.to_float64(rows), 1 - numbers.to_float64(rows)
        )

    return bool(
        np.mean(predicted == NO_CLASS) < 0.5
        and not _has_separating_threshold(numbers.to_float64, predicted, default_threshold=0.5)
        and _has_separating_threshold(get_positive_scores, predicted, default_threshold=0.5)
    )


def _may_copy_labels(candidates: ModelCandidates, column: str) -> bool:
    is_same = np.array_equal(
        candidates.compute_predicted_indices(column), candidates.true_labels.class_indices
    )
    return is_same and not column_names.suggests_prediction(column)


def _validate_not_confidence(candidates: ModelCandidates, score: str, matches: list[str]) -> None:
    """Raise if `score`, which is never below 0.5, may be the confidence in another column.

    That column may spell the classes differently from the true labels.
    """
    labels = [
        column
        for column in candidates.labels
        if not _may_copy_labels(candidates, column)
        and not is_derived_from_scores(candidates, column)
    ]
    texts = [
        column
        for column, reason in candidates.skip_reasons.items()
        if reason == NOT_NUMBERS and column_names.suggests_class(column)
    ]
    if suspects := matches + labels + texts:
        raise InputError(
            "ambiguous_confidence",
            "{score!r} in {source} is never below 0.5, so it may be the confidence in the class "
            "that {column!r} gives. If it is the score of the positive class, name it with "
            "--score. If it is a confidence, call the two columns prediction_label and "
            "prediction_score, and spell the classes as the true labels do.",
            score=score,
            source=candidates.source.name,
            column=suspects[0],
        )


def exclude_correctness_columns(candidates: ModelCandidates, *, are_named: bool) -> None:
    """Skip columns of correctness flags if there are other models, and otherwise raise.

    `are_named` is True if --score selected the columns.
    """
    true_labels = candidates.true_labels
    is_multiclass = len(true_labels.classes) > 2
    if true_labels.is_matrix or (are_named and not is_multiclass):
        return
    columns = [*candidates.scores, *candidates.labels]
    suspects = [c for c in columns if column_names.suggests_correctness(c, true_labels.column)]
    suspects = [column for column in suspects if _get_flag_values(candidates, column)]
    if suspects and (are_named or len(suspects) == len(candidates.names)):
        raise _create_correctness_error(candidates, suspects[0], offers_score=not is_multiclass)
    for column in suspects:
        candidates.skip_candidate(column, CORRECTNESS)
    may_be_flags = is_multiclass and not are_named and candidates.names == candidates.labels
    if may_be_flags and (columns := candidates.labels):
        is_varying = (_get_flag_values(candidates, column) == {0, 1} for column in columns)
        if all(is_varying) and not any(_predicts_classes(candidates, c) for c in columns):
            raise _create_correctness_error(candidates, columns[0], offers_score=True)


def _get_flag_values(candidates: ModelCandidates, column: str) -> set[int | None]:
    """Return the column's distinct values if each is 0 or 1, and otherwise an empty set."""
    numbers = candidates.numeric_columns[column]
    if numbers.is_numeric and not (numbers.is_integral and numbers.is_in_unit_interval):
        return set()
    texts = candidates.source.read_text(column).categories
    values = {parse_integer_label(text) for text in texts if not is_missing_value(text)}
    return values if values <= {0, 1} else set()


def _predicts_classes(candidates: ModelCandidates, column: str) -> bool:
    """Return whether the name, or agreement with the classes 0 and 1, indicates a classifier."""
    true, predicted = (
        candidates.true_labels.class_indices,
        candidates.compute_predicted_indices(column),
    )
    is_relevant = (predicted != NO_CLASS) & np.isin(true, np.unique(predicted)) & (true != NO_CLASS)
    return column_names.suggests_predicted_class(column) or is_agreement_significant(
        true[is_relevant], predicted[is_relevant]
    )


def _create_correctness_error(
    candidates: ModelCandidates, column: str, *, offers_score: bool
) -> InputError:
    true_labels = candidates.true_labels
    remedy = "name it with --score" if offers_score else "rename it and name it with --score"
    return InputError(
        "correctness_column",
        "{column!r} in {source} holds only 0 and 1, so it may say whether each answer is right, "
        "and not which of the {class_count:,} classes of {label_column!r} is predicted. Save the "
        "predicted classes or, if that column does hold them, {remedy}.",
        column=column,
        source=candidates.source.name,
        class_count=len(true_labels.classes),
        label_column=true_labels.column,
        remedy=remedy,
    )


class SpellingChecker:
    """Rejects spelling variants of a class, unless a model distinguishes them, as in OCR."""

    def __init__(self, true_labels: LabelColumn) -> None:
        self._true_labels = true_labels
        indices_by_key = defaultdict[str, list[int]](list)
        for class_index, label in enumerate(true_labels.classes):
            indices_by_key[fold_label(str(label))].append(class_index)
        self._variants = [indices for indices in indices_by_key.values() if len(indices) > 1]
        self._are_distinguished = False
        self._confused_indices: list[int] = []  # variants that a model predicts for each other

    def add_predictions(self, candidates: ModelCandidates, column: str) -> None:
        """Record whether the predicted labels in `column` confuse or distinguish the variants."""
        if not self._variants:
            return
        # The extra last element is the one that NO_CLASS indexes.
        variant_ids = np.full(len(self._true_labels.classes) + 1, NO_CLASS)
        for variant_id, indices in enumerate(self._variants):
            variant_ids[indices] = variant_id
        true, predicted = (
            candidates.true_labels.class_indices,
            candidates.compute_predicted_indices(column),
        )
        is_relevant = (variant_ids[true] != NO_CLASS) & (
            variant_ids[true] == variant_ids[predicted]
        )
        true, predicted = true[is_relevant], predicted[is_relevant]
        self._are_distinguished |= is_agreement_significant(true, predicted, variant_ids[true])
        if (is_confused := true != predicted).any():
            self._confused_indices = self._variants[variant_ids[true[is_confused.argmax()]]]

    def validate_classes(self) -> None:
        if self._confused_indices and not self._are_distinguished:
            spellings = [self._true_labels.classes[index] for index in self._confused_indices]
            raise InputError(
                "ambiguous_label_spellings",
                "The labels {labels} in column {column!r} may be one class, since no model tells "
                "them apart. Use one spelling or, if they are different classes, names that differ "
                "in more than case, spacing or leading zeros.",
                labels=format_list(spellings),
                column=self._true_labels.column,
            )
