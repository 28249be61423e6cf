"""A distributed ranking, range-partitioned by score so that no process holds all of it.

A range is either several complete short segments, or the scores of one long segment between two
bounds. Each partition splits its distinct scores into one chunk per range, and one task merges the
chunks of a range. A score is one entry however many rows have it, so ties cause no skew.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import dask
import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.cpu.ranking import ScoreInfluences
from gpumetrics.backends.cpu.reductions import compute_value_range
from gpumetrics.backends.cpu.score_blocks import (
    BlockMetadata,
    BlockRanking,
    ScoreBlock,
    apply_to_blocks,
    build_block_metadata,
)
from gpumetrics.backends.cpu.score_counts import (
    BlockScoreCounts,
    downcast_counts,
    get_accumulator_dtype,
)
from gpumetrics.backends.protocol import HostArray, ScoreCounts
from gpumetrics.backends.sorted_runs import SortedRun, iterate_run_blocks, merge_runs
from gpumetrics.engine.dask.workers import worker_task_context


class ScoreRange(NamedTuple):
    segments: slice
    upper_bound: Any = None  # exclusive
    lower_bound: Any = None  # inclusive


class RangeChunk(NamedTuple):
    """The distinct scores of one range with their class counts, ordered by segment."""

    run: SortedRun
    segment_indices: HostArray  # the global indices of the segments in `run`
    segment_lengths: HostArray


def plan_ranges(
    sizes: HostArray, target_size: int, get_sample: Callable[[int], HostArray]
) -> list[ScoreRange]:
    """Return ranges of about `target_size` rows, for segments of the given `sizes`.

    A long segment is split at quantiles of the distinct scores in `get_sample(segment)`.
    """
    is_long = sizes > target_size
    range_indices = (sizes.cumsum() - sizes) // target_size
    is_first = is_long | np.append(True, is_long[:-1] | (range_indices[1:] != range_indices[:-1]))
    ranges = []
    for start, stop in pairwise([*np.flatnonzero(is_first).tolist(), len(sizes)]):
        bounds = []
        if is_long[start]:
            distinct, range_count = (
                np.unique(get_sample(start))[::-1],
                -(-sizes[start] // target_size),
            )
            bounds = list(
                np.unique(distinct[np.arange(1, range_count) * len(distinct) // range_count])[::-1]
            )
        ranges += [
            ScoreRange(slice(start, stop), *ends) for ends in pairwise([None, *bounds, None])
        ]
    return ranges


def partition_by_range(
    score_counts: ScoreCounts, segments: HostArray, ranges: list[ScoreRange]
) -> Iterator[RangeChunk]:
    """Yield a chunk of `score_counts` for each range. `segments` has its global segment indices."""
    full_run = SortedRun(
        score_counts.scores,
        downcast_counts(score_counts.positives),
        downcast_counts(score_counts.negatives),
    )
    for score_range in ranges:
        start, stop = segments.searchsorted([score_range.segments.start, score_range.segments.stop])
        offsets = score_counts.offsets[start : stop + 1].copy()
        if stop > start and (
            score_range.upper_bound is not None or score_range.lower_bound is not None
        ):
            ascending_scores = score_counts.scores[offsets[0] : offsets[1]][
                ::-1
            ]  # searchsorted would copy it.
            segment_end = offsets[1]
            for position, bound in enumerate([score_range.upper_bound, score_range.lower_bound]):
                if bound is not None:
                    offsets[position] = segment_end - bisect.bisect_left(ascending_scores, bound)
        run = full_run.copy_slice(slice(offsets[0], offsets[-1]))
        yield RangeChunk(run, segments[start:stop], np.diff(offsets))


def merge_range(score_range: ScoreRange, chunks: Sequence[RangeChunk]) -> RangeChunk:
    """Merge the chunks of one range from all partitions, summing the counts of equal scores."""
    segments = np.arange(score_range.segments.start, score_range.segments.stop)
    with worker_task_context():
        if len(segments) == 1:
            run = merge_runs(
                [chunk.run for chunk in chunks if len(chunk.run.scores)] or [chunks[0].run]
            )
            return RangeChunk(run, segments, np.array([len(run.scores)]))
        entries = SortedRun(
            *map(np.concatenate, zip(*(chunk.run for chunk in chunks), strict=True))
        )
        merged_indices, score_segments = _find_merged_indices(chunks)
    scores = np.empty(len(score_segments), entries.scores.dtype)
    scores[merged_indices] = entries.scores
    class_counts = (
        downcast_counts(np.bincount(merged_indices, counts).astype(get_accumulator_dtype(counts)))
        for counts in entries[1:]
    )
    return RangeChunk(
        SortedRun(scores, *class_counts), segments, np.bincount(score_segments - segments[0])
    )


def _find_merged_indices(chunks: Sequence[RangeChunk]) -> tuple[HostArray, HostArray]:
    """Return each entry's index among the merged distinct scores, and the segment of each score."""
    scores = np.concatenate([chunk.run.scores for chunk in chunks])
    distinct, ranks = CpuBackend.compute_dense_ranks(scores, compute_value_range(scores))
    segments = np.concatenate(
        [chunk.segment_indices.repeat(chunk.segment_lengths) for chunk in chunks]
    )
    keys = segments * len(distinct) + (len(distinct) - 1 - ranks)
    distinct_keys, merged_indices = CpuBackend.compute_dense_ranks(keys, compute_value_range(keys))
    return merged_indices, distinct_keys // len(distinct)


def _sum_class_counts(merged: RangeChunk) -> HostArray:
    """Return the weighted positive and negative counts, with shape (2, segments)."""
    if len(merged.segment_lengths) == 1:
        return merged.run.compute_class_totals()[:, None]
    segment_starts = merged.segment_lengths.cumsum() - merged.segment_lengths
    return np.array(
        [
            np.add.reduceat(counts, segment_starts, dtype=get_accumulator_dtype(counts))
            for counts in merged.run[1:]
        ]
    )


class _RangeReader(NamedTuple):
    """The operations on one merged range. Its bound methods hide the metadata from Dask.

    Dask would traverse a tuple that is passed as a task argument.
    """

    metadata: BlockMetadata
    range_index: int

    def iterate_blocks(self, merged: RangeChunk) -> Iterator[ScoreBlock]:
        segments, prefix_counts, _, totals = self.metadata
        if self.metadata.is_single_segment:
            yield from iterate_run_blocks(merged.run, self.metadata, self.range_index)
            return
        positives, negatives = (counts.astype(prefix_counts.dtype) for counts in merged.run[1:])
        score_counts = BlockScoreCounts.from_counts(
            positives, negatives, np.append(0, merged.segment_lengths.cumsum())
        )
        yield ScoreBlock(
            (self.range_index, 0),
            segments,
            prefix_counts,
            totals,
            score_counts,
            merged.run.scores.__getitem__,
        )

    def map_blocks(
        self, merged: RangeChunk, function: Callable[[ScoreBlock], Any]
    ) -> list[tuple[slice, Any]]:
        with worker_task_context():
            return apply_to_blocks(self.iterate_blocks(merged), function)

    def gather_influences(
        self, merged: RangeChunk, chunks: list[RangeChunk], score_influences: ScoreInfluences
    ) -> list[HostArray | None]:
        """Return the influence values of each partition's entries, or None for an empty range."""
        if not len(merged.run.scores):
            return [None] * len(chunks)
        with worker_task_context():
            tables = list(map(score_influences, self.iterate_blocks(merged)))
            by_entry = np.concatenate(tables, axis=-1).take(
                _find_merged_indices(chunks)[0], axis=-1
            )
        ends = np.cumsum([len(chunk.run.scores) for chunk in chunks])
        return [table.copy() for table in np.split(by_entry, ends[:-1], axis=-1)]


class DaskRanking(BlockRanking):
    """A ranking whose merged ranges stay on the workers. Each pass runs one task per range."""

    def __init__(
        self,
        shape: tuple[int, int],
        ranges: list[ScoreRange],
        merged: Sequence[Any],
        chunks: Sequence[Sequence[Any]],
    ) -> None:
        """`chunks` is indexed by range and partition, and is needed only for influence values."""
        self.shape, self._ranges, self._merged_chunks, self._partition_chunks = (
            shape,
            ranges,
            merged,
            chunks,
        )

    def _build_metadata(self) -> tuple[list[BlockMetadata], HostArray]:
        class_counts = dask.compute(*map(dask.delayed(_sum_class_counts), self._merged_chunks))
        segments = [score_range.segments for score_range in self._ranges]
        return build_block_metadata(segments, list(class_counts), self.shape[0] * self.shape[1])

    def _iterate_blocks(self, range_index: int) -> Iterator[ScoreBlock]:
        return self._get_range_reader(range_index).iterate_blocks(
            self._merged_chunks[range_index].compute()
        )

    def _get_range_reader(self, range_index: int) -> _RangeReader:
        return _RangeReader(self._metadata_and_totals[0][range_index], range_index)

    def _map_block_indices[Result](
        self, function: Callable[[ScoreBlock], Result], range_indices: list[int]
    ) -> list[list[tuple[slice, Result]]]:
        shared_function = to_graph_constant(function)
        tasks = (
            dask.delayed(self._get_range_reader(range_index).map_blocks)(
                self._merged_chunks[range_index], shared_function
            )
            for range_index in range_indices
        )
        return list(dask.compute(*tasks))

    def build_partition_influences(
        self, gradients: HostArray, corners: HostArray | None, dtype: type
    ) -> list[list[Any]]:
        """Return delayed influence tables, indexed by partition and range.

        Each table has the shape (metrics, classes, distinct scores).
        """
        score_influences = to_graph_constant(ScoreInfluences(self, gradients, corners, dtype))
        by_range = [
            dask.delayed(self._get_range_reader(range_index).gather_influences)(
                merged, list(chunks), score_influences
            )
            for range_index, (merged, chunks) in enumerate(
                zip(self._merged_chunks, self._partition_chunks, strict=True)
            )
        ]
        return [
            [tables[partition_index] for tables in by_range]
            for partition_index in range(len(self._partition_chunks[0]))
        ]


def to_graph_constant(value: Any) -> Any:
    """Return `value` as one graph node that many tasks can share and Dask does not traverse."""
    return dask.delayed([value], traverse=False)[0]
