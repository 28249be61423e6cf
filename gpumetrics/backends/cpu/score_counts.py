"""The class counts of each distinct score in a block of sorted keys, and sums over them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.cpu.counts import (
    compute_histogram,
)
from gpumetrics.backends.protocol import CURVE_STEP_OFFSET, HostArray, RankingFields

# Replaces a divisor of zero, whose dividend is zero too.
MIN_DIVISOR = np.finfo(np.float64).smallest_subnormal


class BlockScoreCounts(NamedTuple):
    """The class counts of each distinct score in a block of one or more segments."""

    last_key_indices: HostArray  # the index of each score's last key
    positives: HostArray
    negatives: HostArray
    segment_starts: HostArray  # the index of each segment's first score
    segment_sizes: HostArray  # the number of distinct scores in each segment

    @classmethod
    def from_counts(cls, positives: HostArray, negatives: HostArray, offsets: HostArray) -> Self:
        """Wrap counts that have no keys. `offsets` is as in `ScoreCounts`."""
        return cls(np.arange(0), positives, negatives, offsets[:-1], offsets[1:] - offsets[:-1])

    def repeat_per_score(self, values: HostArray) -> HostArray:
        """Repeat each segment's value once for each of its distinct scores."""
        return values if len(values) == 1 else values.repeat(self.segment_sizes)

    def sum_by_segment(self, values: HostArray) -> HostArray:
        """Return the sum of `values` over each segment's distinct scores."""
        return np.add.reduceat(values, self.segment_starts)

    def compute_prefix_sums(self, weighted_counts: HostArray, prefix: float) -> HostArray:
        """Return the segmented inclusive prefix sum. The first segment starts at `prefix`."""
        if len(self.segment_starts) == 1:
            totals: HostArray = weighted_counts.cumsum()
            totals += prefix
            return totals
        if weighted_counts.dtype.kind != "f":
            totals = weighted_counts.cumsum()
            totals -= self.repeat_per_score(
                totals[self.segment_starts] - weighted_counts[self.segment_starts]
            )
            return totals
        # Subtracting each segment's sum leaves a rounding error in the running sum. Each segment is
        # first scaled to a sum of about 1, so that the error of a large one cannot exceed a small
        # one.
        sums = self.sum_by_segment(weighted_counts)
        scales = np.ldexp(1.0, -np.frexp(sums)[1].clip(-1000, 1000))
        score_scales = self.repeat_per_score(scales)
        running_sums = np.insert(
            weighted_counts * score_scales, self.segment_starts[1:], -(sums * scales)[:-1]
        ).cumsum()
        reset_indices = self.segment_starts[1:] + np.arange(len(self.segment_starts) - 1)
        totals = np.delete(running_sums, reset_indices)
        totals -= self.repeat_per_score(np.append(0, running_sums[reset_indices]))
        totals /= score_scales
        return totals


class KeyBlock(NamedTuple):
    """A slice of sorted keys that does not split a tie."""

    keys: HostArray
    weights: HostArray | None
    segments: slice
    segment_starts: HostArray  # the index of each segment's first key in the block

    def compute_class_totals(self) -> HostArray:
        """Return the positives and the negatives, in the shape (2, segments)."""
        labels = self.keys & 1
        if self.weights is None and len(self.segment_starts) == 1:
            positive_count = np.count_nonzero(labels)
            return np.array([[positive_count], [len(labels) - positive_count]])
        if self.weights is None:
            positives = np.add.reduceat(labels, self.segment_starts, dtype=labels.dtype).astype(
                np.int64
            )
            return np.array(
                [
                    positives,
                    compute_differences(np.append(self.segment_starts[1:], len(labels)))
                    - positives,
                ]
            )
        return np.array(
            [
                np.add.reduceat(class_weights, self.segment_starts)
                for class_weights in _split_weights_by_class(self.weights, labels)
            ]
        )

    def select_top_keys(self, key_count: int) -> tuple["KeyBlock", HostArray | slice]:
        """Return the ties that start in each segment's first `key_count` keys, with indices."""
        sizes = compute_differences(np.append(self.segment_starts[1:], len(self.keys)))
        if 2 * key_count * len(sizes) > len(self.keys):
            return self, slice(None)
        last_keys = self.keys.take(self.segment_starts + np.minimum(sizes, key_count) - 1) | 1
        indices = np.flatnonzero(self.keys <= last_keys.repeat(sizes))
        return KeyBlock(
            self.keys.take(indices), None, self.segments, indices.searchsorted(self.segment_starts)
        ), indices

    def compute_score_counts(self, *, coarse: bool = False) -> BlockScoreCounts:
        """Return the class counts of each distinct score.

        With `coarse`, consecutive untied negatives become one entry, which changes neither the ROC
        area nor the precision sum.
        """
        keys = self.keys
        if len(self.segment_starts) == 1 and has_single_score(keys):
            positives, negatives = self.compute_class_totals()
            one = np.ones(1, np.int64)
            return BlockScoreCounts(
                one * len(keys) - 1, positives, negatives, self.segment_starts, one
            )
        is_end = np.ones(len(keys), bool)
        np.greater(keys[1:] ^ keys[:-1], 1, out=is_end[:-1])
        labels = keys.astype(np.uint8) & 1
        if coarse:
            is_positive = labels.view(bool)
            is_end[:-1] &= is_positive[:-1] | is_positive[1:] | ~is_end[1:]
        is_end[self.segment_starts - 1] = True
        last_indices = is_end.nonzero()[0]
        if self.weights is None:
            positives = compute_differences(labels.astype(np.int64).cumsum().take(last_indices))
            negatives = compute_differences(last_indices, -1)
            negatives -= positives
        else:
            bins = compute_class_score_indices(keys, last_indices)
            negatives, positives = compute_histogram(
                bins, self.weights, 2 * len(last_indices)
            ).reshape(2, -1)
        segment_starts = last_indices.searchsorted(self.segment_starts)
        return BlockScoreCounts(
            last_indices,
            positives,
            negatives,
            segment_starts,
            compute_differences(np.append(segment_starts[1:], len(last_indices))),
        )


def downcast_counts(counts: HostArray) -> HostArray:
    """Return integer `counts` in the narrowest dtype that holds them. Floats are unchanged."""
    if counts.dtype.kind == "f":
        return counts
    max_count = int(counts.max())
    return counts.astype(
        np.min_scalar_type(max_count) if max_count < 2**32 else np.int64, copy=False
    )


def get_accumulator_dtype(counts: HostArray) -> type[np.generic]:
    return np.float64 if counts.dtype.kind == "f" else np.int64


def compute_exact_dot(a: HostArray, b: HostArray) -> Any:
    """Return the dot product, using Python integers where int64 could overflow."""
    dtype = np.result_type(get_accumulator_dtype(a), get_accumulator_dtype(b))
    if dtype.kind != "f" and int(a.sum(dtype=np.int64)) * int(b.max(initial=0)) >= 2**63:
        return a.astype(object) @ b.astype(object)
    return np.einsum("i,i", a.astype(dtype, copy=False), b.astype(dtype, copy=False)).item()


def _split_weights_by_class(weights: HostArray, labels: HostArray) -> tuple[HostArray, HostArray]:
    positives = weights * labels
    return positives, weights - positives


def compute_differences(prefix_sums: HostArray, start: int = 0) -> HostArray:
    """Return the inverse of a prefix sum. Unlike np.diff with `prepend`, it allocates once."""
    differences = np.empty_like(prefix_sums)
    differences[0] = prefix_sums[0] - start
    np.subtract(prefix_sums[1:], prefix_sums[:-1], out=differences[1:])
    return differences


def has_single_score(keys: HostArray) -> bool:
    return bool(keys.item(0) >> 1 == keys.item(-1) >> 1)


def compute_score_indices(last_indices: HostArray) -> HostArray:
    """Return the index of each key's distinct score."""
    is_first = np.zeros(last_indices[-1] + 2, np.uint32)
    is_first[1:][last_indices] = 1
    return is_first[:-1].cumsum(dtype=np.uint32)


def compute_class_score_indices(keys: HostArray, last_indices: HostArray) -> HostArray:
    """Return each key's flat index into a table of shape (classes, distinct scores)."""
    indices = compute_score_indices(last_indices)
    indices += (keys.astype(np.uint32, copy=False) & 1) * np.uint32(len(last_indices))
    return indices.astype(np.intp)


def compute_block_dcg(
    counts: BlockScoreCounts, gains: HostArray, prefix: int, cumulative_discounts: HostArray
) -> HostArray:
    """Return each segment's DCG, with the mean discount for tied rows.

    `cumulative_discounts` is the prefix sum of the discounts, starting with 0.
    """
    sizes = counts.positives + counts.negatives
    ends = counts.compute_prefix_sums(sizes, prefix)
    discount_sums = cumulative_discounts.take(ends, mode="clip") - cumulative_discounts.take(
        ends - sizes, mode="clip"
    )
    return counts.sum_by_segment(gains * discount_sums / sizes)


class BlockSums(NamedTuple):
    """One block's contribution to `RankingSums`, by segment. Unrequested fields are None."""

    twice_u_statistic: HostArray
    precision_sum: HostArray | None = None
    break_even_tp: HostArray | None = None
    ks_numerator: HostArray | None = None
    curve_samples: HostArray | None = None


def compute_block_sums(
    counts: BlockScoreCounts,
    prefix: HostArray,
    totals: HostArray,
    fields: RankingFields,
    curve_steps: int,
    get_scores: Callable[[HostArray], HostArray],
) -> BlockSums:
    """Return the block's contribution to the `RankingSums` of its segments.

    `prefix` holds the positives and negatives of the block's first segment in earlier blocks, and
    `totals` those of its segments in all blocks.
    """
    tp = counts.compute_prefix_sums(counts.positives, prefix[0])
    twice_u = counts.sum_by_segment(counts.negatives * (tp + tp - counts.positives))
    if fields is RankingFields.U_STATISTIC and not curve_steps:
        return BlockSums(twice_u)

    precision_sum = break_even_tp = ks_numerator = None
    tp = tp.astype(float, copy=False)
    fp = counts.compute_prefix_sums(counts.negatives, prefix[1]).astype(float)
    if fields >= RankingFields.PRECISION:
        predicted_positive = tp + fp
        precision_sum = counts.sum_by_segment(
            tp / np.maximum(predicted_positive, MIN_DIVISOR) * counts.positives
        )
    if fields < RankingFields.ALL and not curve_steps:
        return BlockSums(twice_u, precision_sum)

    positives, negatives = (counts.repeat_per_score(total.astype(float)) for total in totals)
    scaled_tpr, scaled_fpr = tp * negatives, fp * positives
    if fields is RankingFields.ALL:
        ks_numerator = np.maximum.reduceat(np.abs(scaled_tpr - scaled_fpr), counts.segment_starts)
        above_count = counts.sum_by_segment(predicted_positive < positives)
        index = counts.segment_starts + np.minimum(above_count, counts.segment_sizes - 1)
        tie_positives = counts.positives[index]
        tie_size = tie_positives + counts.negatives[index]
        remaining = totals[0] - (predicted_positive[index] - tie_size)
        included = np.maximum(remaining, 0)
        included = np.minimum(included, tie_size)
        preceding_tp = tp[index] - tie_positives - prefix[0]
        break_even_tp = preceding_tp + tie_positives * (
            included / np.maximum(tie_size, MIN_DIVISOR)
        )
    if not curve_steps:
        return BlockSums(twice_u, precision_sum, break_even_tp, ks_numerator)

    pairs = totals[0].astype(float) * totals[1]
    scale = np.divide(curve_steps / 2, pairs, out=np.zeros(len(pairs)), where=pairs > 1e-290)
    steps = ((scaled_tpr + scaled_fpr) * counts.repeat_per_score(scale) + CURVE_STEP_OFFSET).astype(
        np.int32
    )
    previous = np.roll(steps, 1)
    previous[counts.segment_starts] = (prefix.astype(float) @ totals[::-1, 0]) * scale[
        0
    ] + CURVE_STEP_OFFSET
    sampled = (steps != previous).nonzero()[0]
    tp, fp = tp[sampled], fp[sampled]
    previous_tp, previous_fp = tp - counts.positives[sampled], fp - counts.negatives[sampled]
    curve_samples = np.zeros((len(pairs), curve_steps + 1, 5))
    curve_samples[counts.segment_starts.searchsorted(sampled, "right") - 1, steps[sampled]] = (
        np.transpose([previous_tp, previous_fp, tp, fp, get_scores(sampled)])
    )
    return BlockSums(twice_u, precision_sum, break_even_tp, ks_numerator, curve_samples)


def compute_block_partial_area(
    counts: BlockScoreCounts, prefix: HostArray, max_fp: HostArray
) -> HostArray:
    """Return the block's contribution to the area under tp against fp, up to `max_fp`."""
    widths = counts.negatives
    included_widths = (
        counts.repeat_per_score(max_fp) - (counts.compute_prefix_sums(widths, prefix[1]) - widths)
    ).clip(0, widths)
    missed_tp = counts.positives * (1 - included_widths / np.maximum(2 * widths, MIN_DIVISOR))
    return counts.sum_by_segment(
        included_widths * (counts.compute_prefix_sums(counts.positives, prefix[0]) - missed_tp)
    )


def compute_block_placements(counts: BlockScoreCounts, prefix: HostArray) -> HostArray:
    """Return the placement value of each key. `prefix` is as in `compute_block_sums`."""
    # The negatives of a tie are sorted ahead of its positives.
    values = np.empty((len(counts.last_key_indices), 2), np.uint32)
    values[:, 0] = 2 * counts.compute_prefix_sums(counts.positives, prefix[0]) - counts.positives
    values[:, 1] = 2 * counts.compute_prefix_sums(counts.negatives, prefix[1]) - counts.negatives
    return values.ravel().repeat(np.stack([counts.negatives, counts.positives], axis=1).ravel())
