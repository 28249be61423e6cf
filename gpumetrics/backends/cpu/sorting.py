"""Encoding of scores as keys, and parallel sorts and histograms of those keys."""

import platform

import numpy as np

from gpumetrics.backends.cpu.counts import compute_histogram, get_histogram_block_size
from gpumetrics.backends.cpu.row_sums import compute_positive_mask
from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    get_available_thread_count,
    parallel_map,
    split_into_blocks,
    split_into_tiles,
)
from gpumetrics.backends.protocol import BinaryScores, HostArray
from gpumetrics.backends.sort_keys import KeyLayout, compute_key_layout
from gpumetrics.backends.value_range import (
    SIGNED_DTYPES,
    UNSIGNED_DTYPES,
    ValueRange,
    get_sign_mask,
    is_float,
    wrap_to_unsigned,
)

# A parallel sort partitions its input first, which pays only where NumPy vectorizes partition.
_PARTITION_IS_FAST = platform.machine().lower() in ("x86_64", "amd64")
_MIN_PARALLEL_SORT_LENGTH = 1 << 16
# Columns per histogram pass: one cache line of a row-major matrix of 16-bit scores.
_HISTOGRAM_COLUMN_BATCH = 32


def pack_keys(binary_scores: BinaryScores, layout: KeyLayout) -> HostArray:
    """Return one row of keys per column of scores. The segment field holds the group index."""
    keys = np.empty(binary_scores.scores.shape[::-1], layout.dtype)
    parallel_map(
        lambda tile: _pack_tile(binary_scores, layout, tile, keys[tile[::-1]]),
        split_into_tiles(binary_scores.scores),
    )
    return keys


def count_keys(binary_scores: BinaryScores, layout: KeyLayout, bin_count: int) -> HostArray:
    """Return each column's weighted histogram of the keys in `range(bin_count)`."""

    def count_tile(tile: tuple[slice, slice]) -> HostArray:
        keys = np.empty(binary_scores.scores[tile].shape[::-1], np.min_scalar_type(bin_count))
        _pack_tile(binary_scores, layout, tile, keys)
        weights = None if binary_scores.weights is None else binary_scores.weights[tile[0]]
        return np.array(
            [compute_histogram(column_keys, weights, bin_count) for column_keys in keys]
        )

    weighted = binary_scores.weights is not None
    counts = np.zeros((binary_scores.scores.shape[1], bin_count), float if weighted else np.int64)
    rows = split_into_blocks(
        len(binary_scores.scores), get_histogram_block_size(bin_count, weighted=weighted)
    )
    for columns in split_into_blocks(len(counts), _HISTOGRAM_COLUMN_BATCH):
        counts[columns] = sum(parallel_map(count_tile, [(block, columns) for block in rows]))
    return counts


def _pack_tile(
    binary_scores: BinaryScores, layout: KeyLayout, tile: tuple[slice, slice], keys: HostArray
) -> None:
    offsets = compute_descending_offsets(binary_scores.scores[tile].T, layout)
    np.add(offsets, offsets, out=keys, dtype=keys.dtype, casting="unsafe")
    keys |= compute_positive_mask(binary_scores, *tile).astype(keys.dtype)
    if binary_scores.groups is not None and binary_scores.group_count > 1:
        keys |= binary_scores.groups.codes[tile[0]].astype(keys.dtype) << (
            layout.score_bit_count + 1
        )


def compute_descending_offsets(scores: HostArray, layout: KeyLayout) -> HostArray:
    """Return the distance of each score below the maximum, in the units of `layout`."""
    dtype, min_bits = scores.dtype, layout.value_range.min_bits
    bits = scores.view(UNSIGNED_DTYPES[dtype.itemsize])
    ordered_bits = bits & (get_sign_mask(dtype) - 1) if is_float(dtype) and min_bits <= 0 else bits
    if is_float(dtype) and min_bits < 0:
        ordered_bits.clip(layout.zero_gap, get_sign_mask(dtype), out=ordered_bits)
        ordered_bits -= layout.zero_gap
        # All ones where the score is negative, which makes the next two steps a negation.
        sign_fill = (bits.view(SIGNED_DTYPES[dtype.itemsize]) >> (8 * dtype.itemsize - 1)).view(
            bits.dtype
        )
        ordered_bits ^= sign_fill
        ordered_bits -= sign_fill
    offsets: HostArray = (
        np.array(wrap_to_unsigned(layout.max_bits, dtype), bits.dtype) - ordered_bits
    )
    if layout.unused_bit_count:
        offsets >>= layout.unused_bit_count
    return offsets


def sort_keys(keys: HostArray) -> None:
    """Sort each row in place."""
    if keys.size < _MIN_PARALLEL_SORT_LENGTH:
        keys.sort()
        return
    partitions = [
        keys[rows] for rows in split_into_blocks(len(keys), max(1, BLOCK_SIZE // keys.shape[1]))
    ]
    if _PARTITION_IS_FAST:
        for _ in range(((get_available_thread_count() - 1) // len(partitions)).bit_length()):
            partitions = [
                half for halves in parallel_map(_partition_at_median, partitions) for half in halves
            ]
    parallel_map(np.ndarray.sort, partitions)


def _partition_at_median(keys: HostArray) -> tuple[HostArray, ...]:
    if keys.shape[1] < _MIN_PARALLEL_SORT_LENGTH:
        return (keys,)
    # NumPy's partition is 20 times slower if the median is in a long tie, but its sort is not.
    central_sample = np.sort(keys[0, :: keys.shape[1] // 500 | 1])[190:310]
    if (central_sample[10:] == central_sample[:-10]).any():
        return (keys,)
    middle = keys.shape[1] // 2
    keys.partition(middle)
    return keys[:, :middle], keys[:, middle:]


def sort_keys_with_indices(keys: HostArray, key_bits: int) -> HostArray:
    """Sort each row of `keys` in place, and return the original indices.

    Each index is packed into the low bits of a 64-bit key, which is several times faster than
    argsort.
    """
    row_bits = (keys.shape[1] - 1).bit_length()
    dropped_bits = max(0, key_bits + row_bits - 64)
    packed_keys = np.empty(keys.shape, np.uint64)
    # Key bits that the index displaces are gathered after the sort, from a cache-friendly narrow
    # dtype.
    low_bits = np.empty(
        keys.shape if dropped_bits else 0, np.min_scalar_type((1 << dropped_bits) - 1)
    )
    tile_indices = [(columns, rows) for rows, columns in split_into_tiles(keys.T)]

    def pack_tile(tile: tuple[slice, slice]) -> None:
        packed_tile, high_bits = packed_keys[tile], keys[tile]
        if dropped_bits:
            low_bits[tile], high_bits = high_bits, high_bits >> dropped_bits
        np.left_shift(high_bits, row_bits, out=packed_tile, dtype=np.uint64)
        packed_tile |= np.arange(tile[1].start, tile[1].stop, dtype=np.uint64)

    def unpack_tile(tile: tuple[slice, slice]) -> None:
        packed_tile = packed_keys[tile]
        np.right_shift(packed_tile, row_bits, out=keys[tile], casting="unsafe")
        if dropped_bits:
            keys[tile] <<= dropped_bits
        packed_tile &= (1 << row_bits) - 1

    parallel_map(pack_tile, tile_indices)
    sort_keys(packed_keys)
    parallel_map(unpack_tile, tile_indices)
    rows = packed_keys.view(np.int64)
    if dropped_bits:
        parallel_map(lambda i: _sort_by_low_bits(keys[i], rows[i], low_bits[i]), range(len(keys)))
    return rows


def _sort_by_low_bits(keys: HostArray, rows: HostArray, low_bits: HostArray) -> None:
    """Restore the low bits of sorted `keys`, and reorder the keys whose high bits are equal."""
    has_equal_high_bits = np.zeros(len(keys), bool)
    np.equal(keys[1:], keys[:-1], out=has_equal_high_bits[1:])
    keys |= gather_values(low_bits, rows)
    if not (keys[1:] < keys[:-1]).any():
        return
    has_equal_high_bits[:-1] |= has_equal_high_bits[1:]
    indices = has_equal_high_bits.nonzero()[0]
    order = indices[keys[indices].argsort(kind="stable")]
    keys[indices], rows[indices] = keys[order], rows[order]


def compute_dense_ranks(values: HostArray, value_range: ValueRange) -> tuple[HostArray, HostArray]:
    layout = compute_key_layout(value_range, 1)
    keys = np.empty(len(values), np.uint64)

    def pack_block(rows: slice) -> None:
        keys[rows] = compute_descending_offsets(values[rows], layout)

    parallel_map(pack_block, split_into_blocks(len(values)))
    order = sort_keys_with_indices(keys[None], layout.score_bit_count)[0, ::-1]
    is_first = np.append(keys[1:] != keys[:-1], True)[::-1]
    sorted_ranks, ranks = is_first.cumsum(dtype=np.uint32) - 1, np.empty(len(values), np.uint32)
    parallel_map(
        lambda indices: ranks.put(order[indices], sorted_ranks[indices]),
        split_into_blocks(len(values)),
    )
    return layout.decode_offsets(keys[::-1][is_first]), ranks


def gather_values(values: HostArray, indices: HostArray) -> HostArray:
    if len(indices) <= BLOCK_SIZE:
        return np.asarray(values[indices])
    values = np.ascontiguousarray(values)
    gathered = np.empty(len(indices), values.dtype)
    # With its default mode, take writes to a buffer first.
    parallel_map(
        lambda block: values.take(indices[block], out=gathered[block], mode="wrap"),
        split_into_blocks(len(indices)),
    )
    return gathered
