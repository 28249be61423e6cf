"""The Dask tasks that compute influence values, once the statistics of all rows are known.

They run on the workers' CPUs, since their lookup tables and results are in host memory.

Sampling units (clusters or rows) span workers, so they are hashed into buckets. Up to a limit, each
unit has a bucket to itself. Above it, the hashes are truncated until the buckets fit, and each
bucket is treated as a cluster. The variance estimate stays unbiased, but is slightly noisier. An
*entry* is a (bucket, stratum) pair that has rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gpumetrics.backends.bootstrap import hash_splitmix64
from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.cpu.ranking import CpuRanking
from gpumetrics.backends.cpu.reductions import compute_value_range
from gpumetrics.backends.cpu.score_blocks import ScoreBlock
from gpumetrics.backends.protocol import HostArray, RowGroups, SamplingUnits, select_influence_dtype
from gpumetrics.engine.dask.tasks import (
    PartitionContext,
    PartitionInputs,
    drop_empty_segments,
    open_partition,
)
from gpumetrics.engine.dask.workers import worker_task_context
from gpumetrics.engine.executor import get_pass_units, sum_pass_influences
from gpumetrics.exceptions import InputError
from gpumetrics.inference.estimator import FusedPass
from gpumetrics.inference.sampling_design import SamplingDesign, StratumSums
from gpumetrics.inputs.grouping import GroupByColumns, read_groups
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.statistics.influence_passes import subdivide_groups
from gpumetrics.statistics.rank_sums import RankingPass
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec

# A key combines a hash of this many bits with one of at most 2^26 strata, and fits in an int64.
_HASH_BITS, _MIN_HASH_BITS = 36, 4
ENTRIES_PER_STRATUM, MAX_BUCKET_ENTRIES = 1 << 17, 1 << 21


def hash_ids(ids: HostArray) -> HostArray:
    """Return a 64-bit hash of each ID that does not depend on the partition's dtype."""
    if ids.dtype.kind == "f":
        is_integral = (ids == np.floor(ids)) & (abs(ids) < 2**63)
        integers = np.where(is_integral, ids, 0).astype(np.int64)
        ids = np.where(is_integral, integers, ids.astype(np.float64).view(np.int64))
    if ids.dtype.kind in "biuM":
        ids = ids.astype(np.uint64 if ids.dtype.kind == "u" else np.int64).astype(np.uint64)
    else:
        ids = pd.util.hash_array(ids.astype(str).astype(object), categorize=False)
    return hash_splitmix64(ids, 1)


class HashedRows(NamedTuple):
    """The stratum of each row, and the hash of its sampling unit."""

    hashes: HostArray
    stratum_indices: HostArray
    stratum_count: int

    def compute_keys(self, hash_bits: int) -> HostArray:
        """Return each row's entry key, from the top `hash_bits` of its hash and its stratum."""
        return np.asarray(
            (self.hashes >> (64 - hash_bits)).astype(np.int64) * self.stratum_count
            + self.stratum_indices
        )


class BucketCounts(NamedTuple):
    """The weighted row count of each bucket in each stratum."""

    hash_bits: int
    keys: HostArray  # ascending
    weighted_counts: HostArray
    squared_weights: HostArray  # by stratum
    max_entries: int

    @classmethod
    def from_rows(
        cls, hashed_rows: HashedRows, weights: HostArray | None, true_stratum_count: int
    ) -> Self:
        """Count the rows of one partition.

        `true_stratum_count` excludes classes that are only predicted, so that all models get the
        same buckets.
        """
        max_entries = min(ENTRIES_PER_STRATUM * max(true_stratum_count, 2), MAX_BUCKET_ENTRIES)
        weights = np.ones(len(hashed_rows.stratum_indices)) if weights is None else weights
        squared_weights = np.bincount(
            hashed_rows.stratum_indices, weights * weights, hashed_rows.stratum_count
        )
        return cls(
            _HASH_BITS, hashed_rows.compute_keys(_HASH_BITS), weights, squared_weights, max_entries
        )._shrink_to_limit()

    @classmethod
    def merge_all(cls, counts: Sequence[Self]) -> Self:
        return functools.reduce(cls._merge_with, counts)

    def _merge_with(self, other: Self) -> Self:
        hash_bits = min(self.hash_bits, other.hash_bits)
        keys = np.concatenate(
            [self._truncate_hashes(hash_bits).keys, other._truncate_hashes(hash_bits).keys]
        )
        weighted_counts, squared_weights = (
            np.append(self.weighted_counts, other.weighted_counts),
            other.squared_weights,
        )
        return type(self)(
            hash_bits,
            keys,
            weighted_counts,
            self.squared_weights + squared_weights,
            self.max_entries,
        )._shrink_to_limit()

    def _truncate_hashes(self, hash_bits: int) -> Self:
        hashes, strata = np.divmod(self.keys, stratum_count := len(self.squared_weights))
        return self._replace(
            hash_bits=hash_bits,
            keys=(hashes >> (self.hash_bits - hash_bits)) * stratum_count + strata,
        )

    def _shrink_to_limit(self) -> Self:
        """Truncate the hashes until the entries fit. The partitioning has no effect on that."""
        counts = self._sum_duplicate_keys()
        while len(counts.keys) > self.max_entries and counts.hash_bits > _MIN_HASH_BITS:
            counts = counts._truncate_hashes(
                min(counts.hash_bits - 1, self.max_entries.bit_length())
            )._sum_duplicate_keys()
        return counts

    def _sum_duplicate_keys(self) -> Self:
        with worker_task_context():
            keys, codes = CpuBackend.compute_dense_ranks(self.keys, compute_value_range(self.keys))
        return self._replace(keys=keys, weighted_counts=np.bincount(codes, self.weighted_counts))

    def build_design(
        self, group_count: int, *, are_clusters: bool
    ) -> tuple[SamplingDesign, "BucketLookup"]:
        """Return the sampling design for the client, and the lookup table for the workers."""
        stratum_count = len(self.squared_weights)
        strata = (self.keys % stratum_count).astype(np.uint32)
        stratum_sums, corrections = StratumSums.from_unit_weights(
            CpuBackend(), self.weighted_counts, strata, stratum_count
        )
        unit_keys = self.keys // (stratum_count // group_count)
        is_first = np.append(True, unit_keys[1:] != unit_keys[:-1])
        parent_indices = (unit_keys[is_first] % group_count).astype(np.uint32)
        groups = RowGroups(parent_indices, np.bincount(parent_indices)) if group_count > 1 else None
        design = SamplingDesign.from_stratum_sums(
            SamplingUnits(len(parent_indices)),
            groups,
            stratum_sums,
            self.squared_weights,
            are_clusters=are_clusters,
        )
        return design, BucketLookup(
            self.hash_bits, self.keys, corrections, is_first.cumsum(dtype=np.uint32) - 1
        )


class BucketLookup(NamedTuple):
    """The leverage correction and the sampling unit of each entry, sorted by key."""

    hash_bits: int
    keys: HostArray
    leverage_corrections: HostArray
    unit_indices: HostArray

    def find_partition_units(self, hashed_rows: HashedRows) -> tuple[SamplingUnits, HostArray]:
        """Return the sampling units of one partition, and the global index of each."""
        keys = hashed_rows.compute_keys(self.hash_bits)
        distinct_keys, codes = CpuBackend.compute_dense_ranks(keys, compute_value_range(keys))
        entry_indices = self.keys.searchsorted(distinct_keys)
        if (self.keys.take(entry_indices, mode="clip") != distinct_keys).any():
            raise InputError(
                "rows_changed", "The rows changed between two passes. Persist the collection first."
            )
        global_indices = self.unit_indices[entry_indices]
        is_first = np.append(True, global_indices[1:] != global_indices[:-1])
        local_indices = is_first.cumsum(dtype=np.uint32) - 1
        return SamplingUnits(
            int(local_indices[-1]) + 1,
            local_indices[codes],
            self.leverage_corrections[entry_indices][codes],
        ), global_indices[is_first]


type InfluencesByMetric = dict[str, tuple[HostArray | slice, HostArray]]
"""The global indices of some sampling units and their influence values, keyed by metric name."""


def count_buckets(
    partition: PartitionInputs,
    context: PartitionContext,
    clusters: GroupByColumns,
    true_stratum_count: int,
) -> BucketCounts:
    with open_partition(partition, context, "cpu") as (task_batch, grouping):
        return BucketCounts.from_rows(
            _hash_rows(partition, task_batch, grouping, clusters),
            task_batch.weights,
            true_stratum_count,
        )


def _hash_rows(
    partition: PartitionInputs,
    task_batch: TaskBatch,
    grouping: RowGrouping,
    clusters: GroupByColumns,
) -> HashedRows:
    """Return the stratum and the unit hash of each row. Without `clusters`, a unit is a row."""
    stratum_indices, stratum_sizes = subdivide_groups(grouping, *task_batch.true_classes)
    hashes = np.zeros(len(stratum_indices), np.uint64)
    for name in clusters:
        keys, groups = read_groups(task_batch.backend, name, partition.group_columns[name])
        key_hashes = np.append(hash_ids(keys.keys), np.uint64(0))  # 0 is the missing group's.
        hashes = hash_ids(hashes + key_hashes[groups.codes])
    if not clusters:
        # A row must hash equally for every model, and the models' chunks may differ.
        row_indices = partition.offset.in_valid_rows + np.arange(len(stratum_indices))
        hashes = hash_ids(hash_ids(row_indices))
    return HashedRows(hashes, stratum_indices, len(stratum_sizes))


def compute_partition_influences(
    partition: PartitionInputs,
    context: PartitionContext,
    passes: list[FusedPass],
    buckets: dict[GroupByColumns, BucketLookup],
    score_influences: dict[int, list[HostArray | None]],
) -> InfluencesByMetric:
    """Return the influence values of the sampling units in one partition.

    `score_influences` maps the index of each ranking pass to the influence values of this
    partition's distinct scores, with one table for each score range.
    """
    with open_partition(partition, context, "cpu") as (task_batch, grouping):
        units = {
            clusters: lookup.find_partition_units(
                _hash_rows(partition, task_batch, grouping, clusters)
            )
            for clusters, lookup in buckets.items()
        }
        tables = {
            id(passes[pass_index]): range_tables
            for pass_index, range_tables in score_influences.items()
        }

        def run_pass(fused_pass: FusedPass) -> Any:
            pass_units = get_pass_units(
                fused_pass,
                units[fused_pass.cluster_level.get_cluster_columns(context.grouping_spec)][0],
            )
            if isinstance(fused_pass.influence_pass, RankingPass):
                return _scatter_score_influences(
                    task_batch,
                    grouping,
                    fused_pass.influence_pass.sort_spec,
                    tables[id(fused_pass)],
                    pass_units,
                )
            return fused_pass.influence_pass.compute_influences(
                task_batch, grouping, fused_pass.gradients, pass_units
            )

        totals = sum_pass_influences(passes, run_pass)
    global_indices = {
        name: units[fused_pass.cluster_level.get_cluster_columns(context.grouping_spec)][1]
        for fused_pass in passes
        for name in fused_pass.metrics
    }
    return {
        name: (global_indices[name], values.astype(np.float32)) for name, values in totals.items()
    }


def _scatter_score_influences(
    task_batch: TaskBatch,
    grouping: RowGrouping,
    sort_spec: SortSpec,
    tables: list[HostArray | None],
    units: SamplingUnits,
) -> HostArray:
    """Look up each row's influence by its score in `tables`, and return the sums by unit."""
    table = np.concatenate(
        [range_table for range_table in tables if range_table is not None], axis=-1
    )
    binary_scores, _ = drop_empty_segments(
        task_batch.backend, sort_spec.build_binary_scores(task_batch, grouping)
    )
    total: Any = 0
    offset = 0
    for _, piece in binary_scores.split_by_weight_column():
        ranking = CpuRanking(task_batch.backend, piece, return_indices=True)
        block_slices = {}
        for _, (block_id, size) in ranking.map_blocks(
            lambda block: (block.block_id, len(block.counts.last_key_indices))
        ):
            block_slices[block_id], offset = slice(offset, offset + size), offset + size
        get_influences = functools.partial(_get_block_influences, table, block_slices)
        total = total + ranking.scatter_to_units(
            get_influences, len(table), sort_spec.expand_units(task_batch, units)
        )
    return np.asarray(total)


def _get_block_influences(
    table: HostArray, block_slices: dict[tuple[int, int], slice], block: ScoreBlock
) -> HostArray:
    return table[..., block_slices[block.block_id]]


def sum_influences(
    unit_counts: dict[str, int], inputs: Sequence[InfluencesByMetric]
) -> InfluencesByMetric:
    totals = {
        name: np.zeros(unit_count, select_influence_dtype(unit_count))
        for name, unit_count in unit_counts.items()
    }
    for by_metric in inputs:
        for name, (unit_indices, values) in by_metric.items():
            totals[name][unit_indices] += values
    return {name: (slice(None), total) for name, total in totals.items()}
