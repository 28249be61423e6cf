"""Array arguments with a value per row, and the validation that all of them share."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpumetrics.backends.protocol import MAX_ROWS, Array, Backend, HostArray, to_host
from gpumetrics.backends.value_range import (
    ValueRange,
    bfloat16_bits_to_float32,
    is_float,
    to_ordered_bits,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import is_bfloat16, locate_first
from gpumetrics.inputs.encoding import load_values

# Rounding can leave a probability this far outside [0, 1].
PROBABILITY_TOLERANCE = 1e-4


class Column:
    """One array argument on a backend. Validation computes its `value_range`."""

    _value_range: ValueRange | None = None
    keeps_bfloat16 = False

    def __init__(
        self,
        backend: Backend,
        name: str,
        values: Array,
        dictionary: HostArray | None = None,
        *,
        matrix: bool = False,
    ) -> None:
        """Validate the shape and dtype of `values`, which may be 2-D if `matrix` is true.

        Text is dictionary-encoded: `values` then holds indices into `dictionary`.
        """
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if not 1 <= values.ndim <= 1 + matrix:
            expected_ndim = "1-D or 2-D" if matrix else "1-D"
            raise InputError(
                "invalid_ndim",
                "{argument} must be a {expected} array, but has shape {shape}.",
                argument=name,
                expected=expected_ndim,
                shape=values.shape,
            )
        if values.size == 0:
            raise InputError(
                "empty_input",
                "{argument} has no {axis}.",
                argument=name,
                axis="columns" if len(values) else "rows",
            )
        if len(values) > MAX_ROWS:
            raise InputError(
                "too_many_rows",
                "{argument} has {row_count:,} rows. One call takes up to {max_rows:,}: pass them "
                "in batches to an Evaluator.",
                argument=name,
                row_count=len(values),
                max_rows=MAX_ROWS,
            )
        if values.itemsize > 8 or not (values.dtype.kind in "biuf" or is_bfloat16(values.dtype)):
            raise InputError(
                "unsupported_dtype",
                "{argument} has dtype {dtype}. Numbers must be bool, integers, or floats of up to "
                "64 bits.",
                argument=name,
                dtype=str(values.dtype),
            )
        self.backend = backend
        self.name = name
        self.values = backend.to_backend_array(values)
        if not self.keeps_bfloat16:
            self.values = self.to_native_dtype()
        self.dictionary = dictionary
        self.dtype = self.values.dtype  # of the input; validation may cast the values

    @property
    def is_validated(self) -> bool:
        return self._value_range is not None

    @property
    def value_range(self) -> ValueRange:
        assert self._value_range is not None, "The column is not validated."
        return self._value_range

    def set_value_range(self, value_range: ValueRange) -> None:
        """Mark the column as validated, without inspecting its values."""
        self._value_range = value_range

    @classmethod
    def from_argument(
        cls, backend: Backend, name: str, value: Any, *, matrix: bool = False
    ) -> Self:
        if isinstance(value, cls):
            return value
        values, dictionary = load_values(value, name, backend)
        return cls(backend, name, values, dictionary, matrix=matrix)

    def with_values(self, backend: Backend, values: Array) -> Self:
        """Return a copy that holds `values`, which the value range and dictionary must cover."""
        column = object.__new__(type(self))
        vars(column).update(vars(self))  # A shallow copy, without the overhead of `copy.copy`.
        column.backend, column.values = backend, backend.to_backend_array(values)
        return column

    def validate_range(self, value_range: ValueRange) -> None:
        """Store `value_range` and mark the column as validated, or raise for invalid values."""
        if self.dictionary is not None:
            first_text = self.dictionary[int(self.values.reshape(-1)[0])].item()
            raise InputError(
                "unexpected_text",
                "{argument} must hold numbers, but has text at row 0: {value!r}.",
                argument=self.name,
                value=first_text,
            )
        if not value_range.is_finite:
            location, value = self.find_first(~self.backend.xp.isfinite(self.to_float64()))
            cause = "a missing value (NaN)" if math.isnan(value) else f"an infinite value ({value})"
            raise InputError(
                "non_finite_value",
                "{argument} has {cause} {location}.",
                argument=self.name,
                cause=cause,
                location=location,
            )
        if (
            value_range.dtype.kind == "b" and value_range.max_bits > 1
        ):  # Pillow's True is the byte 255.
            self.values = self.values.view(np.uint8) != 0
            value_range = value_range._replace(min_bits=min(value_range.min_bits, 1), max_bits=1)
        self.set_value_range(value_range)

    def find_first(self, mask: Array) -> tuple[str, Any]:
        """Return the location, as text, and the value of the first element where `mask` is true."""
        location, index = locate_first(mask.reshape(self.values.shape))
        return location, to_host(self.values[index[0] : index[0] + 1])[0, *index[1:]].item()

    def to_native_dtype(self) -> Array:
        """Return the values in a native NumPy dtype: bfloat16 is cast to float32."""
        if self.values.dtype.kind != "V":
            return self.values
        return bfloat16_bits_to_float32(self.values.view(np.uint16))

    def to_float64(self) -> Array:
        """Return the values as float64, in which no backend flushes subnormals to zero."""
        return self.backend.to_float64(self.values)


class ScoreColumn(Column):
    keeps_bfloat16 = True

    @property
    def are_probabilities(self) -> bool:
        value_range = self.value_range
        return (
            value_range.minimum >= -PROBABILITY_TOLERANCE
            and value_range.maximum <= 1 + PROBABILITY_TOLERANCE
        )

    def validate_probabilities(self, tolerance: float = 0) -> None:
        if self.value_range.minimum < -tolerance or self.value_range.maximum > 1 + tolerance:
            values = self.to_float64()
            location, value = self.find_first((values < -tolerance) | (values > 1 + tolerance))
            raise InputError(
                "not_probabilities",
                "{argument} must hold probabilities, but has {value} {location}.",
                argument=self.name,
                value=value,
                location=location,
            )

    def compute_threshold_bits(self, threshold: float) -> int:
        """Return the ordered bits of `threshold`, rounded to the dtype of the scores.

        The result may exceed the bits of every score.
        """
        if math.isinf(threshold):
            return self.value_range.max_bits + 1 if threshold > 0 else self.value_range.min_bits
        dtype = self.values.dtype
        if not is_float(dtype):
            return max(math.ceil(threshold), self.value_range.min_bits)
        with np.errstate(over="ignore", under="ignore"):
            rounded = float(np.array(threshold, dtype))
        if math.isinf(rounded) or (rounded == 0) != (threshold == 0):
            raise InputError(
                "threshold_not_representable",
                "{@threshold} {threshold} would become {rounded} in {dtype}, the type of "
                "{argument}.",
                threshold=threshold,
                rounded=rounded,
                dtype=str(dtype),
                argument=self.name,
            )
        return to_ordered_bits(rounded, dtype)

    def compute_ceiling_bits(self, bound: float) -> int:
        """Return the ordered bits of the lowest representable score that is at least `bound`."""
        dtype = self.values.dtype
        if not is_float(dtype):
            return self.compute_threshold_bits(bound)
        rounded = float(np.array(bound, dtype))
        return to_ordered_bits(rounded, dtype) + (rounded < bound)


class WeightColumn(Column):
    """Sample weights. Validation casts the values to float64."""

    may_be_zero = False

    def validate_range(self, value_range: ValueRange) -> None:
        super().validate_range(value_range)
        self.values = self.to_float64()
        if value_range.min_bits < 0:
            location, value = self.find_first(self.values < 0)
            raise InputError(
                "negative_weight",
                "{argument} has a negative value ({value}) {location}.",
                argument=self.name,
                value=value,
                location=location,
            )
        if value_range.max_bits == 0 and not self.may_be_zero:
            raise InputError("zero_weights", "{argument} is zero in every row.", argument=self.name)
        if math.isinf(value_range.maximum * len(self.values)):
            raise InputError(
                "weight_overflow",
                "{argument} reaches {maximum}, so its sum could overflow. Scale the weights down.",
                argument=self.name,
                maximum=value_range.maximum,
            )

    @property
    def has_zeros(self) -> bool:
        return self.value_range.min_bits == 0

    @property
    def are_counts(self) -> bool:
        """Whether the input had an integer dtype, and its sum is exact in float64."""
        return (
            self.value_range.dtype.kind != "f"
            and self.value_range.max_bits * len(self.values) <= 2**53
        )

    def to_scaled(self) -> Array:
        """Return the weights scaled by a power of two, so that products of sums cannot overflow."""
        scale = 2.0**-self.half_exponent
        return self.values * scale * scale if self.half_exponent else self.values

    @property
    def half_exponent(self) -> int:
        """Half the exponent of the scaling factor, which could overflow if applied in one step."""
        _, exponent = math.frexp(self.value_range.maximum)
        return 0 if abs(exponent) < 64 else exponent // 2


def unscale_counts(
    weighted_counts: Array, weights: WeightColumn | None, *, as_counts: bool = True
) -> Array:
    """Convert sums of scaled weights to sums of the original `weights`.

    With `as_counts`, integer weights give an integer result.
    """
    if weights is None:
        return weighted_counts
    return apply_weight_scale(
        weighted_counts, weights.half_exponent, as_counts and weights.are_counts
    )


def apply_weight_scale(weighted_counts: Array, half_exponent: int, are_counts: bool) -> Array:
    scale = 2.0**half_exponent
    return weighted_counts.astype(np.int64) if are_counts else weighted_counts * scale * scale


def load_optional_weights(backend: Backend, value: Any) -> WeightColumn | None:
    return None if value is None else WeightColumn.from_argument(backend, "sample_weight", value)


def validate_columns(first: Column, *others: Column | None) -> None:
    """Raise for unequal lengths or invalid values.

    The value ranges of all unvalidated columns are computed in one backend call.
    """
    unvalidated, arrays = [], []
    for column in (first, *others):
        if column is not None:
            validate_equal_lengths(first, column)
            if not column.is_validated:
                unvalidated.append(column)
                arrays.append(column.values)
    for index, value_range in enumerate(first.backend.compute_value_ranges(*arrays)):
        unvalidated[index].validate_range(value_range)


def compute_validated_sum(compute_sum: Callable[[], Array], *columns: Column) -> HostArray:
    """Return `compute_sum()`, and validate `columns` only if the result is not finite.

    `compute_sum` must propagate every NaN and infinity in the columns.
    """
    for column in columns:
        validate_equal_lengths(columns[0], column)
        if column.dictionary is not None:
            validate_columns(column)
    if not np.isfinite(total := to_host(compute_sum())).all():
        validate_columns(*columns)
    return total


def validate_equal_lengths(first: Column, other: Column) -> None:
    if len(other.values) != len(first.values):
        raise InputError(
            "row_count_mismatch",
            "{first_argument} has {first_count:,} rows, but {other_argument} has {other_count:,}.",
            first_argument=first.name,
            first_count=len(first.values),
            other_argument=other.name,
            other_count=len(other.values),
        )
