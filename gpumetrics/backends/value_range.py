"""The range of an array, in terms of ordered bits.

The *ordered bits* of an integer are the integer itself. Those of a float are the bit pattern of its
magnitude, with the float's sign. The mapping preserves order, maps -0.0 and 0.0 to 0, and puts
infinities and NaN at the extremes.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

UNSIGNED_DTYPES: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SIGNED_DTYPES: dict[int, np.dtype[Any]] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def get_bfloat16_dtype() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def bfloat16_bits_to_float32(bfloat16_bits: Any) -> Any:
    """Return the float32 values whose upper 16 bits are `bfloat16_bits`."""
    return (bfloat16_bits.astype(np.uint32) << 16).view(np.float32)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a float. bfloat16 is the only supported dtype of kind "V"."""
    return dtype.kind in "fV"


@functools.cache
def _get_infinity_bits(dtype: np.dtype[Any]) -> int:
    return to_ordered_bits(np.inf, dtype)


def get_sign_mask(dtype: np.dtype[Any]) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def wrap_to_unsigned(value: int, dtype: np.dtype[Any]) -> int:
    """Return the two's complement bits of `value` at the width of `dtype`, as unsigned."""
    return value % (2 * get_sign_mask(dtype))


def to_ordered_bits(value: float, dtype: np.dtype[Any]) -> int:
    """Return the ordered bits of `value`, which the float `dtype` must represent exactly."""
    magnitude: int = np.array(abs(value), dtype).view(UNSIGNED_DTYPES[dtype.itemsize]).item()
    return -magnitude if value < 0 else magnitude


class ValueRange(NamedTuple):
    """The bounds of an array in ordered bits, and the properties that narrow its sort keys."""

    dtype: np.dtype[Any]
    min_bits: int
    max_bits: int
    min_magnitude_bits: int = 0  # the smallest nonzero float magnitude, or 0 if there is none
    is_integral: bool = True  # no finite value has a fractional part
    bits_step: int = 1  # a power of two that divides all ordered bits; above 1 for upcast floats

    @property
    def is_finite(self) -> bool:
        return not is_float(self.dtype) or max(self.max_bits, -self.min_bits) < _get_infinity_bits(
            self.dtype
        )

    @property
    def minimum(self) -> float:
        return self._from_ordered_bits(self.min_bits)

    @property
    def maximum(self) -> float:
        return self._from_ordered_bits(self.max_bits)

    def merge(self, other: "ValueRange") -> "ValueRange":
        return ValueRange(
            self.dtype,
            min(self.min_bits, other.min_bits),
            max(self.max_bits, other.max_bits),
            min(
                self.min_magnitude_bits or other.min_magnitude_bits,
                other.min_magnitude_bits or self.min_magnitude_bits,
            ),
            self.is_integral and other.is_integral,
            min(self.bits_step, other.bits_step),
        )

    def _from_ordered_bits(self, ordered_bits: int) -> float:
        if not is_float(self.dtype):
            return ordered_bits
        magnitude = float(
            np.array(abs(ordered_bits), UNSIGNED_DTYPES[self.dtype.itemsize]).view(self.dtype)
        )
        return -magnitude if ordered_bits < 0 else magnitude


UNIT_INTERVAL = ValueRange(
    np.dtype(np.float64), 0, to_ordered_bits(1.0, np.dtype(np.float64)), 1, False
)
