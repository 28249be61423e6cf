"""Mergeable rankings in host memory, to which batches, chunks and partitions are reduced."""

import bisect
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpumetrics.backends.cpu.reductions import compute_value_range
from gpumetrics.backends.cpu.score_blocks import (
    BlockMetadata,
    BlockRanking,
    ScoreBlock,
    build_block_metadata,
)
from gpumetrics.backends.cpu.score_counts import (
    BlockScoreCounts,
    compute_differences,
    compute_exact_dot,
    downcast_counts,
    get_accumulator_dtype,
)
from gpumetrics.backends.cpu.sorting import compute_descending_offsets
from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    WEIGHTED_BLOCK_SIZE,
    parallel_map,
    split_into_blocks,
)
from gpumetrics.backends.protocol import Backend, BinaryScores, HostArray, to_host
from gpumetrics.backends.sort_keys import KeyLayout, compute_key_layout

# A merge takes ten times the memory of its runs, so tables merge ranges of this many scores.
SCORES_PER_RANGE = 1 << 18
# Quantization clips magnitudes to this, which frees 64-bit keys for the scores near 1.
_MAX_QUANTIZED_MAGNITUDE = 1e290
_MIN_PACKED_MERGE_LENGTH = 256


class SortedRun(NamedTuple):
    """The distinct scores of one column in descending order, with their class counts.

    Integer counts have a narrow unsigned dtype.
    """

    scores: HostArray
    positives: HostArray
    negatives: HostArray

    def copy_slice(self, indices: slice) -> "SortedRun":
        """Return a copy of a slice, since a view would keep the entire run in memory."""
        return SortedRun(*(column[indices].copy() for column in self))

    def split_at_scores(self, lower_bounds: HostArray) -> list["SortedRun"]:
        """Return a run for each of the descending, inclusive `lower_bounds`, and the remainder."""
        dtype = np.result_type(self.scores, lower_bounds)
        ascending = self.scores[::-1].astype(
            dtype, copy=False
        )  # searchsorted would copy this view.
        below_counts = np.array(
            [bisect.bisect_left(ascending, bound) for bound in lower_bounds.astype(dtype)], int
        )
        boundaries = [0, *(len(self.scores) - below_counts).tolist(), len(self.scores)]
        return [self.copy_slice(slice(*bounds)) for bounds in pairwise(boundaries)]

    def compute_class_totals(self) -> HostArray:
        return np.array([counts.sum(dtype=get_accumulator_dtype(counts)) for counts in self[1:]])

    def count_tied_pairs(self) -> Any:
        """Return the weighted count of positive-negative pairs with equal scores."""
        return compute_exact_dot(self.positives, self.negatives)


def compute_sorted_runs(backend: Backend, binary_scores: BinaryScores) -> Iterator[SortedRun]:
    """Yield the sorted run of each column."""
    for batch in binary_scores.split_columns(backend.sort_batch_elements):
        score_counts = backend.build_ranking(batch).compute_score_counts(narrow=True)
        all_columns = SortedRun(
            to_host(score_counts.scores),
            *(to_host(downcast_counts(counts)) for counts in score_counts[1:3]),
        )
        if len(score_counts.offsets) == 2:
            yield all_columns
        else:
            yield from (
                all_columns.copy_slice(slice(*bounds))
                for bounds in pairwise(score_counts.offsets.tolist())
            )


def merge_runs(runs: Sequence[SortedRun]) -> SortedRun:
    """Return one run with the scores of all `runs`, summing the counts of equal scores."""
    if len(runs) == 1:
        return runs[0]
    scores, positives, negatives = concatenated = SortedRun(
        *map(np.concatenate, zip(*runs, strict=True))
    )
    if (
        len(scores) >= _MIN_PACKED_MERGE_LENGTH
        and positives.dtype.kind == negatives.dtype.kind == "u"
    ):
        layout = compute_key_layout(compute_value_range(scores), 1)
        count_bits = max(int(positives.max()), int(negatives.max())).bit_length()
        if layout.score_bit_count + 2 * count_bits <= 64:
            return _merge_packed(concatenated, layout, count_bits)
    order = scores[::-1].argsort(kind="stable")  # Timsort detects the runs and only merges them.
    order = len(order) - 1 - order[::-1]
    return merge_equal_scores(
        SortedRun(scores.take(order), positives.take(order), negatives.take(order))
    )


def _merge_packed(entries: SortedRun, layout: KeyLayout, count_bits: int) -> SortedRun:
    """Merge by sorting keys with the counts in their low bits, which is faster than argsort."""
    dtype = np.uint32 if layout.score_bit_count + 2 * count_bits <= 32 else np.uint64
    keys: HostArray = compute_descending_offsets(entries.scores, layout).astype(dtype, copy=False)
    for counts in entries[1:]:
        keys <<= count_bits
        keys |= counts
    keys.sort()
    mask, count_dtype = (1 << count_bits) - 1, np.min_scalar_type((1 << count_bits) - 1)
    positives, negatives = (
        (shifted_keys.astype(count_dtype) & mask) for shifted_keys in (keys >> count_bits, keys)
    )
    merged = merge_equal_scores(SortedRun(keys >> 2 * count_bits, positives, negatives))
    return merged._replace(scores=layout.decode_offsets(merged.scores))


def merge_equal_scores(run: SortedRun) -> SortedRun:
    """Return `run` with the counts of equal, adjacent scores summed."""
    is_last = np.append(run.scores[1:] != run.scores[:-1], True)
    if is_last.all():
        return run
    last_indices = is_last.nonzero()[0]

    def sum_ties(counts: HostArray) -> HostArray:
        if counts.dtype.kind == "f":
            return np.add.reduceat(counts, np.append(0, last_indices[:-1] + 1))
        dtype = np.uint32 if counts.itemsize == 1 and len(counts) < 1 << 24 else np.int64
        return downcast_counts(compute_differences(counts.cumsum(dtype=dtype).take(last_indices)))

    return SortedRun(
        run.scores.take(last_indices), sum_ties(run.positives), sum_ties(run.negatives)
    )


def iterate_run_blocks(
    run: SortedRun, metadata: BlockMetadata, metadata_index: int
) -> Iterator[ScoreBlock]:
    """Yield the blocks of `run`, which the single-segment `metadata` describes."""
    prefix = metadata.exclusive_prefix
    size = WEIGHTED_BLOCK_SIZE if prefix.dtype.kind == "f" else BLOCK_SIZE
    for index, indices in enumerate(split_into_blocks(len(run.scores), size)):
        positives, negatives = (
            class_counts[indices].astype(prefix.dtype) for class_counts in run[1:]
        )
        counts = BlockScoreCounts.from_counts(positives, negatives, np.array([0, len(positives)]))
        get_scores = run.scores[indices].__getitem__
        yield ScoreBlock(
            (metadata_index, index), metadata.segments, prefix, metadata.totals, counts, get_scores
        )
        prefix = prefix + [positives.sum(), negatives.sum()]  # noqa: RUF005


class RunTable(Protocol):
    """The ranking of one column, accumulated from sorted runs."""

    ranges: list[list[SortedRun]]
    """The runs in each range of scores, highest range first."""

    @property
    def is_quantized(self) -> bool: ...

    def add_run(self, run: SortedRun) -> None: ...

    def merged_with(self, other: Any) -> Self:
        """Return the merge with a table of the same type, modifying neither."""

    def compact_runs(self, *, fully: bool) -> None:
        """Merge runs. The table holds the same ranking wherever this is interrupted."""


class ScoreCountTable:
    """An exact `RunTable`.

    Each range merges its new runs once they hold as many scores as its first run, so a score is
    merged an amortized constant number of times. Runs and the list of a range are never mutated, so
    tables can share them.
    """

    is_quantized = False

    def __init__(self) -> None:
        self.ranges: list[list[SortedRun]] = []

    def add_run(self, run: SortedRun) -> None:
        self.ranges = _distribute_run(self.ranges, run)
        self.compact_runs(fully=False)

    def merged_with(self, other: Self) -> Self:
        merged = type(self)()
        runs = (run for runs in other.ranges for run in runs)
        merged.ranges = functools.reduce(_distribute_run, runs, list(self.ranges))
        return merged

    def compact_runs(self, *, fully: bool) -> None:
        ranges = self.ranges  # After an interrupt, a thread may still write to this list.

        def compact_range(runs: list[SortedRun]) -> list[list[SortedRun]]:
            sizes = [len(run.scores) for run in runs]
            if not fully and sum(sizes) < 2 * sizes[0] <= 4 * SCORES_PER_RANGE:
                return [runs]
            merged = merge_runs(runs)
            if len(merged.scores) <= 2 * SCORES_PER_RANGE:
                return [[merged]]
            return [
                [merged.copy_slice(indices)]
                for indices in split_into_blocks(len(merged.scores), SCORES_PER_RANGE)
            ]

        def compact_range_in_place(index: int) -> list[list[SortedRun]]:
            new_ranges = compact_range(ranges[index])
            ranges[index] = [run for runs in new_ranges for run in runs]  # Frees the old runs.
            return new_ranges

        self.ranges = [
            range_runs
            for subranges in parallel_map(compact_range_in_place, range(len(ranges)))
            for range_runs in subranges
        ]


def _distribute_run(ranges: list[list[SortedRun]], run: SortedRun) -> list[list[SortedRun]]:
    """Return `ranges` with the matching slice of `run` appended to each."""
    old_dtype = ranges[0][0].scores.dtype if ranges else run.scores.dtype
    dtype = np.result_type(old_dtype, run.scores)

    def convert_scores(run: SortedRun) -> SortedRun:
        return merge_equal_scores(run._replace(scores=run.scores.astype(dtype, copy=False)))

    if dtype != old_dtype:  # Large integers may become equal as floats, even across two ranges.
        ranges = [[convert_scores(range_run) for runs in ranges for range_run in runs]]
    lower_bounds = np.array(
        [min(range_run.scores[-1] for range_run in runs) for runs in ranges[:-1]], dtype
    )
    chunks = zip(ranges or [[]], convert_scores(run).split_at_scores(lower_bounds), strict=True)
    return [[*runs, chunk] if len(chunk.scores) else runs for runs, chunk in chunks]


class QuantizedCountTable:
    """A `RunTable` of at most `max_scores` scores, quantized by dropping low key bits.

    It drops the minimum number of bits that fits, so the result is independent of the order of the
    runs.
    """

    def __init__(self, max_scores: int) -> None:
        self._max_scores, self._dropped_bit_count = max_scores, 0
        self.ranges: list[list[SortedRun]] = []

    @property
    def is_quantized(self) -> bool:
        return self._dropped_bit_count > 0

    def add_run(self, run: SortedRun) -> None:
        scores = run.scores.astype(np.float64)
        exact_limit = _MAX_QUANTIZED_MAGNITUDE if run.scores.dtype.kind == "f" else 2**53
        is_rounded = abs(scores[[0, -1]]).max() >= exact_limit
        self._add_quantized_run(
            run._replace(scores=_compute_quantization_keys(scores)), 0, int(is_rounded)
        )

    def merged_with(self, other: Self) -> Self:
        merged = copy.copy(self)
        for (run,) in other.ranges:
            merged._add_quantized_run(run, other._dropped_bit_count, other._dropped_bit_count)
        return merged

    def compact_runs(self, *, fully: bool) -> None:
        """Do nothing: the table always holds a single run."""

    def _add_quantized_run(
        self, run: SortedRun, run_dropped_bits: int, min_dropped_bits: int
    ) -> None:
        dropped_bits = max(self._dropped_bit_count, min_dropped_bits)
        runs = [
            _drop_low_bits(stored_run, dropped_bits - self._dropped_bit_count)
            for (stored_run,) in self.ranges
        ]
        merged = merge_runs([*runs, _drop_low_bits(run, dropped_bits - run_dropped_bits)])
        if len(merged.scores) > self._max_scores:
            # Adjacent keys stay distinct as long as their highest differing bit is retained.
            differences = (merged.scores[1:] ^ merged.scores[:-1]).view(np.uint64)
            extra_bits = (
                np.partition(differences, -self._max_scores)[-self._max_scores].item().bit_length()
            )
            merged, dropped_bits = _drop_low_bits(merged, extra_bits), dropped_bits + extra_bits
        self.ranges, self._dropped_bit_count = [[merged]], dropped_bits


def _compute_quantization_keys(scores: HostArray) -> HostArray:
    """Return order-preserving int64 keys for descending `scores`.

    Their resolution just below 1 is like that of floats just above 0.
    """
    ascending = scores[::-1]
    zero_index = ascending.searchsorted(0)
    negative_keys, nonnegative_keys = (
        _compute_magnitude_keys(-ascending[:zero_index][::-1]),
        _compute_magnitude_keys(abs(ascending[zero_index:])),
    )
    return np.concatenate([nonnegative_keys[::-1], -negative_keys])


def _compute_magnitude_keys(magnitudes: HostArray) -> HostArray:
    """Return keys for ascending `magnitudes`, using the bits of `1 - x` from 1/2 to 1."""
    half_index, one_index = magnitudes.searchsorted([0.5, 1])
    # No other float64 is within 2^-54 of 1, so that distance can represent 1 itself.
    half_key, min_distance_bits, one_bits = np.array([0.5, 2.0**-54, 1]).view(np.int64)
    keys: HostArray = np.minimum(magnitudes, _MAX_QUANTIZED_MAGNITUDE).view(np.int64)
    keys[half_index:one_index] = 2 * half_key - (1 - magnitudes[half_index:one_index]).view(
        np.int64
    )
    keys[one_index:] += 2 * half_key - min_distance_bits - one_bits
    return keys


def _drop_low_bits(run: SortedRun, bit_count: int) -> SortedRun:
    return merge_equal_scores(run._replace(scores=run.scores >> bit_count))


class TableRanking(BlockRanking):
    """A ranking with one `RunTable` per column. The scores of a quantized table are NaN."""

    def __init__(self, tables: Sequence[RunTable]) -> None:
        self.shape, self._is_quantized = (
            (len(tables), 1),
            isinstance(tables[0], QuantizedCountTable),
        )
        self._ranges = [
            (column, runs) for column, table in enumerate(tables) for runs in table.ranges
        ]

    def _build_metadata(self) -> tuple[list[BlockMetadata], HostArray]:
        segments = [slice(column, column + 1) for column, _ in self._ranges]
        range_totals = [
            np.sum([run.compute_class_totals() for run in runs], axis=0) for _, runs in self._ranges
        ]
        return build_block_metadata(
            segments, [totals[:, None] for totals in range_totals], self.shape[0]
        )

    def _iterate_blocks(self, metadata_index: int) -> Iterable[ScoreBlock]:
        run = merge_runs(self._ranges[metadata_index][1])
        if self._is_quantized:
            run = run._replace(scores=np.broadcast_to(np.nan, len(run.scores)))
        return iterate_run_blocks(run, self._metadata_and_totals[0][metadata_index], metadata_index)
