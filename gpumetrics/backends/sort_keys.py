"""The layout of sort keys, which both backends share.

From the most significant bit, a key holds a segment, a descending offset and a label bit. The
offset is the distance of the score's ordered bits below the maximum. Sorted keys therefore run from
the highest score to the lowest, with the negatives of a tie before its positives, and nothing has
to be gathered after the sort.
"""

from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import Array, Backend, BinaryScores
from gpumetrics.backends.value_range import (
    SIGNED_DTYPES,
    UNSIGNED_DTYPES,
    ValueRange,
    bfloat16_bits_to_float32,
    get_sign_mask,
    is_float,
    wrap_to_unsigned,
)


class KeyLayout(NamedTuple):
    """The parameters that encode scores as keys, and decode them."""

    value_range: ValueRange
    zero_gap: int  # subtracted from each nonzero float magnitude
    max_bits: int  # the ordered bits of the highest score, with the zero gap removed
    unused_bit_count: int  # low bits that are 0 in all scores, and are dropped
    max_offset: int  # the descending offset of the lowest score
    score_bit_count: int
    key_bit_count: int
    distinct_scores: Array | None = None  # the scores by rank, if the keys hold dense ranks

    @property
    def dtype(self) -> np.dtype[Any]:
        return UNSIGNED_DTYPES[4 if self.key_bit_count <= 32 else 8]

    def decode_keys(self, keys: Array) -> Array:
        """Return the scores encoded in `keys`. -0.0 becomes 0.0, and bfloat16 becomes float32."""
        offsets = keys >> 1
        if self.key_bit_count > self.score_bit_count + 1:
            offsets &= (1 << self.score_bit_count) - 1
        return self.decode_offsets(offsets)

    def decode_offsets(self, offsets: Array) -> Array:
        dtype = self.value_range.dtype
        unsigned = UNSIGNED_DTYPES[dtype.itemsize]
        offsets = offsets.astype(unsigned, copy=False)
        if self.unused_bit_count:
            offsets = offsets << self.unused_bit_count
        bits = unsigned.type(wrap_to_unsigned(self.max_bits, dtype)) - offsets
        if is_float(dtype) and self.value_range.min_bits < 0:
            magnitudes = abs(bits.view(SIGNED_DTYPES[dtype.itemsize])).view(unsigned)
            magnitudes += (magnitudes != 0) * unsigned.type(self.zero_gap)
            bits = magnitudes | (bits & unsigned.type(get_sign_mask(dtype)))
        if dtype.kind == "V":
            return bfloat16_bits_to_float32(bits)
        return (
            bits.view(dtype)
            if self.distinct_scores is None
            else self.distinct_scores.take(bits.view(dtype))
        )


def plan_sort_keys(
    backend: Backend, binary_scores: BinaryScores, segment_count: int
) -> tuple[BinaryScores, KeyLayout]:
    """Return the scores to encode, and the narrowest key layout for `segment_count` segments.

    If the keys would exceed 64 bits, the scores are replaced by their dense ranks.
    """
    layout = compute_key_layout(binary_scores.value_range, segment_count)
    if layout.key_bit_count <= 64:
        return binary_scores, layout
    distinct_scores, ranks = backend.compute_dense_ranks(
        binary_scores.scores.ravel(), binary_scores.value_range
    )
    value_range = ValueRange(ranks.dtype, 0, len(distinct_scores) - 1)
    rank_scores = binary_scores._replace(
        scores=ranks.reshape(binary_scores.scores.shape), value_range=value_range
    )
    return rank_scores, compute_key_layout(value_range, segment_count)._replace(
        distinct_scores=distinct_scores
    )


def compute_key_layout(value_range: ValueRange, segment_count: int) -> KeyLayout:
    """Return the narrowest layout for `value_range`. It may exceed 64 bits."""
    max_bits, min_bits, zero_gap = value_range.max_bits, value_range.min_bits, 0
    if min_bits < 0 and value_range.min_magnitude_bits:
        # Most bit patterns between two floats of opposite sign are tiny magnitudes that do not
        # occur. Removing that gap lets a float32 logit and its label fit in 32 bits.
        zero_gap = value_range.min_magnitude_bits - value_range.bits_step
        max_bits -= zero_gap * ((max_bits > 0) - (max_bits < 0))
        min_bits += zero_gap
    unused_bit_count = value_range.bits_step.bit_length() - 1
    max_offset = (max_bits - min_bits) >> unused_bit_count
    score_bit_count = max_offset.bit_length()
    key_bit_count = (segment_count - 1).bit_length() + score_bit_count + 1
    return KeyLayout(
        value_range,
        zero_gap,
        max_bits,
        unused_bit_count,
        max_offset,
        score_bit_count,
        key_bit_count,
    )
