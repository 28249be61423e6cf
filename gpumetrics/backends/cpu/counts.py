"""Histograms and scatter-adds: label counts, bootstrap-weighted sums and sums by key."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gpumetrics.backends.bootstrap import TABLE_BITS, WINDOW_SIZE, Resamples, get_poisson_table
from gpumetrics.backends.cpu.reductions import find_maximum
from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    WEIGHTED_BLOCK_SIZE,
    parallel_map,
    split_into_blocks,
)
from gpumetrics.backends.protocol import HostArray, LabelPairs, RowGroups
from gpumetrics.backends.value_range import UNSIGNED_DTYPES, wrap_to_unsigned

# The bootstrap weights of this many rows stay in cache, and their sum per resample fits 16 bits.
RESAMPLE_BLOCK_SIZE = 4096


_MIN_ADD_AT_LENGTH, _MIN_BYTE_PAIR_LENGTH = 1 << 12, 1 << 15


class _LabelOutOfRangeError(Exception):
    """A label lies outside the classes."""


def get_histogram_block_size(bin_count: int, *, weighted: bool) -> int:
    """Return the rows per block, which must be large enough to amortize its histogram."""
    return max(WEIGHTED_BLOCK_SIZE if weighted else BLOCK_SIZE, 4 * bin_count)


def compute_histogram(bins: HostArray, weights: HostArray | None, bin_count: int) -> HostArray:
    """Return the histogram of `bins`, optionally weighted.

    np.bincount first scans its input for the maximum, so it is used only for short input or many
    bins.
    """
    bins = bins.view(np.int64) if bins.itemsize == 8 else bins.astype(np.int64)
    if bin_count > BLOCK_SIZE or len(bins) < _MIN_ADD_AT_LENGTH:
        return np.bincount(bins, weights, bin_count)
    totals = np.zeros(bin_count, np.int64 if weights is None else np.float64)
    np.add.at(totals, bins, 1 if weights is None else weights.astype(float, copy=False))
    return totals


def sum_by_key(values: HostArray, codes: HostArray, length: int) -> HostArray:
    slices = split_into_blocks(len(codes), get_histogram_block_size(length, weighted=False))
    sums = parallel_map(
        lambda indices: compute_histogram(codes[indices], values[indices], length), slices
    )
    return functools.reduce(np.add, sums)


def sum_squares(
    vectors: Sequence[HostArray], origins: Sequence[HostArray | None], groups: RowGroups | None
) -> HostArray:
    group_count = 1 if groups is None else len(groups.sizes)

    def sum_block(indices: slice) -> HostArray:
        codes = None if groups is None else groups.codes[indices].astype(np.intp)
        sums = np.empty((len(vectors), group_count))
        for vector_sums, vector, origin in zip(sums, vectors, origins, strict=True):
            block = (
                vector[indices] if origin is None else vector[indices] - origin[indices]
            ).astype(float)
            if codes is None:
                vector_sums[0] = np.einsum("i,i", block, block)
            else:
                vector_sums[:] = compute_histogram(codes, np.square(block, out=block), group_count)
        return sums

    slices = split_into_blocks(
        len(vectors[0]), get_histogram_block_size(group_count, weighted=False)
    )
    return functools.reduce(np.add, parallel_map(sum_block, slices))


def get_unit_codes(resamples: Resamples, rows: HostArray | slice) -> HostArray:
    if resamples.clusters is not None:
        return np.asarray(resamples.clusters[rows])
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def gather_poisson_windows(starts: HostArray) -> HostArray:
    """Return one row of `WINDOW_SIZE` uint16 Poisson weights for each window start."""
    draws: HostArray = _get_window_view()[starts].view(np.uint16).reshape(-1, WINDOW_SIZE)
    return draws


def compute_resample_weights(lane: int, starts: HostArray, weights: HostArray | None) -> HostArray:
    """Return the row weights in resample `lane` of a window, multiplied by `weights`."""
    draws = get_poisson_table()[lane:].take(starts)
    return draws.astype(np.float64) if weights is None else draws * weights


def map_windows(
    resamples: Resamples, function: Callable[[int, slice], HostArray], axis: int
) -> HostArray:
    """Concatenate `function(window, lanes)` over all windows along the resample `axis`."""
    return np.concatenate(
        parallel_map(lambda window: function(*window), resamples.list_windows()), axis
    )


def sum_resampled(resamples: Resamples, rows: slice, values: HostArray) -> HostArray:
    """Reduce `values` of shape (columns, rows, width) to sums (columns, resamples, width)."""
    units = get_unit_codes(resamples, rows)
    row_values = values.transpose(1, 0, 2).astype(np.float64, order="C").reshape(len(units), -1)

    def sum_window(window: int, lanes: slice) -> HostArray:
        starts = resamples.compute_window_starts(units, window)
        block_sums = (
            gather_poisson_windows(starts[indices]).astype(np.float64).T @ row_values[indices]
            for indices in split_into_blocks(len(units), RESAMPLE_BLOCK_SIZE // 4)
        )
        return np.asarray(functools.reduce(np.add, block_sums)[lanes])

    sums = map_windows(resamples, sum_window, axis=0)
    return sums.reshape(len(sums), len(values), -1).transpose(1, 0, 2)


@functools.cache
def _get_window_view() -> HostArray:
    """Return overlapping table windows as void items, each of which NumPy copies at once."""
    table = get_poisson_table().astype(np.uint16)
    return np.ndarray(1 << TABLE_BITS, f"V{2 * WINDOW_SIZE}", table, strides=(2,))


def count_label_pairs(pairs: LabelPairs) -> HostArray | None:
    class_count = len(pairs.classes)

    def count_block(
        true_labels: HostArray, predicted_labels: HostArray, weights: HostArray | None
    ) -> HostArray:
        if (
            used_class_count := max(find_maximum(true_labels), find_maximum(predicted_labels)) + 1
        ) > class_count:
            raise _LabelOutOfRangeError
        if (
            weights is None
            and used_class_count**2 <= 256
            and len(true_labels) >= _MIN_BYTE_PAIR_LENGTH
        ):
            matrix = np.zeros((class_count, class_count), np.int64)
            bins = true_labels.astype(np.uint8) * used_class_count + predicted_labels.astype(
                np.uint8
            )
            matrix[:used_class_count, :used_class_count] = _count_byte_pairs(
                bins, used_class_count**2
            ).reshape(used_class_count, used_class_count)
            return matrix.ravel()
        bins = np.multiply(
            true_labels, class_count, dtype=_select_index_dtype(true_labels, class_count**2)
        )
        bins += predicted_labels
        return compute_histogram(bins, weights, class_count**2)

    try:
        return _sum_blocks(pairs, count_block, class_count**2).reshape(class_count, class_count)
    except _LabelOutOfRangeError:
        return None


def _count_byte_pairs(bins: HostArray, bin_count: int) -> HostArray:
    """Return a histogram of uint8 `bins` read in pairs, halving the increments, which dominate."""
    even_length = len(bins) // 2 * 2
    pair_counts = compute_histogram(bins[:even_length].view(np.uint16), None, 256 * bin_count)
    table = pair_counts.reshape(bin_count, 256)[:, :bin_count]
    counts: HostArray = table.sum(axis=0) + table.sum(axis=1)
    counts[bins[even_length:]] += 1
    return counts


def count_class_outcomes(pairs: LabelPairs, resamples: Resamples | None = None) -> HostArray:
    if resamples is not None:
        return _count_resampled(pairs, resamples)
    class_count = len(pairs.classes)
    is_matrix_cheaper = (
        pairs.weights is None and class_count**2 <= min(len(pairs.true_labels), BLOCK_SIZE) // 16
    )
    if is_matrix_cheaper and (matrix := count_label_pairs(pairs)) is not None:
        tp = matrix.diagonal()
        return np.array([tp, matrix.sum(axis=1) - tp, matrix.sum(axis=0) - tp])

    def count_block(
        true_labels: HostArray, predicted_labels: HostArray, weights: HostArray | None
    ) -> HostArray:
        if pairs.true_labels is pairs.predicted_labels:  # The result is the histogram of one array.
            tp = compute_histogram(true_labels, weights, class_count)
            return np.concatenate([tp, np.zeros(2 * class_count, tp.dtype)])
        bins = np.multiply(
            true_labels != predicted_labels,
            class_count,
            dtype=_select_index_dtype(true_labels, 2 * class_count),
        )
        tp_and_fn = compute_histogram(bins + true_labels, weights, 2 * class_count)
        if weights is None:  # Subtraction is exact for counts, but would lose digits for weights.
            false_positives = (
                compute_histogram(predicted_labels, None, class_count) - tp_and_fn[:class_count]
            )
            return np.concatenate([tp_and_fn, false_positives])
        bins += predicted_labels
        return np.concatenate(
            [tp_and_fn, compute_histogram(bins, weights, 2 * class_count)[class_count:]]
        )

    return _sum_blocks(pairs, count_block, 3 * class_count).reshape(3, class_count)


def _count_resampled(pairs: LabelPairs, resamples: Resamples) -> HostArray:
    units = get_unit_codes(resamples, slice(0, len(pairs.true_labels)))

    def count_window(window: int, lanes: slice) -> HostArray:
        starts, counts = resamples.compute_window_starts(units, window), []
        for lane in range(lanes.start, lanes.stop):
            weights = compute_resample_weights(lane, starts, pairs.weights)
            counts.append(count_class_outcomes(pairs._replace(weights=weights)))
        return np.stack(counts, axis=1)

    return map_windows(resamples, count_window, axis=1)


def _sum_blocks(
    pairs: LabelPairs,
    count_labels: Callable[[HostArray, HostArray, HostArray | None], HostArray],
    bin_count: int,
) -> HostArray:
    """Sum `count_labels` over blocks of rows, passing it unsigned class indices."""
    unsigned = UNSIGNED_DTYPES[pairs.true_labels.itemsize]
    first_label = unsigned.type(wrap_to_unsigned(pairs.classes.start, unsigned))

    def to_class_indices(labels: HostArray) -> HostArray:
        return labels.view(unsigned) - first_label if first_label else labels.view(unsigned)

    def count_block(rows: slice) -> HostArray:
        weights = None if pairs.weights is None else pairs.weights[rows]
        return count_labels(
            to_class_indices(pairs.true_labels[rows]),
            to_class_indices(pairs.predicted_labels[rows]),
            weights,
        )

    size = get_histogram_block_size(bin_count, weighted=pairs.weights is not None)
    total, *remaining = parallel_map(count_block, split_into_blocks(len(pairs.true_labels), size))
    for counts in remaining:
        total += counts
    return total


def _select_index_dtype(labels: HostArray, bin_count: int) -> np.dtype[np.unsignedinteger]:
    return np.promote_types(labels.dtype, np.min_scalar_type(bin_count))
