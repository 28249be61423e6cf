"""Sums over the rows of each segment that need no sort: confusion counts and losses."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu.counts import (
    compute_histogram,
    get_histogram_block_size,
    sum_resampled,
)
from gpumetrics.backends.cpu.threads import parallel_map, split_into_blocks, split_into_tiles
from gpumetrics.backends.protocol import BinaryScores, HostArray, LossRequest, LossTotals
from gpumetrics.backends.value_range import ValueRange

# Each tile allocates a table, which is retained until its batch is summed.
_TILES_PER_BATCH = 64


def compute_positive_mask(binary_scores: BinaryScores, rows: slice, columns: slice) -> HostArray:
    """Return the mask of positive rows, broadcastable to (columns, rows)."""
    labels: HostArray = binary_scores.labels[
        rows, columns if binary_scores.labels.shape[1] > 1 else slice(None)
    ].T
    mask: HostArray
    if binary_scores.one_vs_rest:
        mask = (
            labels == binary_scores.positive_label + np.arange(columns.start, columns.stop)[:, None]
        )
    elif labels.dtype.kind == "b":
        mask = labels if binary_scores.positive_label else ~labels
    else:
        mask = labels == binary_scores.positive_label
    return mask


def apply_threshold(scores: HostArray, threshold: int) -> HostArray:
    """Return `scores >= threshold`, for a `threshold` in ordered bits."""
    threshold_score = ValueRange(scores.dtype, threshold, threshold).minimum
    return np.asarray(scores >= scores.dtype.type(threshold_score))


class ProbabilityLosses:
    """Scores clipped to [0, 1] and their per-row losses, each computed on first access."""

    def __init__(
        self, scores: HostArray, value_range: ValueRange, is_positive: HostArray, epsilon: float
    ) -> None:
        self._are_in_range = value_range.minimum >= 0 and value_range.maximum <= 1
        self._scores, self._positive, self._epsilon = scores, is_positive, epsilon

    @cached_property
    def probability(self) -> HostArray:
        probability = self._scores.astype(np.float64, order="C")
        return probability if self._are_in_range else probability.clip(0, 1, out=probability)

    @cached_property
    def _likelihood(self) -> HostArray:
        likelihood = self.probability - (~self._positive).astype(np.float64)
        return np.asarray(np.abs(likelihood, out=likelihood))

    @property
    def is_clipped(self) -> HostArray:
        return self._likelihood < self._epsilon

    @cached_property
    def log_loss(self) -> HostArray:
        losses = self._likelihood.clip(self._epsilon, 1 - self._epsilon)
        return np.asarray(np.negative(np.log(losses, out=losses), out=losses))

    @cached_property
    def squared_error(self) -> HostArray:
        error = self._positive - self.probability
        return np.asarray(np.square(error, out=error))


class _ScoreTile(NamedTuple):
    """A rectangular block of scores, whose arrays broadcast to (columns, rows)."""

    scores: HostArray
    positive: HostArray
    weights: HostArray | None
    groups: HostArray | None
    group_count: int

    def compute_histogram(
        self, bins: HostArray | int, bin_count: int, values: HostArray | None
    ) -> HostArray:
        """Return the sums of `values` by (column, group, bin), or row counts if it is None."""
        column_count = len(self.scores)
        if self.groups is not None:
            bins = bins + self.groups.astype(np.intp) * bin_count
        if column_count > 1:
            bins = bins + np.arange(column_count)[:, None] * (self.group_count * bin_count)
        flat_bins = np.broadcast_to(bins, self.scores.shape).ravel()
        values = None if values is None else np.broadcast_to(values, self.scores.shape).ravel()
        sums = compute_histogram(flat_bins, values, column_count * self.group_count * bin_count)
        return sums.reshape(column_count, self.group_count, bin_count)

    def apply_weights(self, values: HostArray) -> HostArray:
        return values if self.weights is None else values * self.weights

    def sum_by_segment(self, values: HostArray) -> HostArray:
        """Return the sums of `values` by (column, group)."""
        if self.groups is not None:
            return self.compute_histogram(0, 1, values)[..., 0]
        return np.reshape(values.sum(axis=1), (-1, 1))


def count_binary_confusion(
    binary_scores: BinaryScores, threshold: int, resamples: Resamples | None = None
) -> HostArray:
    def count_tile(tile: _ScoreTile) -> HostArray:
        predicted = apply_threshold(tile.scores, threshold)
        if tile.weights is not None or tile.groups is not None or len(predicted) > 1:
            return tile.compute_histogram(
                2 * tile.positive.view(np.uint8) + predicted, 4, tile.weights
            )
        tp, positives, predicted_count = map(
            np.count_nonzero, (predicted & tile.positive, tile.positive, predicted)
        )
        return np.array(
            [
                [
                    [
                        predicted.size - positives - predicted_count + tp,
                        predicted_count - tp,
                        positives - tp,
                        tp,
                    ]
                ]
            ]
        )

    counts = _sum_tiles(
        binary_scores, count_tile, 4, resamples, sums_floats=binary_scores.weights is not None
    )
    return counts.reshape(*counts.shape[:2], 2, 2)


def sum_losses(
    binary_scores: BinaryScores, request: LossRequest, resamples: Resamples | None = None
) -> LossTotals:
    epsilon, _, bin_count = request

    def sum_tile(tile: _ScoreTile) -> HostArray:
        losses = ProbabilityLosses(tile.scores, binary_scores.value_range, tile.positive, epsilon)
        sums = np.zeros((len(tile.scores), tile.group_count, 3 + 3 * bin_count))
        if epsilon:
            sums[..., 0] = tile.sum_by_segment(tile.apply_weights(losses.log_loss))
            if (is_clipped := losses.is_clipped).any():
                sums[..., 2] = tile.sum_by_segment(
                    is_clipped & (tile.weights is None or tile.weights > 0)
                )
        if request.squared_error:
            sums[..., 1] = tile.sum_by_segment(tile.apply_weights(losses.squared_error))
        if bin_count:
            # A probability of 1 goes to an extra bin, which is then added to the last bin.
            bin_dtype = np.min_scalar_type(2 * bin_count + 1)
            bins = (losses.probability * bin_count).astype(bin_dtype)
            bins += bins
            bins += tile.positive
            bins, summands = (
                bins.astype(np.intp),
                (tile.weights, tile.apply_weights(losses.probability)),
            )
            histograms = np.array(
                [tile.compute_histogram(bins, 2 * bin_count + 2, summand) for summand in summands]
            )
            histograms[..., -4:-2] += histograms[..., -2:]
            negatives, positives = histograms[..., 0:-2:2], histograms[..., 1:-2:2]
            sums[..., 3::3], sums[..., 4::3] = negatives[0], positives[0]
            sums[..., 5::3] = negatives[1] + positives[1]
        return sums

    # float64 has so many more digits than a 32-bit score that a long sum within a bin barely
    # rounds.
    has_inexact_bin_sums = bin_count > 0 and (
        binary_scores.weights is not None or binary_scores.scores.itemsize > 4
    )
    sums_sequentially = has_inexact_bin_sums or binary_scores.groups is not None
    return LossTotals.from_packed_sums(
        _sum_tiles(
            binary_scores, sum_tile, 3 + 3 * bin_count, resamples, sums_floats=sums_sequentially
        )
    )


def _sum_tiles(
    binary_scores: BinaryScores,
    sum_tile: Callable[[_ScoreTile], HostArray],
    width: int,
    resamples: Resamples | None,
    *,
    sums_floats: bool,
) -> HostArray:
    """Sum `sum_tile`, whose results have the shape (columns, groups, width), over all tiles."""

    def process_tile(tile_index: tuple[slice, slice]) -> HostArray:
        rows, columns = tile_index
        tile = _ScoreTile(
            binary_scores.scores[tile_index].T,
            compute_positive_mask(binary_scores, rows, columns),
            None if binary_scores.weights is None else binary_scores.weights[rows],
            None if binary_scores.groups is None else binary_scores.groups.codes[rows],
            binary_scores.group_count,
        )
        if resamples is None:
            return sum_tile(tile)
        # With one group per row, the sums are the per-row values that a resample weights.
        row_count = rows.stop - rows.start
        row_sums = sum_tile(tile._replace(groups=np.arange(row_count), group_count=row_count))
        return sum_resampled(resamples, rows, row_sums)

    bin_count = binary_scores.group_count * width
    size = get_histogram_block_size(bin_count, weighted=sums_floats or resamples is not None)
    tile_indices, total = split_into_tiles(binary_scores.scores, size, min_rows=bin_count), None
    for batch in (
        tile_indices[indices] for indices in split_into_blocks(len(tile_indices), _TILES_PER_BATCH)
    ):
        for (_, columns), tile_sums in zip(batch, parallel_map(process_tile, batch), strict=True):
            if total is None:
                total = np.zeros(
                    (binary_scores.scores.shape[1], *tile_sums.shape[1:]), tile_sums.dtype
                )
            total[columns] += tile_sums
    assert total is not None
    return total
