"""Classifies columns as scores, per-class scores, predicted labels or non-model columns."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset import column_names
from gpumetrics.dataset.column_names import SCORE_PREFIX, find_class_in_name, split_model_and_class
from gpumetrics.dataset.label_column import NO_CLASS, LabelColumn, compute_class_indices
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_scores import ROW_SUM_TOLERANCE
from gpumetrics.io.columns import ALL_ROWS, NumericColumn, get_sample_rows
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import FieldKind, Label, is_fraction, is_list, is_missing_value

# The two-sided critical value of the standard normal distribution at the 1% level.
_CRITICAL_Z = 2.58

ClassColumns = dict[Label, str]
"""Maps each class to the name of its score column."""

# With fewer rows, integer scores may all be distinct by chance.
_MIN_ROWS_FOR_ID = 50
# If this many leading fields are neither numbers nor classes, the rest are not read.
_MIN_ROWS_FOR_TEXT = 50
# With this many valid labels per non-class field, those fields are outliers and not scores.
_MIN_LABELS_PER_OUTLIER = 50
# The number of rows that are inspected to detect a row counter.
_ID_SAMPLE_ROW_COUNT = 100_000
_WITH_THOUSANDS = re.compile(r"[+-]?\d{1,3}([.,\s'\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_IN_BRACKETS = re.compile(r"[(\[].*\d\.\d")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s?%?")

# The skip reasons that other modules match on.
NOT_NUMBERS, EMPTY, COPY = "not numbers", "empty", "a copy of the labels"
RAGGED, OTHER_LENGTH = "lists of different lengths", "another number of rows"
WRONG_WIDTH, SINGLE_SCORE = "not a score for each class", "one column cannot score all classes"
CORRECTNESS = "right or wrong for each row, not a class"


@dataclass
class ModelCandidates:
    """The possible models of a source, by name. Class columns with no prefix have the name ""."""

    source: FileTable
    true_labels: LabelColumn
    numeric_columns: dict[str, NumericColumn]  # by column
    class_scores: dict[str, ClassColumns]
    skip_reasons: dict[str, str]  # by column
    scores: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    matrices: list[str] = field(default_factory=list)
    confidences: dict[str, str] = field(default_factory=dict)  # label column by score column

    @property
    def names(self) -> list[str]:
        return [*self.matrices, *self.class_scores, *self.scores, *self.labels]

    @property
    def has_likely_scores(self) -> bool:
        """Whether any score candidate is unlikely to be a feature, such as an age."""
        return bool(self.matrices or self.class_scores) or any(
            map(self.is_likely_score, self.scores)
        )

    def is_likely_score(self, score: str) -> bool:
        return (
            column_names.suggests_prediction(score) or self.numeric_columns[score].are_probabilities
        )

    def compute_predicted_indices(
        self, column: str, classes: list[Label] | None = None
    ) -> HostArray:
        """Return each row's predicted index in `classes`, which defaults to the true classes."""
        texts = self.source.read_text(column)
        labels = map(self.true_labels.vocabulary.parse_predicted_label, texts.categories)
        return np.asarray(
            compute_class_indices(labels, classes or self.true_labels.classes)[texts.codes]
        )

    def skip_candidate(self, name: str, reason: str) -> None:
        if name in self.class_scores:
            self.skip_reasons |= dict.fromkeys(self.class_scores.pop(name).values(), reason)
        else:
            category = next(
                candidate_names
                for candidate_names in (self.scores, self.labels, self.matrices)
                if name in candidate_names
            )
            category.remove(name)
            self.skip_reasons[name] = reason


def find_candidates(
    source: FileTable, columns: list[str], true_labels: LabelColumn, named: Collection[str] = ()
) -> ModelCandidates:
    """Classify `columns`. Heuristics skip no column if the user `named` columns or models."""
    skipped = {} if named else _get_skip_reasons_by_name(source, columns, true_labels)
    columns = [column for column in columns if column not in skipped]
    heads = source.read_head(list(filter(source.is_text, columns)))
    list_columns = [
        c for c in columns if source.is_list_column(c) or all(map(is_list, heads.get(c) or [""]))
    ]
    if not named:
        for column, head in heads.items():
            if column not in list_columns and _is_free_text(source, column, head, true_labels):
                skipped[column] = NOT_NUMBERS
    if true_labels.is_matrix:
        skipped |= {column: "not a matrix" for column in columns if column not in list_columns}
    numbers = source.read_numbers(
        [c for c in columns if c not in skipped and c not in list_columns]
    )
    numeric = {column: values for column, values in numbers.items() if values.is_numeric}
    candidates = ModelCandidates(
        source, true_labels, numbers, find_class_column_sets(numeric, true_labels, named), skipped
    )
    class_score_columns = {
        column
        for class_columns in candidates.class_scores.values()
        for column in class_columns.values()
    }
    for column, values in numbers.items():
        if column in class_score_columns:
            continue
        if _is_predicted_label_column(source, column, values, true_labels, named=bool(named)):
            candidates.labels.append(column)
        elif not named and (reason := _get_skip_reason_by_values(column, values, true_labels)):
            skipped[column] = reason
        else:
            candidates.scores.append(column)
    for column in list_columns:
        _add_matrix(candidates, column, is_requested=bool(named) or len(columns) == 1)
    return candidates


def is_row_sum_one(columns: list[NumericColumn]) -> bool:
    """Return whether most sampled rows sum to 1, so that one invalid field does not matter."""
    errors = abs(np.sum([column.sample for column in columns], axis=0) - 1)
    return bool(np.sum(errors <= 2 * ROW_SUM_TOLERANCE) > np.sum(errors > 2 * ROW_SUM_TOLERANCE))


def compute_correlation_sign(numbers: NumericColumn, true_labels: LabelColumn) -> int:
    """Return the sign of a significant rank correlation with binary labels, or else 0.

    The sign is 1 if `numbers` is higher in the second class. The test is a z-test on the sample.
    """
    values, class_indices = (
        numbers.sample,
        true_labels.class_indices[get_sample_rows(numbers.row_count)],
    )
    is_valid = ~np.isnan(values) & (class_indices != NO_CLASS)
    ranks = np.unique(values[is_valid], return_inverse=True)[1]
    if len(true_labels.classes) != 2 or not ranks.any() or not np.ptp(class_indices[is_valid]):
        return 0
    z = np.corrcoef(ranks, class_indices[is_valid])[0, 1] * np.sqrt(len(ranks) - 1)
    return int(np.sign(z)) if abs(z) > _CRITICAL_Z else 0


def is_label_encoding(values: HostArray, true_labels: LabelColumn) -> bool:
    """Return whether `values` maps one-to-one to the true classes, ignoring NaN."""
    for rows in (get_sample_rows(len(values)), ALL_ROWS):
        selected, class_indices = values[rows], true_labels.class_indices[rows]
        is_valid = ~np.isnan(selected) & (class_indices != NO_CLASS)
        selected, class_indices = selected[is_valid], class_indices[is_valid]
        value_by_class = np.full(len(true_labels.classes), np.nan)
        value_by_class[class_indices] = selected
        class_values = value_by_class[~np.isnan(value_by_class)]
        if (value_by_class[class_indices] != selected).any() or len(np.unique(class_values)) < len(
            class_values
        ):
            return False
    return len(class_values) > 1


def is_agreement_significant(
    true: HostArray, predicted: HostArray, strata: HostArray | None = None
) -> bool:
    """Return whether two arrays of class indices agree always, or beyond chance within `strata`.

    `strata` has a code for each row, and each class must occur in only one stratum.
    """
    if not (row_count := len(true)):
        return False
    stratum_sizes = row_count if strata is None else np.bincount(strata)[strata]
    predicted_counts = np.bincount(predicted, minlength=int(true.max()) + 1)
    chance_probabilities = predicted_counts[true] / stratum_sizes
    agreement_count = np.count_nonzero(true == predicted)
    excess = agreement_count - chance_probabilities.sum()
    deviation = np.sqrt(np.sum(chance_probabilities * (1 - chance_probabilities)))
    return bool(excess > (0 if agreement_count == row_count else _CRITICAL_Z * deviation))


def find_class_column_sets(
    numeric: dict[str, NumericColumn], true_labels: LabelColumn, named: Collection[str]
) -> dict[str, ClassColumns]:
    """Return the sets with one column per class, by model name, which may be "".

    `named` holds the values of --score.
    """
    vocabulary, classes = true_labels.vocabulary, set(true_labels.classes)
    sets: dict[str, ClassColumns] = defaultdict(dict)
    for column in numeric:
        for model, label in split_model_and_class(column, vocabulary):
            sets[model][label] = column

    def are_probabilities(columns: ClassColumns) -> bool:
        return len(columns) > 1 and is_row_sum_one([numeric[c] for c in columns.values()])

    def are_logits(model: str, columns: ClassColumns) -> bool:
        logit_columns = [numeric[column] for column in columns.values()]
        # With numeric classes, model_0 and model_1 may also be two models.
        are_classes_named = not vocabulary.is_numeric or all(
            find_class_in_name(column, vocabulary) == label for label, column in columns.items()
        )
        if len(classes) != 2:
            return len(logit_columns) > 2 and (
                are_classes_named or not all(column.is_integral for column in logit_columns)
            )
        if model in named or not are_classes_named:
            return are_classes_named
        if (ambiguity := _find_logit_ambiguity(model, logit_columns, true_labels)) and not named:
            first, second = columns.values()
            single_model_remedy = (
                f" or, for one model that scores their difference, --score {model!r}"
            )
            raise InputError(
                "ambiguous_class_columns",
                "The columns {first!r} and {second!r} may be two models, or one model's two "
                "classes: {ambiguity}. Name each model with --score{remedy}.",
                first=first,
                second=second,
                ambiguity=ambiguity,
                remedy=single_model_remedy * bool(model),
            )
        return not ambiguity

    selected_sets = {}
    used: set[str] = set()
    for model, columns in sets.items():
        observed = {label: column for label, column in columns.items() if label in classes}
        if len(observed) < len(classes) or used & set(observed.values()):
            continue
        # Its other columns may be those of classes that no row has.
        extended = observed | {k: c for k, c in columns.items() if not numeric[c].is_integral}
        summing_to_one = next(filter(are_probabilities, (observed, extended)), None)
        if summing_to_one or are_logits(model, observed):
            selected_sets[model] = summing_to_one or observed
            used |= set(selected_sets[model].values())
    return selected_sets


def _find_logit_ambiguity(
    model: str, pair: list[NumericColumn], true_labels: LabelColumn
) -> str | None:
    """Return why two columns named after the classes may not be their logits, or None."""
    if re.search("(?i)logit", model):
        return None
    if all(column.is_in_unit_interval for column in pair):
        return "they lie between 0 and 1 but do not sum to 1"
    sign_product = compute_correlation_sign(pair[0], true_labels) * compute_correlation_sign(
        pair[1], true_labels
    )
    if sign_product > 0:
        return "both are higher for the same class"
    are_letters = all(len(str(label)) == 1 for label in true_labels.classes)
    if not sign_product and are_letters and not SCORE_PREFIX.fullmatch(model):
        return "a letter may name either"
    return None


def _add_matrix(candidates: ModelCandidates, column: str, *, is_requested: bool) -> None:
    matrix = (
        candidates.source.require_matrix(column)
        if is_requested
        else candidates.source.read_matrix(column)
    )
    if matrix is None:
        candidates.skip_reasons[column] = RAGGED
    elif (
        is_requested
        or candidates.true_labels.is_matrix
        or _may_score_classes(column, matrix, candidates.true_labels)
    ):
        candidates.numeric_columns[column] = matrix
        candidates.matrices.append(column)
    else:
        candidates.skip_reasons[column] = WRONG_WIDTH


def _may_score_classes(column: str, matrix: NumericColumn, true_labels: LabelColumn) -> bool:
    """Return whether `matrix` may hold class scores rather than features.

    A feature matrix has integers, fewer columns than classes, or more than two for two classes.
    """
    if matrix.stored.dtype.kind in "biu":
        return False
    class_count, width = len(true_labels.classes), matrix.stored.shape[1]
    has_expected_width = width == 2 if class_count == 2 else width >= class_count
    return has_expected_width or column_names.suggests_prediction(column)


def has_unknown_classes(candidates: ModelCandidates, column: str) -> bool:
    """Return whether `column` predicts anything other than known classes and missing values."""
    known = {None, *candidates.true_labels.classes}.union(*candidates.class_scores.values())
    return not known.issuperset(
        map(
            candidates.true_labels.vocabulary.parse_predicted_label,
            candidates.source.read_text(column).categories,
        )
    )


def _is_predicted_label_column(
    source: FileTable, column: str, numbers: NumericColumn, true_labels: LabelColumn, *, named: bool
) -> bool:
    """Return whether `column` holds predicted labels, allowing a few unobserved classes."""
    if numbers.is_numeric and not numbers.is_integral:
        return False
    may_be_binary_scores = numbers.is_numeric and len(true_labels.classes) <= 2
    if may_be_binary_scores and len(np.unique(numbers.values[:100])) > 4:
        return False
    texts, classes = source.read_text(column), set(true_labels.classes)
    labels = [true_labels.vocabulary.parse_predicted_label(text) for text in texts.categories]
    counts = np.bincount(texts.codes)
    known_count = counts[[label in classes for label in labels]].sum()
    is_unknown = np.array([label is not None and label not in classes for label in labels], bool)
    unknown_count = counts[is_unknown].sum()
    if (
        0 < unknown_count <= known_count / _MIN_LABELS_PER_OUTLIER
        and len(classes) == 2
        and not named
    ):
        advice = "If the column holds scores, name it with --score."
        row = int(is_unknown[texts.codes].argmax())
        raise source.create_field_error(column, row, "is not a class like the others", advice)
    if may_be_binary_scores:
        return bool(known_count and not unknown_count)
    # In a small sample of many classes, most wrong predictions are of classes that no row has.
    class_indices = compute_class_indices(labels, true_labels.classes)[texts.codes]
    is_often_correct = np.sum(
        (class_indices == true_labels.class_indices) & (class_indices != NO_CLASS)
    ) > max(known_count / 2, 2)
    return bool(
        known_count > unknown_count
        or is_often_correct
        or (known_count and column_names.suggests_prediction(column))
    )


def _get_skip_reasons_by_name(
    source: FileTable, columns: list[str], true_labels: LabelColumn
) -> dict[str, str]:
    """Return skip reasons for the columns whose names exclude a model, unless values disagree."""
    classes = set(true_labels.classes)
    skipped: dict[str, str] = {}
    for column in columns:
        if not column:
            skipped[column] = "no name"
        elif true_labels.vocabulary.parse_class_name(column) in classes:
            continue
        elif column_names.ID_LIKE.fullmatch(column) or column_names.ROW_NUMBER.fullmatch(column):
            skipped[column] = "named like an id"
        elif any(
            role.fullmatch(column)
            for role in (column_names.SUBSET, column_names.WEIGHT, column_names.TIME)
        ):
            skipped[column] = "not named like a model"
    # Ids and folds are integers, so a column with such a name and fractions is a model.
    ambiguous_columns = [
        c
        for c in skipped
        if c and not column_names.WEIGHT.fullmatch(c) and not column_names.TIME.fullmatch(c)
    ]
    for column, head in source.read_head(ambiguous_columns).items():
        are_classes = (
            bool(head) and set(map(true_labels.vocabulary.parse_predicted_label, head)) <= classes
        )
        if any(map(is_fraction, head)) or (are_classes and re.search("(?i)pred", column)):
            del skipped[column]
    return skipped


def _get_skip_reason_by_values(
    column: str, numbers: NumericColumn, true_labels: LabelColumn
) -> str | None:
    """Return why the values of `column` cannot be scores, or None if they can."""
    if not numbers.is_numeric:
        return EMPTY if np.all(numbers.field_kinds == FieldKind.MISSING) else NOT_NUMBERS
    is_named = column_names.suggests_prediction(column) and not column_names.MAYBE_ID.fullmatch(
        column
    )
    if numbers.row_count <= 2 or not numbers.is_integral or is_named:
        return None
    values = numbers.values[:_ID_SAMPLE_ROW_COUNT]
    distinct_count, steps = len(np.unique(values)), np.diff(values.astype(np.float64))
    if (steps == 1).all():
        return "counts the rows"
    # Scores look like ids too if they are ranks, or the file is sorted by them.
    if compute_correlation_sign(numbers, true_labels) and not _is_sorted_by_label(true_labels):
        return None
    if column_names.MAYBE_ID.fullmatch(column):
        return "named like an id"
    is_numbering = np.isin(steps, (0, 1)).mean() > 0.9 and distinct_count >= _MIN_ROWS_FOR_ID / 2
    if (
        is_numbering
        or distinct_count == len(values) == float(values.max()) - float(values.min()) + 1
    ):
        return "counts the rows"
    if distinct_count == len(values) >= _MIN_ROWS_FOR_ID:
        return "whole numbers that all differ, like ids"
    return None


def _is_sorted_by_label(true_labels: LabelColumn) -> bool:
    return int(np.count_nonzero(np.diff(true_labels.class_indices))) < len(true_labels.classes)


def _is_free_text(
    source: FileTable, column: str, head: list[str], true_labels: LabelColumn
) -> bool:
    """Return whether the leading fields in `head` are neither numbers nor classes."""
    head = [text for text in head if not is_missing_value(text)]
    if not head or 2 * sum(map(bool, map(_NUMBER.fullmatch, head))) > len(head):
        return False
    if not set(true_labels.classes).isdisjoint(
        map(true_labels.vocabulary.parse_predicted_label, head)
    ):
        return False
    # Fields like "1,234.5" or "tensor(0.3)" may be scores, which must not be skipped silently.
    is_named = column_names.suggests_prediction(column) and not column_names.RUN.fullmatch(column)
    malformed = [
        text
        for text in head
        if _WITH_THOUSANDS.fullmatch(text) or (is_named and _IN_BRACKETS.search(text))
    ]
    if 2 * len(malformed) > len(head):
        row = source.read_text(column).find_first_row(malformed[0])
        advice = "If it is a model, save plain numbers. If not, name the models with --score."
        raise source.create_field_error(column, row, "is not a plain number", advice)
    return len(head) >= _MIN_ROWS_FOR_TEXT and not any(map(_NUMBER.fullmatch, head))
