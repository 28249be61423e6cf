"""The Mann-Whitney U and the other rank sums of unweighted keys, also under the bootstrap.

Ties are found from neighbouring keys, with no list of the distinct scores.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.bootstrap import WINDOW_SIZE, Resamples
from gpumetrics.backends.cpu.counts import (
    RESAMPLE_BLOCK_SIZE,
    gather_poisson_windows,
    map_windows,
)
from gpumetrics.backends.cpu.score_counts import (
    MIN_DIVISOR,
    compute_differences,
    has_single_score,
)
from gpumetrics.backends.protocol import CURVE_STEP_OFFSET, HostArray, RankingFields

# A block of this size has a U statistic below 2^32, so it can be summed modulo 2^32.
U_STATISTIC_BLOCK_SIZE = (1 << 17) - 1
_BLOCK_INDICES = np.arange(U_STATISTIC_BLOCK_SIZE, dtype=np.uint32)
# An array operand saves NumPy from inferring a dtype for a Python int on each call.
_ONE = np.array(1, np.uint32)


def compute_twice_u_statistic(keys: HostArray) -> tuple[int, int]:
    """Return the positive count and twice the Mann-Whitney U of `keys`, which split no tie."""
    size = len(keys)
    if has_single_score(keys):
        positives = size - int(keys.searchsorted(keys[0] | 1))
        return positives, positives * (size - positives)
    labels = keys.astype(np.uint32, copy=False) & _ONE
    positives = int(np.count_nonzero(labels))
    # einsum is twice as fast as dot on integers, but has microseconds of overhead.
    indices = _BLOCK_INDICES[:size]
    index_sum = int(labels.dot(indices) if size < 8192 else np.einsum("i,i", labels, indices))
    # Rank-sum formula: a positive outranks the later keys, minus the positives among them.
    u_statistic = positives * (size - 1) - index_sum - positives * (positives - 1) // 2
    return positives, 2 * (u_statistic % 2**32) + _count_tied_pairs(keys)


class PositiveKeys:
    """Sums over the positives in unweighted sorted `keys`, which split no tie.

    The positives of a tie follow its negatives. `prefix` holds the positives and negatives before
    these keys, and `totals` those of the entire segment.
    """

    def __init__(self, keys: HostArray, prefix: tuple[int, int], totals: tuple[int, int]) -> None:
        self._keys, self._prefix_counts, self._totals = keys, prefix, totals
        self._positive_indices = np.flatnonzero(keys & _ONE != 0)

    @cached_property
    def _positive_score_counts(self) -> tuple[HostArray, HostArray, HostArray]:
        """The positive count, tp, and tp + fp of each distinct score that has positives."""
        positive_keys, (prefix_tp, _) = self._keys.take(self._positive_indices), self._prefix_counts
        is_last = np.ones(len(positive_keys), bool)
        np.not_equal(positive_keys[1:], positive_keys[:-1], out=is_last[:-1])
        last_indices = is_last.nonzero()[0]
        predicted_positive = self._positive_indices.take(last_indices) + (
            sum(self._prefix_counts) + 1.0
        )
        return (
            compute_differences(last_indices, -1) if len(last_indices) else last_indices,
            last_indices + (prefix_tp + 1.0),
            predicted_positive,
        )

    def compute_precision_sum(self) -> float:
        tie_positives, tp, predicted_positive = self._positive_score_counts
        return float((tp / predicted_positive * tie_positives).sum())

    def compute_ks_numerator(self) -> float:
        """Return the unnormalized Kolmogorov-Smirnov statistic over these keys.

        The maximum is at the end of a tie with positives, or just before the start of one.
        """
        (tie_positives, tp, predicted_positive), (positives, negatives) = (
            self._positive_score_counts,
            self._totals,
        )
        differences = tp * negatives - (predicted_positive - tp) * positives
        max_difference = max(differences.max(initial=0), -differences.min(initial=0))
        # Locating a tie's start takes a binary search, so prune first: the difference without the
        # tie's positives but with its negatives is a lower bound for the difference at its start.
        (candidates,) = (tie_positives * float(negatives) - differences > max_difference).nonzero()
        last_keys = self._keys.take(
            predicted_positive[candidates].astype(np.intp) - sum(self._prefix_counts) - 1
        )
        tp = tp[candidates] - tie_positives[candidates]
        fp = self._keys.searchsorted(last_keys ^ _ONE) + sum(self._prefix_counts) - tp
        return float((fp * positives - tp * negatives).max(initial=max_difference))

    def compute_break_even_tp(self) -> float:
        """Return tp at the break-even point if that lies within these keys, and otherwise 0."""
        remaining = self._totals[0] - sum(self._prefix_counts)
        if not 0 < remaining <= len(self._keys):
            return 0.0
        positive_key = self._keys[remaining - 1] | _ONE
        start, end = (
            self._keys.searchsorted(positive_key ^ _ONE),
            self._keys.searchsorted(positive_key, "right"),
        )
        start_tp, end_tp = self._positive_indices.searchsorted([start, end])
        return float(
            self._prefix_counts[0]
            + start_tp
            + (end_tp - start_tp) * ((remaining - start) / (end - start))
        )

    def fill_curve_samples(
        self, curve_samples: HostArray, decode_keys: Callable[[HostArray], HostArray]
    ) -> None:
        """Fill the steps of `curve_samples` that start in these keys, by binary search."""
        keys, positive_indices, prefix = self._keys, self._positive_indices, self._prefix_counts
        positives, negatives = self._totals
        if not positives * negatives:
            return
        # Each positive or negative advances along the curve by this many steps.
        positive_step, negative_step = (
            (len(curve_samples) - 1) / 2 / positives,
            (len(curve_samples) - 1) / 2 / negatives,
        )
        start = prefix[0] * positive_step + prefix[1] * negative_step + CURVE_STEP_OFFSET
        end = (
            start
            + len(positive_indices) * positive_step
            + (len(keys) - len(positive_indices)) * negative_step
        )
        edges = np.arange(int(start) + 1, int(end) + 1) - start
        positive_progress = np.arange(1.0, len(positive_indices) + 1)
        positive_progress *= positive_step - negative_step
        positive_progress += (positive_indices + 1) * negative_step
        preceding_positives = positive_progress.searchsorted(edges)
        crossing_indices = (
            np.ceil((edges - preceding_positives * positive_step) / negative_step).astype(np.intp)
            + preceding_positives
            - 1
        )
        crossing_indices = np.minimum(
            crossing_indices, np.append(positive_indices, len(keys) - 1)[preceding_positives]
        )
        positive_keys = keys.take(crossing_indices) | _ONE
        bounds = np.array(
            [keys.searchsorted(positive_keys ^ _ONE), keys.searchsorted(positive_keys, "right")]
        )
        block_tp = positive_indices.searchsorted(bounds)
        tp, fp = block_tp + prefix[0], bounds - block_tp + prefix[1]
        steps = (tp[1] * positive_step + fp[1] * negative_step + CURVE_STEP_OFFSET).astype(np.intp)
        curve_samples[steps] = np.transpose(
            [tp[0], fp[0], tp[1], fp[1], decode_keys(positive_keys)]
        )


def _count_tied_pairs(keys: HostArray) -> int:
    # Only the label bit changes where the negatives of a tie meet its positives.
    changed_bits = keys[1:] ^ keys[:-1]
    is_label_boundary = changed_bits == _ONE
    if not (mixed_tie_count := np.count_nonzero(is_label_boundary)):
        return 0
    if mixed_tie_count < len(keys) // 64:
        last_negatives = is_label_boundary.nonzero()[0]
        negative_keys = keys[last_negatives]
        negatives = last_negatives + 1 - keys.searchsorted(negative_keys)
        positives = keys.searchsorted(negative_keys | 1, "right") - last_negatives - 1
    else:
        # With this many mixed ties, listing all runs of equal keys is cheaper than searching.
        ends = np.concatenate([[-1], (changed_bits != 0).nonzero()[0], [len(keys) - 1]])
        runs = is_label_boundary.take(ends[1:-1]).nonzero()[0]
        last_negatives = ends[1:].take(runs)
        negatives, positives = (
            last_negatives - ends.take(runs),
            ends[2:].take(runs) - last_negatives,
        )
    return int(negatives @ positives)


class _BinaryClassRows(NamedTuple):
    """The positives or the negatives, in sorted order."""

    units: HostArray
    weights: HostArray | None
    block_offsets: list[int]  # the number of these rows before each block
    checkpoint_offsets: HostArray  # the number of these rows before each checkpoint

    def compute_prefix_sums(
        self, starts: HostArray, block_index: int, checkpoints: slice, total: HostArray
    ) -> HostArray:
        """Return the weighted prefix sums at a block's checkpoints, and update `total`."""
        rows = slice(*self.block_offsets[block_index : block_index + 2])
        draws = gather_poisson_windows(starts[rows])
        sums = np.empty((len(draws) + 1, WINDOW_SIZE), np.uint16 if self.weights is None else float)
        sums[0] = 0
        if self.weights is None:
            # cumsum adds one item at a time, so each uint64 item packs four uint16 counts.
            draws.view(np.uint64).cumsum(axis=0, out=sums[1:].view(np.uint64))
        else:
            (draws * self.weights[rows, None]).cumsum(axis=0, out=sums[1:])
        prefix_sums = sums.take(self.checkpoint_offsets[checkpoints] - rows.start, axis=0).astype(
            float, copy=False
        )
        prefix_sums += total
        total += sums[-1]
        return np.asarray(prefix_sums)


def compute_bootstrap_sums(
    keys: HostArray,
    units: HostArray,
    weights: HostArray | None,
    fields: RankingFields,
    resamples: Resamples,
) -> HostArray:
    """Return one segment's `RankingSums` up to `precision_sum` at most, by (field, resample)."""
    is_positive = (keys & 1).astype(bool)
    checkpoints, is_mixed = _find_checkpoints(keys, is_positive)
    boundaries = np.append(np.arange(0, len(keys), RESAMPLE_BLOCK_SIZE), len(keys))
    first_checkpoints = checkpoints.searchsorted(boundaries, "right").tolist()
    class_rows = []
    for mask in (is_positive, ~is_positive):
        rows = mask.nonzero()[0]
        class_weights = None if weights is None else weights[rows]
        block_offsets = rows.searchsorted(boundaries).tolist()
        class_rows.append(
            _BinaryClassRows(
                units[rows], class_weights, block_offsets, rows.searchsorted(checkpoints)
            )
        )

    def sum_window(window: int, lanes: slice) -> HostArray:
        starts = [
            resamples.compute_window_starts(binary_class.units, window)
            for binary_class in class_rows
        ]
        positives, negatives, twice_discordant, precision_sum, previous_tp, previous_fp = np.zeros(
            (6, WINDOW_SIZE)
        )
        for block_index in range(len(boundaries) - 1):
            block_checkpoints = slice(*first_checkpoints[block_index : block_index + 2])
            tp = class_rows[0].compute_prefix_sums(
                starts[0], block_index, block_checkpoints, positives
            )
            fp = class_rows[1].compute_prefix_sums(
                starts[1], block_index, block_checkpoints, negatives
            )
            if not len(tp):
                continue
            tie_positives = np.empty_like(tp)
            tie_positives[0] = tp[0] - previous_tp
            np.subtract(tp[1:], tp[:-1], out=tie_positives[1:])
            twice_discordant += 2 * np.einsum("ij,ij->j", tie_positives, fp)
            if len(mixed_indices := is_mixed[block_checkpoints].nonzero()[0]):
                tie_negatives = fp[mixed_indices] - np.where(
                    mixed_indices[:, None] > 0, fp[mixed_indices - 1], previous_fp
                )
                twice_discordant -= np.einsum(
                    "ij,ij->j", tie_positives[mixed_indices], tie_negatives
                )
            previous_tp, previous_fp = tp[-1].copy(), fp[-1].copy()
            if fields > RankingFields.U_STATISTIC:
                fp += tp
                if not fp[0].all():
                    np.maximum(fp, MIN_DIVISOR, out=fp)
                precision_sum += np.einsum("ij,ij->j", tie_positives, np.divide(tp, fp, out=tp))
        twice_u = np.maximum(2 * positives * negatives - twice_discordant, 0)
        return np.array([positives, negatives, twice_u, precision_sum])[:fields, lanes]

    return map_windows(resamples, sum_window, axis=1)


def _find_checkpoints(keys: HostArray, is_positive: HostArray) -> tuple[HostArray, HostArray]:
    """Return the key offsets that need prefix sums, and which of them end a mixed-class tie.

    They are after each tie that has positives, and before each tie that has both classes.
    """
    ends = np.append((keys[1:] ^ keys[:-1] > 1).nonzero()[0] + 1, len(keys))
    has_positives = is_positive[ends - 1]
    is_mixed = has_positives & ~is_positive[np.append(0, ends[:-1])]
    is_checkpoint = has_positives | np.append(is_mixed[1:], False)
    return ends[is_checkpoint], is_mixed[is_checkpoint]
