"""Selects the candidates that are models, and raises where the choice is ambiguous.

Also finds the skipped columns that may be malformed models, which a gate must not ignore.
"""

import fnmatch
import re

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset import column_names
from gpumetrics.dataset.detection import predicted_labels
from gpumetrics.dataset.detection.candidates import (
    COPY,
    CORRECTNESS,
    EMPTY,
    NOT_NUMBERS,
    OTHER_LENGTH,
    RAGGED,
    SINGLE_SCORE,
    WRONG_WIDTH,
    ModelCandidates,
    find_candidates,
    has_unknown_classes,
    is_label_encoding,
    is_row_sum_one,
)
from gpumetrics.dataset.label_column import NO_CLASS, LabelColumn
from gpumetrics.exceptions import InputError
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import is_fraction
from gpumetrics.utils.formatting import format_list

# A column whose accuracy exceeds this may be a model.
_MAX_FEATURE_ACCURACY = 0.6

# These are missing values among numbers, but no library writes them for NaN or None.
_CATEGORY_TEXTS = {"none", "NONE", "?"}
_FRACTION = r"[+-]?\d*\.\d{2,}(e[+-]?\d+)?"
_SCORE_PATTERN = "|".join(
    [
        _FRACTION,
        r"[+-]?inf(inity)?|#(div/0!|num!|value!|ref!)",
        rf"(tensor|array|np\.float\d+|tf\.tensor)\(\[*\s*({_FRACTION}|nan).*",
        rf"\[+\s*(({_FRACTION}|nan)[\s,]*){{1,2}}\]+",
        rf"\[?\{{.*\b(score|prob|probability|confidence)\W+{_FRACTION}.*",
    ]
)
_FAILURE_PATTERN = r"(\w*(error|exception)|failed|failure|timeout|timed out)\b.*"
# A text column is suspect if at least this fraction of its fields resemble scores.
_MIN_SCORE_FRACTION = 0.05


def find_matching_columns(source: FileTable, name: str, columns: list[str]) -> list[str]:
    """Return the column called `name`, or else the `columns` that match it as a glob pattern."""
    if column := source.find_column(name):
        return [column]
    pattern = re.compile(fnmatch.translate(name), re.IGNORECASE)
    return list(filter(pattern.match, columns))


def find_model_columns(
    source: FileTable, name: str, columns: list[str], true_labels: LabelColumn
) -> list[str]:
    """Return the columns that match `name`, or else the class columns of the model `name`."""
    return find_matching_columns(source, name, columns) or [
        column
        for column in columns
        if name in dict(column_names.split_model_and_class(column, true_labels.vocabulary))
    ]


def select_named_models(
    source: FileTable, named: list[str], others: list[str], true_labels: LabelColumn
) -> ModelCandidates:
    """Return the models that --score names. `others` may hold the labels of their confidences."""
    columns = [
        column for name in named for column in find_model_columns(source, name, others, true_labels)
    ]
    candidates = find_candidates(source, list(dict.fromkeys(columns)), true_labels, named)
    predicted_labels.mark_confidence_columns(candidates, others, named=True)
    return candidates


def detect_models(
    source: FileTable, columns: list[str], true_labels: LabelColumn
) -> ModelCandidates:
    """Detect the models among `columns`.

    A column is skipped only on positive evidence, since an omitted model is easy to overlook.
    """
    candidates = find_candidates(source, columns, true_labels)
    if len(true_labels.classes) > 2 and (
        candidates.labels or candidates.class_scores or candidates.matrices
    ):
        _skip_single_scores(candidates)
    predicted_labels.mark_confidence_columns(candidates, candidates.labels, named=False)
    for column in list(candidates.labels):
        if predicted_labels.is_derived_from_scores(candidates, column):
            candidates.skip_candidate(column, "predicted labels; name it with --score")
        elif candidates.has_likely_scores and has_unknown_classes(candidates, column):
            _skip_unknown_class_column(candidates, column)
        elif not _is_label_copy(candidates, column):
            predicted_labels.validate_score_direction(candidates, column)
    for name in candidates.names:
        if _is_label_copy(candidates, name) and len(candidates.names) > 1:
            _skip_label_copy(candidates, name)
    _validate_no_ambiguous_weight(candidates)
    return candidates


def detect_models_with_truth_file(
    source: FileTable, columns: list[str], true_labels: LabelColumn, truth_file: FileTable
) -> ModelCandidates:
    """Detect the models of a source whose true labels are in `truth_file`.

    A column of `source` with the label column's name may be a model or a copy of the labels.
    """
    same_name_column = source.find_column(true_labels.column)
    if true_labels.is_matrix:
        return find_candidates(
            source, columns or list(filter(None, [same_name_column])), true_labels
        )
    if same_name_column:
        same_name_candidates = find_candidates(
            source, [same_name_column], true_labels, [same_name_column]
        )
        same_name_candidates.skip_reasons |= dict.fromkeys(
            columns, f"{same_name_column!r} is the model"
        )
        if same_name_candidates.matrices or (
            same_name_candidates.scores
            and not _is_label_copy(same_name_candidates, same_name_column)
        ):
            return same_name_candidates
    shared_columns = [column for column in columns if column and truth_file.find_column(column)]
    # With a same-name column, shared columns are predictions for the truth file's other targets.
    if not same_name_column:
        shared_columns = [
            c for c in shared_columns if not _is_distinct_prediction(source, c, truth_file)
        ]
    others = [column for column in columns if column not in shared_columns]
    candidates = detect_models(
        source, [same_name_column, *others] if same_name_column else others, true_labels
    )
    candidates.skip_reasons |= dict.fromkeys(shared_columns, "a column of the truth file")
    if same_name_column not in candidates.labels or len(candidates.names) == 1:
        return candidates
    if not candidates.has_likely_scores and not any(
        map(column_names.suggests_prediction, candidates.labels)
    ):
        return same_name_candidates
    raise InputError(
        "ambiguous_same_name_column",
        "{column!r} in {source} differs from the labels in {truth_file}, so it may be a prediction "
        "or an old copy of them. Name the models among {candidates} with --score.",
        column=same_name_column,
        source=source.name,
        truth_file=truth_file.name,
        candidates=format_list(candidates.names),
    )


def _is_distinct_prediction(source: FileTable, column: str, truth_file: FileTable) -> bool:
    """Return whether a column shared with `truth_file` is model-like and has different values."""
    if source.is_list_column(column) or truth_file.is_list_column(
        truth_file.require_column(column)
    ):
        return False
    head = source.read_head([column]).get(column, [])
    if not column_names.suggests_prediction(column) and not any(map(is_fraction, head)):
        return False
    source_values, truth_values = (
        table.read_numbers([name := table.require_column(column)])[name]
        for table in (source, truth_file)
    )
    is_like_model = column_names.suggests_prediction(column) or source_values.are_probabilities
    # The two files may differ in row order and in rounding.
    return is_like_model and (
        source_values.row_count != truth_values.row_count
        or not np.allclose(np.sort(source_values.values), np.sort(truth_values.values), atol=1e-6)
    )


def _skip_single_scores(candidates: ModelCandidates) -> None:
    """Skip the single score columns, which cannot score more than two classes."""
    fractions = [c for c in candidates.scores if candidates.numeric_columns[c].are_probabilities]
    classes = candidates.true_labels.classes
    is_model = len(fractions) >= len(classes) and is_row_sum_one(
        [candidates.numeric_columns[column] for column in fractions]
    )
    if is_model and not candidates.labels:
        raise InputError(
            "unnamed_class_columns",
            "The columns {columns} of {source} sum to 1 like a model's, but are not named after "
            "the classes {classes}. Rename them, or name the other models with --score.",
            columns=format_list(fractions),
            source=candidates.source.name,
            classes=format_list(classes),
        )
    for column in list(candidates.scores):
        candidates.skip_candidate(column, SINGLE_SCORE)


def _skip_unknown_class_column(candidates: ModelCandidates, column: str) -> None:
    """Skip a label column with unknown classes as a feature, or raise if it may be a model.

    Such a column cannot be compared with scores.
    """
    is_correct = (
        candidates.compute_predicted_indices(column) == candidates.true_labels.class_indices
    )
    if column_names.suggests_prediction(column) or is_correct.mean() > _MAX_FEATURE_ACCURACY:
        raise InputError(
            "ambiguous_label_column",
            "{column!r} in {source} may be a model, but predicts classes that the scores beside it "
            "do not have. Name the models with --score.",
            column=column,
            source=candidates.source.name,
        )
    candidates.skip_candidate(column, "not only classes")


def _is_label_copy(candidates: ModelCandidates, name: str) -> bool:
    """Return whether candidate `name` equals the labels, verbatim, integer-coded or one-hot."""
    true_labels, values = candidates.true_labels, _get_integer_predictions(candidates, name)
    if values is None or not is_label_encoding(values, true_labels):
        return False
    if name in candidates.labels and has_unknown_classes(candidates, name):
        return False
    if column_names.suggests_prediction(name) or column_names.is_in_numbered_series(
        name, candidates.names
    ):
        return False
    is_numbering = np.nanmin(values) >= 0 and np.nanmax(values) <= len(true_labels.classes)
    return is_numbering or column_names.suggests_truth(name, true_labels.column)


def _get_integer_predictions(candidates: ModelCandidates, name: str) -> HostArray | None:
    """Return one integer or NaN per row, or None if the candidate has continuous scores."""
    if name in candidates.matrices:
        return None
    if name in candidates.labels:
        class_indices = candidates.compute_predicted_indices(name)
        return np.where(class_indices == NO_CLASS, np.nan, class_indices)
    columns = candidates.class_scores[name].values() if name in candidates.class_scores else [name]
    numbers = [candidates.numeric_columns[column] for column in columns]
    if not all(column.is_integral for column in numbers):
        return None
    if len(numbers) == 1:
        return numbers[0].to_float64()
    return np.asarray(np.argmax([column.values for column in numbers], axis=0), np.float64)


def _skip_label_copy(candidates: ModelCandidates, name: str) -> None:
    """Skip a candidate that equals the labels, or raise if it may be a perfect model.

    Next to continuous scores, a column without errors is far more often a copy than a model.
    """
    score_models = [
        *candidates.matrices,
        *candidates.class_scores,
        *filter(candidates.is_likely_score, candidates.scores),
    ]
    has_fractions = any(
        _get_integer_predictions(candidates, other) is None for other in score_models
    )
    if not has_fractions and not column_names.suggests_truth(name, candidates.true_labels.column):
        columns = format_list([name] if name else list(candidates.class_scores[name].values()))
        raise InputError(
            "ambiguous_label_copy",
            "{columns} in {source} matches the labels in every row, so it may be a copy of them or "
            "a perfect model. Name the models with --score.",
            columns=columns,
            source=candidates.source.name,
        )
    candidates.skip_candidate(name, COPY)


def _validate_no_ambiguous_weight(candidates: ModelCandidates) -> None:
    """Raise if only a column named like weights has fractions, since it may hold the scores."""
    has_fractions = any(
        not candidates.numeric_columns[column].is_integral for column in candidates.scores
    )
    if (
        has_fractions
        or candidates.matrices
        or candidates.class_scores
        or len(candidates.true_labels.classes) > 2
    ):
        return
    weights = list(filter(column_names.WEIGHT.fullmatch, candidates.skip_reasons))
    for column, head in candidates.source.read_head(weights).items():
        if any(map(is_fraction, head)):
            raise InputError(
                "ambiguous_weight_column",
                "The only fractions in {source} are in {column!r}, which may hold scores or "
                "weights. Name the models with --score, or the weights with --weight.",
                source=candidates.source.name,
                column=column,
            )


def find_broken_models(candidates: ModelCandidates) -> list[str]:
    """Return the skipped columns that may be malformed models."""
    return [
        column
        for column, reason in candidates.skip_reasons.items()
        if not column_names.suggests_truth(column, candidates.true_labels.column)
        and _may_be_model(candidates, column, reason)
    ]


def _may_be_model(candidates: ModelCandidates, column: str, reason: str) -> bool:
    if column_names.CANDIDATE.fullmatch(column) or reason in (COPY, OTHER_LENGTH):
        return True
    source = candidates.source
    if reason == EMPTY:
        is_text = not _CATEGORY_TEXTS.isdisjoint(source.read_text(column).categories)
        is_metadata = is_text or column_names.suggests_annotation(column)
        return not is_metadata or _is_named_like_model(candidates, column)
    if reason == RAGGED:  # Lists of integers are tokens, unless the labels are lists too.
        has_scores = source.match_fields(column, r"(?s).*(\d\.\d|nan).*").any()
        has_scores |= not source.match_fields(column, r"(?s).*\d.*").any()
        is_named = _is_named_like_model(candidates, column)
        return bool(has_scores) or candidates.true_labels.is_matrix or is_named
    if reason == NOT_NUMBERS and not column_names.suggests_annotation(column):
        return _is_named_like_model(candidates, column) or _has_score_fields(candidates, column)
    if reason == WRONG_WIDTH:
        matrix = source.require_matrix(column)
        return matrix.are_probabilities and np.allclose(matrix.values.sum(axis=1), 1, atol=0.01)
    if reason == SINGLE_SCORE:  # It may be left over from a model with a column for each class.
        has_class = any(
            label in candidates.true_labels.classes
            for _, label in column_names.split_model_and_class(
                column, candidates.true_labels.vocabulary
            )
        )
        is_class_score = has_class and candidates.numeric_columns[column].are_probabilities
        return is_class_score or column_names.is_in_numbered_series(column, candidates.names)
    if reason == CORRECTNESS:  # "b_correct" may be all that the file has of the model b.
        model = column_names.strip_correctness_tokens(column)
        return bool(model) and model not in map(column_names.get_model_tokens, candidates.names)
    return False


def _is_named_like_model(candidates: ModelCandidates, column: str) -> bool:
    """Return whether `column` is named like a new model, unlike "a_label" next to "a_score"."""
    is_companion = column_names.get_model_tokens(column) in map(
        column_names.get_model_tokens, candidates.names
    )
    is_output = column_names.suggests_model_output(column) and not is_companion
    return is_output or column_names.is_in_numbered_series(column, candidates.names)


def _has_score_fields(candidates: ModelCandidates, column: str) -> bool:
    """Return whether some fields are scores in another format, or all are error messages."""
    source = candidates.source
    if source.match_fields(column, _SCORE_PATTERN).mean() >= _MIN_SCORE_FRACTION:
        return True
    return bool(source.match_fields(column, _FAILURE_PATTERN).all())
