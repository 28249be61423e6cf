"""Reads the true labels, and determines the classes and the positive class.

Rejects fields that are not classes: headers, comments, totals, objects and lists.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset.column_names import split_model_and_class, suggests_truth
from gpumetrics.dataset.join import AlignedTable
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.inputs.labels import resolve_binary_classes
from gpumetrics.io.readers.csv import CsvShard
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import (
    Label,
    LabelVocabulary,
    canonicalize_label,
    fold_label,
    is_fraction,
    is_missing_value,
    parse_integer,
    parse_integer_label,
)

_COMMENT = re.compile(r"(#+|//)\s+\S.*|\(\d+ rows?( affected)?\)", re.DOTALL)
# These may be classes, unless they occur only in the last row of a file.
_FOOTER = re.compile(r"(?i)#.+|[-=*_`]{3,}.*|eof|end of .+|\d+ (rows?|records?)\b.*|\x1a")
_OBJECT, _LIST = re.compile(r"\{.*\}", re.DOTALL), re.compile(r"\[.*\]", re.DOTALL)

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")
# From this row count, a single text label among numeric ones is not a class.
_MIN_ROWS_FOR_OUTLIER = 10
NO_CLASS = -1


class LabelColumn(NamedTuple):
    """The parsed true labels, against which the roles of the other columns are detected."""

    column: str
    vocabulary: LabelVocabulary
    positive_class: Label | None  # from --positive
    class_indices: HostArray  # each source row's index in `classes`, or NO_CLASS
    is_matrix: bool = False  # whether each row has several labels, which `compare` parses

    @classmethod
    def from_matrix(cls, column: str, row_count: int) -> Self:
        return cls(
            column, LabelVocabulary([]), None, np.full(row_count, NO_CLASS, np.int8), is_matrix=True
        )

    @property
    def classes(self) -> list[Label]:
        return self.vocabulary.classes

    def get_binary_classes(self) -> list[Label]:
        """Return the negative class, then the positive one."""
        return resolve_binary_classes(f"column {self.column!r}", self.classes, self.positive_class)


def compute_class_indices(labels: Iterable[Label | None], classes: list[Label]) -> HostArray:
    """Return the index of each label in `classes`, or `NO_CLASS`."""
    indices: dict[Label | None, int] = {label: index for index, label in enumerate(classes)}
    dtype = np.min_scalar_type(-len(classes) - 1)
    return np.array([indices.get(label, NO_CLASS) for label in labels], dtype)


def find_ignored_texts(texts: list[str], option_value: str | None) -> set[str]:
    """Return the `texts` that denote the same label as `option_value`, from --ignore-label."""
    if option_value is None:
        return set()
    number = parse_integer(option_value := option_value.strip())
    return {
        text
        for text in texts
        if canonicalize_label(text) == canonicalize_label(option_value)
        or (number is not None and parse_integer(text) == number)
    }


def read_label_column(
    table: AlignedTable,
    column: str,
    sources: list[FileTable],
    option_value: str | None,
    ignored: set[str],
) -> LabelColumn:
    """Validate and parse the labels in `column`. `option_value` is that of --positive."""
    validate_label_fields(table.source, column, ignored)
    vocabulary = _read_vocabulary(table.source, column, sources, option_value, ignored)
    positive = None if option_value is None else vocabulary.parse_class_name(option_value.strip())
    labels = table.source.read_text(column)
    class_indices = compute_class_indices(
        map(vocabulary.parse_true_label, labels.categories), vocabulary.classes
    )
    return LabelColumn(
        column,
        vocabulary,
        option_value if positive is None else positive,
        class_indices[table.to_truth_order(labels.codes)],
    )


def _read_vocabulary(
    label_source: FileTable,
    column: str,
    sources: list[FileTable],
    positive: str | None,
    ignored: set[str],
) -> LabelVocabulary:
    """Return the vocabulary of the labels in `column`.

    A text such as "NA" is a missing value, unless it is one of two classes, is the positive class,
    or occurs in a model's predictions or column names.
    """
    _validate_no_outlier_label(
        label_source, column, labels := label_source.read_text(column), ignored
    )
    vocabulary = LabelVocabulary(labels.categories, ignored)
    ambiguous = {c for c in vocabulary.classes if isinstance(c, str) and is_missing_value(c)}
    if not ambiguous or len(vocabulary.classes) - len(ambiguous) < 2:
        return vocabulary
    confirmed: set[Label | None] = {positive}
    for source in sources:
        others = [name for name in source.columns if source is not label_source or name != column]
        confirmed |= {
            label for name in others for _, label in split_model_and_class(name, vocabulary)
        }
        for name, head in source.read_head(others).items():
            if (set(map(vocabulary.parse_class_name, head)) - ambiguous) & set(vocabulary.classes):
                confirmed |= set(
                    map(vocabulary.parse_class_name, source.read_text(name).categories)
                )
    return LabelVocabulary(labels.categories, missing=(ambiguous - confirmed) | ignored)


def _validate_no_outlier_label(
    source: FileTable, column: str, labels: CategoricalColumn, ignored: set[str]
) -> None:
    """Raise if the last label is a total, or if a single label is text among numbers."""
    counts, last_code = np.bincount(labels.codes), int(labels.codes[-1])
    numbers = list(map(parse_integer_label, labels.categories))
    text_codes = [
        code
        for code, text in enumerate(labels.categories)
        if numbers[code] is None and not is_missing_value(text) and text not in ignored
    ]
    outlier_code = None
    if counts[last_code] == 1 and labels.categories[last_code] not in ignored:
        others = [
            (number, int(counts[code])) for code, number in enumerate(numbers) if code != last_code
        ]
        total = sum(number * count for number, count in others if number)
        is_column_sum = numbers[last_code] == total and total > len(others)
        if is_column_sum or _TOTAL.fullmatch(labels.categories[last_code]):
            outlier_code = last_code
    if len(labels.codes) >= _MIN_ROWS_FOR_OUTLIER and counts[text_codes].sum() == 1:
        outlier_code = text_codes[0]
    if outlier_code is not None:
        row = labels.find_first_row(labels.categories[outlier_code])
        raise source.create_field_error(column, row, "is not a class like the others")


def validate_label_fields(source: FileTable, column: str, ignored: Collection[str]) -> None:
    """Raise if a field of `column` is not a class. `ignored` has the texts of --ignore-label."""
    labels = source.read_text(column)
    texts = [
        text for text in labels.categories if not is_missing_value(text) and text not in ignored
    ]
    _validate_scalars(source, column, labels, texts)
    if source.is_array_file:
        return
    column_key = fold_label(column)
    if name := next((text for text in texts if fold_label(text) == column_key), None):
        if _is_repeated_header(source, column, labels, name):
            raise _create_header_error(source, column, labels.find_first_row(name))
        if isinstance(source.shards[0], CsvShard) and _is_header_data(source, column, texts):
            raise InputError(
                "label_in_header",
                "{source} may have no header: {column!r} is one of the labels, and the other cells "
                "of its first row look like data. Add a first row that names the columns or, if "
                "that row is the header, rename the column of labels.",
                source=source.name,
                column=column,
            )
    _validate_no_reordered_header(source, column, labels, texts)
    _validate_no_comments(source, column, labels, texts)


def _validate_scalars(
    source: FileTable, column: str, labels: CategoricalColumn, texts: list[str]
) -> None:
    objects = list(filter(_OBJECT.fullmatch, texts))
    lists = [text for text in texts if "," in text and _LIST.fullmatch(text)]
    if 2 * len(objects) > len(texts):
        advice = "Save the field that holds the class as a column, and name it with --label."
        raise source.create_field_error(
            column, labels.find_first_row(objects[0]), "is an object", advice, is_isolated=False
        )
    if lists and all(map(_LIST.fullmatch, texts)):
        advice = (
            "Name a column with one class in each row with --label. For several labels in a row, "
            "save a matrix of 0 and 1 as an array or in Parquet."
        )
        raise source.create_field_error(
            column, labels.find_first_row(lists[0]), "is a list", advice, is_isolated=False
        )


def _is_header_data(source: FileTable, label_column: str, classes: list[str]) -> bool:
    """Return whether the names of the other columns resemble the fields below them."""
    if source.columns == [str(index) for index in range(len(source.columns))]:
        return False  # pandas numbers unnamed columns from 0.
    others = [c for c in source.columns if c != label_column and c not in source.partition_keys]
    has_evidence = False
    for column, fields in source.read_head(others).items():
        is_numeric = 2 * sum(map(_is_number, fields)) > len(fields)
        if is_numeric and column and not _is_number(column):
            return False
        has_evidence |= bool(column) and (is_numeric or column in fields or column in classes)
    return has_evidence


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s?%?", text)) or is_fraction(text)


def _is_repeated_header(
    source: FileTable, column: str, labels: CategoricalColumn, name: str
) -> bool:
    """Return whether the rows with the label `name` are repeated headers.

    `name` equals the name of its column, which a real class such as "spam" may also do.
    """
    rows = np.flatnonzero(labels.codes == labels.categories.index(name))
    others = [c for c in source.columns if c and c != column and source.is_in_every_shard(c)]
    others = [c for c in others if not source.is_list_column(c)]
    # A column whose name is a label may be data: the first row of a file with no header.
    named_columns = [
        other for other in others if other not in labels.categories and not _is_number(other)
    ]
    if any(source.match_fields(other, _escape_re2(other))[rows].any() for other in named_columns):
        return True
    # The header of a second file may name its other columns differently.
    data_pattern = "|".join([r"[+-]?[.,]?\d.*", *map(_escape_re2, labels.categories)])
    if any(source.match_fields(other, data_pattern)[rows].any() for other in others):
        return False
    classes = [text for text in labels.categories if text != name and not is_missing_value(text)]
    is_among_numbers = all(parse_integer_label(text) is not None for text in classes)
    is_unlikely_class = suggests_truth(name, "") or is_among_numbers or len(rows) == 1
    return len(classes) > 1 and is_unlikely_class and parse_integer_label(name) is None


def _validate_no_reordered_header(
    source: FileTable, column: str, labels: CategoricalColumn, texts: list[str]
) -> None:
    """Raise if a row is a repeated header whose columns are in another order."""
    names = [text for text in texts if text != column and text in source.columns]
    names = [
        name for name in names if source.is_in_every_shard(name) and not source.is_list_column(name)
    ]
    for name in filter(source.is_text, names):
        is_header = source.match_fields(name, _escape_re2(column))
        if (is_header := is_header & (labels.codes == labels.categories.index(name))).any():
            raise _create_header_error(source, column, int(is_header.argmax()))


def _create_header_error(source: FileTable, column: str, row: int) -> InputError:
    advice = "Remove that row. To read several files as one table, pass a glob in quotes."
    return source.create_field_error(column, row, "repeats the header", advice, is_isolated=False)


def _validate_no_comments(
    source: FileTable, column: str, labels: CategoricalColumn, texts: list[str]
) -> None:
    comments = list(filter(_COMMENT.fullmatch, texts))
    if footers := list(filter(_FOOTER.fullmatch, texts)):
        last_rows = np.unique(
            np.cumsum([shard.row_count for shard in source.shards if shard.row_count]) - 1
        )
        body_texts = {
            labels.categories[code] for code in np.unique(np.delete(labels.codes, last_rows))
        }
        if not any(map(_FOOTER.fullmatch, body_texts)):
            comments += footers
    if comments and len(set(comments)) < len(texts):
        advice = "Remove that row or, if it is a class, rename it."
        row = labels.find_first_row(comments[0])
        raise source.create_field_error(
            column, row, "is a comment or a footer", advice, is_isolated=False
        )


def _escape_re2(text: str) -> str:
    """Escape `text` for RE2, which rejects the escaped spaces of `re.escape`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
