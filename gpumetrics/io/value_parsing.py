"""Parses fields as numbers, labels or missing values: columns in SQL, single texts in Python.

The `field` parameter of each `build_*_sql` function is an SQL expression.
"""

import enum
import functools
import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inputs.data_frames import normalize_name

_MISSING_VALUE_TEXTS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?")
_BOOLEAN_TEXTS = {"false": 0, "no": 0, "true": 1, "yes": 1}
# Excludes "007" and "1e3", which are identifiers.
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,17})([.,]\d*)?([eE][+-]\d\d?)?", re.ASCII)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE]-\d+)?", re.ASCII)
_LIST = re.compile(r"\[[\d\s.eE+-]+(,[\d\s.eE+-]+)+\]", re.ASCII)
_NO_BREAK_SPACE = re.compile("[\u00a0\u2007\u202f]")
_ZERO_WIDTH = re.compile("[\u200b\u2060\ufeff]")
_LEADING_ZEROS = re.compile(r"\A0+(?=\d+\Z)", re.ASCII)

Label = int | str


class FieldKind(enum.IntEnum):
    """The classification of a field in a column that should be numeric."""

    NO_SEPARATOR = 0
    DECIMAL_POINT = 1
    DECIMAL_COMMA = 2
    POINT_OR_THOUSANDS = 3
    COMMA_OR_THOUSANDS = 4
    MAYBE_PERCENTAGE = 5  # above 1 and without the % that other fields of its column have
    MISSING = 6
    UNREADABLE = 7


def build_text_sql(field: str) -> str:
    """Return SQL for `field` as trimmed text, or NULL if it is blank."""
    return f"nullif(trim(CAST({field} AS VARCHAR), ' \t\r\n\u00a0'), '')"


def build_key_sql(field: str) -> str:
    """Return SQL for the canonical text of an id or group, whatever its type: 1.0 becomes 1."""
    text = build_text_sql(field)
    number = f"TRY_CAST({text} AS DOUBLE)"
    is_integral = f"{number} = floor({number}) AND abs({number}) < {2**53}"
    return rf"""CASE
        WHEN suffix({text}, '0') AND regexp_full_match({text}, '-?(0|[1-9]\d*)\.0+')
            THEN split_part({text}, '.', 1)
        WHEN contains({text}, '+') AND regexp_full_match({text}, '-?\d(\.\d+)?[eE]\+\d\d')
            THEN if({is_integral}, TRY_CAST({number} AS BIGINT)::VARCHAR, {text})
        WHEN suffix({text}, ' 00:00:00') THEN {text}[:-10]
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        ELSE nfc_normalize(replace({text}, chr(160), ' ')) END"""


def build_fast_number_sql(field: str) -> str:
    """Return SQL for a fast cast to DOUBLE, which is NULL for a non-standard number format."""
    # DuckDB would accept 1_000.
    return f"TRY_CAST(if(contains({field}::VARCHAR, '_'), NULL, {field}) AS DOUBLE)"


def build_number_sql(field: str) -> str:
    """Return SQL for a cast to DOUBLE that also accepts a decimal comma and a percentage."""
    text = f"replace({build_text_sql(field)}, ',', '.')"
    return build_fast_number_sql(f"regexp_replace({text}, '[ \u00a0\u202f]?%$', 'e-2')")


def build_is_percentage_sql(field: str) -> str:
    return f"coalesce(suffix({build_text_sql(field)}, '%'), false)"


def build_list_sql(field: str) -> str:
    return f"TRY_CAST({field} AS DOUBLE[])"


def build_integer_sql(field: str) -> str:
    """Return SQL for a cast to BIGINT, which is NULL unless `field` is a sign and digits."""
    return f"TRY_CAST(regexp_extract({build_text_sql(field)}, '^[+-]?\\d+$') AS BIGINT)"


def build_field_kind_sql(field: str) -> str:
    """Return SQL for the `FieldKind` of `field`."""
    text = build_text_sql(field)
    is_grouped = rf"regexp_full_match({text}, '[+-]?[1-9]\d?\d?[.,]\d{{3}}')"
    return f"""CASE
        WHEN {text} IS NULL OR lower({text}) IN {_MISSING_VALUE_TEXTS} THEN {FieldKind.MISSING}
        WHEN NOT coalesce(isfinite({build_number_sql(field)}), false) THEN {FieldKind.UNREADABLE}
        WHEN {text} LIKE '%,___' AND {is_grouped} THEN {FieldKind.COMMA_OR_THOUSANDS}
        WHEN {text} LIKE '%.___' AND {is_grouped} THEN {FieldKind.POINT_OR_THOUSANDS}
        WHEN contains({text}, '.') THEN {FieldKind.DECIMAL_POINT}
        WHEN contains({text}, ',') THEN {FieldKind.DECIMAL_COMMA}
        ELSE {FieldKind.NO_SEPARATOR} END::UTINYINT"""


def find_ambiguous_separators(kinds: HostArray, *, expects_decimal_commas: bool) -> HostArray:
    """Return a mask of fields like 1,234 and 1.234 that their column does not disambiguate."""
    has_kind = np.bincount(kinds, minlength=len(FieldKind)) > 0
    is_ambiguous = np.zeros(len(FieldKind), bool)
    is_ambiguous[FieldKind.COMMA_OR_THOUSANDS] = (
        has_kind[FieldKind.DECIMAL_POINT] or not has_kind[FieldKind.DECIMAL_COMMA]
    )
    is_ambiguous[FieldKind.POINT_OR_THOUSANDS] = has_kind[FieldKind.DECIMAL_COMMA] or (
        expects_decimal_commas
        and has_kind[FieldKind.NO_SEPARATOR]
        and not has_kind[FieldKind.DECIMAL_POINT]
    )
    return np.asarray(is_ambiguous[kinds])


def is_fraction(text: str) -> bool:
    return bool(_FRACTION.fullmatch(text))


def is_list(text: str) -> bool:
    """Return whether `text` is a list of numbers, such as "[0.1, 0.9]"."""
    return bool(_LIST.fullmatch(text))


def is_missing_value(text: str) -> bool:
    return text.lower() in _MISSING_VALUE_TEXTS


def parse_integer(text: str) -> int | None:
    """Return the value of `text` if it is an integer within int64, such as "3.0", else None."""
    if _NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return int(number) if abs(number) < 2**63 else None
    return None


def parse_integer_label(text: str) -> int | None:
    """Return the integer that a label denotes, or None. 1, 1.0, TRUE and Yes all denote 1."""
    return _BOOLEAN_TEXTS.get(text.lower(), parse_integer(text))


def canonicalize_label(text: str) -> str:
    """Return one form for texts that look identical: Unicode NFC, with ordinary spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", _NO_BREAK_SPACE.sub(" ", text))


def fold_label(text: str) -> str:
    """Return one key for texts that differ in case, width, spacing or leading zeros."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _ZERO_WIDTH.sub("", text))
    return _LEADING_ZEROS.sub("", " ".join(text.casefold().split()))


class LabelVocabulary:
    """The classes of the true labels, and the parsing of fields and column names into them."""

    def __init__(self, texts: list[str], missing: Collection[str] = ()) -> None:
        """Infer the classes from the distinct `texts` of the label column.

        If the labels are not numeric, only "" and the texts in `missing` are missing values.
        """
        self._missing_texts = missing
        label_texts = [text for text in texts if not is_missing_value(text) and text not in missing]
        numbers = set(map(parse_integer_label, label_texts))
        self.is_numeric = bool(label_texts) and (
            numbers <= {0, 1} or all(parse_integer(text) is not None for text in label_texts)
        )
        # Each class takes its name from one of the texts in the label column.
        self._by_canonical_form = {
            canonicalize_label(text): text for text in sorted(texts, reverse=True)
        }
        labels = {self.parse_true_label(text) for text in texts} - {None}
        self.classes: list[Label] = sorted(labels)  # type: ignore[arg-type]
        self._class_set = labels
        self._by_folded_form = {fold_label(str(label)): label for label in self.classes}

    def parse_true_label(self, text: str) -> Label | None:
        """Return the label that `text` denotes, or None if it is a missing value."""
        if text in self._missing_texts:
            return None
        if self.is_numeric:
            number = parse_integer_label(text)
            return number if number is not None or is_missing_value(text) else text
        number = parse_integer(text)
        if number is not None:
            return str(number)
        return self._by_canonical_form.get(canonicalize_label(text), text) or None

    def parse_ignored_label(self, text: str) -> Label:
        """Return the label that --ignore-label names, in the type of the classes if it has one."""
        number = parse_integer(text := text.strip())
        return number if self.is_numeric and number is not None else text

    def parse_class_name(self, name: str) -> Label | None:
        """Parse a column name or a substring of one as a class, matching by `fold_label`."""
        label = self.parse_true_label(name)
        if self.is_numeric:
            return label if isinstance(label, int) else None
        if label is None or label in self._class_set:
            return label
        return self._by_folded_form.get(fold_label(str(label)), label)

    def match_column_token(self, token: str) -> Label | None:
        """Parse a part of a column name as a class, also as the library matches names to labels.

        The library ignores separators, so "not_spam" and "notSpam" name the class "Not spam".
        """
        label = self.parse_class_name(token)
        if self.is_numeric or label in self._class_set:
            return label
        return self._by_normalized_name.get(normalize_name(token), label)

    @functools.cached_property
    def _by_normalized_name(self) -> dict[str, Label]:
        classes_by_name = {normalize_name(label): label for label in self.classes}
        is_unambiguous = len(classes_by_name) == len(self.classes) and "" not in classes_by_name
        return classes_by_name if is_unambiguous else {}

    def parse_predicted_label(self, text: str) -> Label | None:
        """Parse a predicted label. "NA" is missing unless it is a class of the true labels."""
        label = self.parse_class_name(_LEADING_ZEROS.sub("", text) if self.is_numeric else text)
        if label not in self._class_set and is_missing_value(text):
            return None
        return self.parse_true_label(text) if label is None else label
