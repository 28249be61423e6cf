"""Class labels: their encoding, the positive class, relevance grades and padding labels."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpumetrics.backends.protocol import Array, Backend, HostArray, LabelPairs, to_host
from gpumetrics.backends.value_range import ValueRange, is_float
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import Column, ScoreColumn, validate_columns
from gpumetrics.inputs.encoding import get_categories, to_exact_array
from gpumetrics.inputs.options import to_python_scalar
from gpumetrics.messages import Message
from gpumetrics.utils.formatting import format_list

_INTEGER_DTYPES = [np.dtype(name) for name in ("u1", "i1", "u2", "i2", "i4", "i8", "u8")]
# Each pair is (negative, positive).
_KNOWN_PAIRS = [(0, 1), (-1, 1), ("false", "true"), ("no", "yes"), ("0", "1"), ("-1", "1")]
LOW_PADDING_LABELS = {-100, -999, -9999}
_HIGH_PADDING_LABELS = {255, 65535}
# If class indices reach this fraction of a high padding label, that label may be a class too.
_NEAR_PADDING_FRACTION = 0.8


class UnknownPositiveError(InputError):
    """Neither `pos_label` nor a convention determines which of two classes is positive."""


class HasClasses(Protocol):
    """The properties of a label argument that class inference reads."""

    @property
    def name(self) -> str: ...

    @property
    def classes(self) -> list[Any]:
        """The distinct labels that occur, sorted."""

    @property
    def categories(self) -> list[Any] | None:
        """The classes in the order that a categorical dtype declares."""


class ObservedClasses(NamedTuple):
    name: str
    classes: list[Any]
    categories: list[Any] | None = None


class EncodedLabels(Column):
    """A label column. Validation leaves integer codes: labels, or indices into `dictionary`."""

    _codes: list[int] | None = None
    categories: list[Any] | None = None

    @classmethod
    def from_argument(
        cls, backend: Backend, name: str, value: Any, *, matrix: bool = False
    ) -> Self:
        labels = super().from_argument(backend, name, value, matrix=matrix)
        if labels is not value and type(value) is not np.ndarray:
            labels.categories = get_categories(value)
        return labels

    def with_values(self, backend: Backend, values: Array) -> Self:
        labels = super().with_values(backend, values)
        labels._codes = None
        return labels

    def validate_range(self, value_range: ValueRange) -> None:
        if self.dictionary is not None:
            self.set_value_range(value_range)
            return
        super().validate_range(value_range)
        if not is_float(value_range.dtype):
            return
        if not value_range.is_integral:
            values = self.to_float64()
            location, value = self.find_first(self.backend.xp.floor(values) != values)
            raise InputError(
                "fractional_label",
                "{argument} must hold class labels, but has the fraction {value:.6g} {location}. "
                "Are these scores?",
                argument=self.name,
                value=value,
                location=location,
            )
        low, high = int(value_range.minimum), int(value_range.maximum)
        self.set_value_range(ValueRange(select_integer_dtype(low, high, self.name), low, high))
        self.values = self.values.astype(self.value_range.dtype)

    @property
    def codes(self) -> list[int]:
        """The distinct codes that occur, sorted."""
        if self._codes is None:
            self._codes = self._find_codes()
        return self._codes

    def _find_codes(self) -> list[int]:
        low, high = self.value_range.min_bits, self.value_range.max_bits
        if high - low <= 1 or self.dictionary is not None:
            return list(range(low, high + 1))
        values = self.values.reshape(-1)
        if not is_narrow_range(low, high, len(values)):
            return list(to_host(compute_sorted_distinct(self.backend.xp, values)).tolist())
        counts = count_values(self.backend, values, range(low, high + 1))
        return [low + offset for offset in counts.nonzero()[0].tolist()]

    @property
    def classes(self) -> list[Any]:
        """The distinct labels that occur, sorted, with the type of the input."""
        labels = np.array(self.codes, self.dtype) if self.dictionary is None else self.dictionary
        return list(labels.tolist())

    def get_code(self, label: Any) -> int | None:
        """Return the code of `label`, or None if it does not occur."""
        labels = self.codes if self.dictionary is None else self.dictionary.tolist()
        label = to_python_scalar(label)
        return self.codes[labels.index(label)] if label in labels else None

    def remap_codes(self, new_codes: list[int]) -> Array:
        """Return the values with each of `codes` replaced by its entry in `new_codes`."""
        if new_codes == self.codes and self.values.dtype.kind != "b":
            return self.values
        table = np.array(new_codes, select_integer_dtype(0, max(new_codes), self.name))
        low, high = self.value_range.min_bits, self.value_range.max_bits
        if not is_narrow_range(low, high, self.values.size):
            codes = self.backend.to_backend_array(np.array(self.codes, self.values.dtype))
            return self.backend.to_backend_array(table).take(
                self.backend.xp.searchsorted(codes, self.values)
            )
        lookup = np.zeros(high - low + 1, table.dtype)
        lookup[[code - low for code in self.codes]] = table
        return apply_lookup_table(self.backend, lookup, self.values, low)

    def validate_indicators(self) -> None:
        """Raise unless all values are 0 or 1, as those of a label matrix must be."""
        if (
            self.dictionary is not None
            or self.value_range.min_bits < 0
            or self.value_range.max_bits > 1
        ):
            raise InputError(
                "not_indicator_matrix",
                "{argument} is a matrix, so it must hold only 0 and 1, but has the values "
                "{values}.",
                argument=self.name,
                values=format_list(self.classes),
            )

    def validate_binary(self, remedy: str = "") -> None:
        if len(self.codes) > 2:
            validate_binary_classes(self, remedy)

    def get_positive_code(self, pos_label: Any) -> int | None:
        """Return the code of the positive class of binary labels, or None if no row has it."""
        return self.get_code(resolve_binary_classes(self.name, self.classes, pos_label)[1])

    def get_scorer_positive_code(self, pos_label: Any) -> int | None:
        """Return the positive code for a function that `make_scorer` may call.

        A scorer passes the scores of the greater label, so raise if by convention that label is the
        negative one.
        """
        code = self.get_positive_code(pos_label)
        if pos_label is None and code is not None and code != self.codes[-1]:
            conventional, greater = self.classes
            raise InputError(
                "ambiguous_scorer_positive",
                "{conventional!r} reads as the positive class of {argument}, but {greater!r} "
                "sorts last, so scikit-learn takes that. Say whose scores these are with "
                "{@pos_label}.",
                conventional=conventional,
                argument=self.name,
                greater=greater,
            )
        return code


def has_text_classes(labels: HasClasses) -> bool:
    return isinstance(labels.classes[0], str | bytes)


def validate_binary_classes(labels: HasClasses, remedy: str = "") -> None:
    if len(classes := labels.classes) > 2:
        raise InputError(
            "not_binary",
            "{argument} must be binary, but has {class_count:,} classes: "
            "{classes}.{separator}{remedy}",
            argument=labels.name,
            class_count=len(classes),
            classes=format_list(classes),
            separator=" " * bool(remedy),
            remedy=remedy,
        )


def resolve_binary_classes(name: str, classes: list[Any], pos_label: Any) -> list[Any]:
    """Return the negative and the positive label, given the one or two `classes` that occur.

    The negative label is None if it neither occurs nor follows from a convention.
    """
    if (pos_label := to_python_scalar(pos_label)) is not None:
        validate_pos_label(pos_label, classes)
    if (known_pair := find_known_pair(classes, pos_label)) is not None:
        return known_pair[::-1] if pos_label == known_pair[0] else known_pair
    if pos_label is None:
        raise UnknownPositiveError(
            "unknown_positive",
            "{argument} has the classes {classes}. Say which is positive with {@pos_label}.",
            argument=name,
            classes=format_list(classes),
        )
    return [next((label for label in classes if label != pos_label), None), pos_label]


def find_known_pair(classes: list[Any], pos_label: Any = None) -> list[Any] | None:
    """Return the conventional negative and positive labels that cover `classes` and `pos_label`."""
    label_by_key = {label.lower() if isinstance(label, str) else label: label for label in classes}
    for pair in _KNOWN_PAIRS:
        if len(label_by_key) == len(classes) and set(label_by_key) <= set(pair):
            known_pair = [label_by_key.get(label, label) for label in pair]
            if pos_label is None or pos_label in known_pair:
                return known_pair
    return None


def validate_pos_label(pos_label: Any, classes: list[Any]) -> None:
    """Raise if `pos_label` is not in `classes`.

    It may be absent if only one class occurs, unless it is another spelling of that class.
    """
    if pos_label not in classes and (
        len(classes) > 1 or canonicalize_label(pos_label) == canonicalize_label(classes[0])
    ):
        raise InputError(
            "invalid_pos_label",
            "{@pos_label=}{value} is not one of the classes: {classes}.",
            value=repr(pos_label),
            classes=format_list(classes),
        )


def canonicalize_label(label: Any) -> str:
    """Return the canonical text of `label`, which is equal for 1, "1.0" and " True"."""
    text = str(label).strip().casefold().removesuffix(".0")
    return {"false": "0", "true": "1"}.get(text, text)


def count_values(backend: Backend, integers: Array, values: range) -> HostArray:
    """Return the histogram of `integers` over the narrow range `values`."""
    counts: HostArray = backend.count_class_outcomes(LabelPairs(integers, integers, values))[0]
    return counts


def apply_lookup_table(backend: Backend, table: HostArray, codes: Array, low: int) -> Array:
    """Return `table[codes - low]`, for `codes` of any integer dtype."""
    # Modular arithmetic is correct here, even for uint64 beyond the range of int64.
    start = np.array(low % 2**64, np.uint64).view(np.int64)[()]
    lookup = backend.to_backend_array(table)
    return backend.map_row_blocks(lambda block: lookup.take(block.astype(np.int64) - start), codes)


def compute_sorted_distinct(xp: Any, integers: Array) -> Array:
    """Return the sorted distinct values, several times faster than the hash-based np.unique."""
    (values := integers.copy()).sort()
    return xp.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def to_label_array(labels: Any) -> HostArray:
    """Return the `labels` argument as a non-empty 1-D array."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    label_array = to_exact_array(list(labels)) if isinstance(labels, Iterable) else np.array(labels)
    if label_array.ndim != 1 or not len(label_array):
        raise InputError("invalid_labels", "labels must be a list of at least one label.")
    return label_array


def to_label_list(labels: Any) -> list[Any]:
    """Return the `labels` argument as a list, which may mix text and numbers."""
    values: list[Any] = to_label_array(labels).tolist()
    return list(map(to_python_scalar, labels)) if type(labels) is list else values


def is_narrow_range(low: int, high: int, row_count: int) -> bool:
    """Return whether a lookup table from `low` to `high` is cheap relative to `row_count`."""
    return high - low < min(max(row_count, 1 << 12), 1 << 26)


def select_integer_dtype(low: int, high: int, name: str) -> np.dtype[Any]:
    """Return the smallest integer dtype that holds `low` and `high`."""
    for dtype in _INTEGER_DTYPES:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return dtype
    raise InputError(
        "label_overflow",
        "The labels in {argument} run from {low:.3g} to {high:.3g}: too far for 64 bits.",
        argument=name,
        low=low,
        high=high,
    )


def binarize_grades(true_labels: EncodedLabels) -> tuple[EncodedLabels, ScoreColumn | None]:
    """Return binary labels and, if `true_labels` holds graded relevance, those grades.

    Any grade above 0 is positive.
    """
    if true_labels.dictionary is not None or true_labels.values.ndim > 1:
        return true_labels, None
    validate_columns(
        grades := ScoreColumn(true_labels.backend, true_labels.name, true_labels.values)
    )
    value_range = grades.value_range
    if value_range.is_integral and value_range.minimum >= -1 and value_range.maximum <= 1:
        return true_labels, None
    if value_range.minimum < 0:
        location, value = grades.find_first(grades.to_float64() < 0)
        raise InputError(
            "negative_grade",
            "With {@queries}, {@y_true} holds grades from 0 up, but has {value} {location}.",
            value=value,
            location=location,
        )
    is_relevant = (grades.values if value_range.dtype.kind in "iu" else grades.to_float64()) > 0
    return EncodedLabels(true_labels.backend, true_labels.name, is_relevant.view("u1")), grades


def validate_no_low_padding(true_labels: HasClasses) -> None:
    """Raise for a conventional negative padding label, such as -100.

    It counts as a class if its negation occurs, or another label below -1 that is not padding.
    """
    if not has_text_classes(true_labels) and true_labels.classes[0] in LOW_PADDING_LABELS:
        padding_label, *other_labels = true_labels.classes
        if (
            other_labels
            and -padding_label not in other_labels
            and all(label >= -1 or label in LOW_PADDING_LABELS for label in other_labels)
        ):
            raise _create_padding_error(true_labels, padding_label)


def validate_no_padding_for_scores(true_labels: HasClasses, column_count: int) -> None:
    """Raise for a padding label, where the predictions are `column_count` scores per row.

    Pass 2 for a single score column. A mask of 0 and 255 is binary.
    """
    validate_no_low_padding(true_labels)
    if not has_text_classes(true_labels) and true_labels.classes[-1] in _HIGH_PADDING_LABELS:
        *other_labels, padding_label = true_labels.classes
        is_mask = other_labels == [0] and column_count == 2
        if (
            other_labels
            and not is_mask
            and other_labels[-1] < min(column_count, padding_label - 1)
            and column_count <= padding_label
        ):
            raise _create_padding_error(true_labels, padding_label)


def validate_no_padding_for_labels(true_labels: HasClasses, predictions: HasClasses) -> None:
    """Raise for a padding label, using the fact that a model does not predict it.

    Both arguments are text, or both are numbers.
    """
    validate_no_low_padding(true_labels)
    if has_text_classes(true_labels):
        return
    low, padding_label = true_labels.classes[0], true_labels.classes[-1]
    is_lone_negative = len(true_labels.classes) > 2 and low < 0 <= true_labels.classes[1]
    if (
        is_lone_negative and padding_label != -low and predictions.classes[0] >= 0
    ):  # -1, 0 and 1 are signs.
        raise _create_padding_error(true_labels, low)
    if padding_label in _HIGH_PADDING_LABELS:
        other_labels = {*true_labels.classes, *predictions.classes} - {padding_label}
        highest = max(other_labels, default=0)
        # The predictions may have been masked too. Gray levels, unlike class indices, are sparse.
        is_predicted_class = padding_label in predictions.classes and highest >= 2 * len(
            other_labels
        )
        if 0 < highest < _NEAR_PADDING_FRACTION * padding_label and not is_predicted_class:
            raise _create_padding_error(true_labels, padding_label)


def _create_padding_error(true_labels: HasClasses, padding_label: int) -> InputError:
    return InputError(
        "padding_label",
        "{argument} has the label {label}, which looks like padding and not like a class. Pass it "
        "as {@ignore_index} or, if it is a class, {remedy}.",
        argument=true_labels.name,
        label=int(padding_label),
        remedy=Message("remedy.list_padding_as_class", "list all the classes in labels"),
    )
