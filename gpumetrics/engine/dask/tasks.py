"""The Dask tasks that validate a partition, compute its statistics and shuffle it by query."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.dispatch import backend_info, retry_on_device_oom, select_backend
from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    HostArray,
    RowGroups,
    ScoreCounts,
    to_host,
)
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.engine.dask.partitions import RowOffset
from gpumetrics.engine.dask.range_partitioning import RangeChunk, ScoreRange, partition_by_range
from gpumetrics.engine.dask.workers import worker_task_context
from gpumetrics.engine.executor import build_row_grouping
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.columns import ScoreColumn, WeightColumn, validate_columns
from gpumetrics.inputs.data_frames import get_pandas_indexes, validate_row_order
from gpumetrics.inputs.grouping import (
    GroupByColumns,
    GroupIndex,
    GroupingSpec,
    GroupKeys,
    combine_group_columns,
    group_by_value,
    read_groups,
)
from gpumetrics.inputs.labels import EncodedLabels
from gpumetrics.inputs.summary import InputSummary, TaskOptions
from gpumetrics.inputs.targets import RawInputs, TargetLoader
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.base import Statistic, StatisticMap, StatisticValues
from gpumetrics.statistics.confusion_counts import LabelPairTable
from gpumetrics.statistics.retrieval import QueryMeanStatistic, QueryRankings
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec, rank_columns

# The approximate number of scores that each partition contributes to the choice of range bounds.
_SAMPLE_ELEMENT_COUNT = 2048


class PartitionWeights(WeightColumn):
    """The `sample_weight` of one partition, which may be zero in every row.

    All partitions are scaled by the same factor, as the weights of a single array are.
    """

    may_be_zero = True
    global_half_exponent: int | None = None  # that of the largest weight in any partition

    @property
    def half_exponent(self) -> int:
        if self.global_half_exponent is None:
            return super().half_exponent
        return self.global_half_exponent


class PartitionInputs(NamedTuple):
    name: str  # of the predictions
    offset: RowOffset
    y_true: Any
    predictions: Any
    weights: Any
    group_columns: dict[str, Any]  # the grouping columns, by name
    options: TaskOptions


class PartitionSummary(NamedTuple):
    summary: InputSummary
    score_sample: HostArray  # a strided sample of the rows
    index_hash_differences: dict[tuple[str, str], int]
    max_weight: float


class PartitionContext(NamedTuple):
    """The task and the grouping under which every partition is read."""

    task: Task
    grouping_spec: GroupingSpec  # without its columns
    group_index: GroupIndex
    group_by: GroupByColumns
    weight_half_exponent: int


class PartialReduction(NamedTuple):
    """The merged accumulators of some partitions."""

    accumulators: StatisticValues  # without the rankings
    used_cuda: bool


@contextlib.contextmanager
def _open_batch(inputs: PartitionInputs, backend: str, *, sorts: bool) -> Iterator[Batch]:
    """Yield the validated batch of one partition, with its backend entered."""
    name, offset, y_true, predictions, weights, _, options = inputs
    if sorts and backend == "auto" and _has_gpu():
        backend = "cuda"
    with (
        worker_task_context(),
        select_backend(backend, predictions, y_true, weights) as selected_backend,
    ):
        with _locate_errors(offset.in_input):
            validate_row_order({"y_true": y_true, name: predictions, "sample_weight": weights})
            raw_inputs = RawInputs(y_true, predictions, weights, name)
            batch = TargetLoader(
                selected_backend, raw_inputs, options, PartitionWeights
            ).load_batch(name, predictions)
            if len(batch.true_labels.values) != len(y_true):
                raise InputError(
                    "unsupported_dask_shape",
                    "Dask input takes one label, or one row of a multilabel task, for each row.",
                )
        yield batch


@contextlib.contextmanager
def _locate_errors(first_row: int) -> Iterator[None]:
    """Add the partition's first row to the message of any `ValueError` in the block."""
    try:
        yield
    except ValueError as error:
        raise InputError(
            "invalid_partition",
            "In the partition that starts at row {first_row:,}: {cause}",
            first_row=first_row,
            cause=error.message if isinstance(error, InputError) else str(error),
        ) from None


@functools.cache
def _has_gpu() -> bool:
    """Return whether CUDA is available. A worker is long-lived, so initialization amortizes."""
    return backend_info().cuda_available


@contextlib.contextmanager
def open_partition(
    inputs: PartitionInputs, context: PartitionContext, backend: str
) -> Iterator[tuple[TaskBatch, RowGrouping]]:
    """Yield the partition's batch and its grouping. Group indices are global, so some are empty."""
    with _open_batch(inputs, backend, sorts=True) as batch:
        if isinstance(batch.weights, PartitionWeights):
            batch.weights.global_half_exponent = context.weight_half_exponent
        group_bys, groups = (
            {
                context.group_by,
                combine_group_columns(context.group_by, context.grouping_spec.queries),
            },
            {},
        )
        for group_by in group_bys & context.group_index.groups.keys():
            local_keys, local_groups = _group_partition_rows(
                batch.backend, inputs.group_columns, context.group_index, group_by
            )
            global_keys = context.group_index.groups[group_by]
            groups[group_by] = RowGroups(
                _to_global_codes(global_keys, local_keys, batch.backend, local_groups),
                global_keys.sizes,
            )
        yield (
            TaskBatch(batch, context.task, return_indices=True),
            build_row_grouping(
                context.group_by, context.grouping_spec, context.group_index, groups
            ),
        )


def _group_partition_rows(
    backend: Backend, columns: dict[str, Any], group_index: GroupIndex, group_by: GroupByColumns
) -> tuple[GroupKeys, RowGroups]:
    codes = {}
    for name in group_by:
        keys, groups = read_groups(backend, name, columns[name])
        codes[name] = _to_global_codes(group_index.columns[name], keys, backend, groups)
    return group_index.group_rows(backend, group_by, codes)


def _to_global_codes(
    global_keys: GroupKeys, local_keys: GroupKeys, backend: Backend, groups: RowGroups
) -> Array:
    """Return the codes of `groups`, converted from `local_keys` to `global_keys`."""
    global_indices = global_keys.find_indices(local_keys)
    return backend.to_backend_array(global_indices).take(groups.codes)


def find_group_keys(offset: RowOffset, name: str, column: Any) -> GroupKeys:
    with (
        worker_task_context(),
        select_backend("cpu") as cpu_backend,
        _locate_errors(offset.in_input),
    ):
        return read_groups(cpu_backend, name, column)[0]


def find_group_combinations(
    columns: dict[str, Any], group_index: GroupIndex, group_by: GroupByColumns
) -> GroupKeys:
    with worker_task_context(), select_backend("cpu") as cpu_backend:
        return _group_partition_rows(cpu_backend, columns, group_index, group_by)[0]


@retry_on_device_oom
def summarize_partition(
    inputs: PartitionInputs, options: TaskOptions, *, backend: str
) -> PartitionSummary:
    with _open_batch(inputs, backend, sorts=False) as batch:
        summary, scores = (
            InputSummary.from_batch(batch, options, inputs.offset.in_input),
            batch.scores,
        )
        step = scores.values.size // _SAMPLE_ELEMENT_COUNT + 1
        rows = scores.values.reshape(summary.row_count, -1)[::step]
        rows = batch.backend.xp.zeros(rows.shape) if batch.logit_summary else rows
        sample = to_host(scores.with_values(batch.backend, rows.copy()).to_native_dtype())
        max_weight = 1 if batch.weights is None else batch.weights.value_range.maximum
        return PartitionSummary(summary, sample, _diff_index_hashes(inputs), max_weight)


def _diff_index_hashes(inputs: PartitionInputs) -> dict[tuple[str, str], int]:
    """Return the difference of the hashes for each pair of unequal pandas indexes.

    The differences sum to 0 over all partitions if one index is a permutation of the other.
    """
    name, _, y_true, predictions, weights, columns, _ = inputs
    arguments = {"y_true": y_true, name: predictions, "sample_weight": weights, **columns}
    pairs = itertools.combinations(get_pandas_indexes(arguments), 2)
    return {(a, b): _hash_index(x) - _hash_index(y) for (a, x), (b, y) in pairs if not x.equals(y)}


def _hash_index(index: Any) -> int:
    return int(sys.modules["pandas"].util.hash_pandas_object(index).sum())


@retry_on_device_oom
def find_predicted_classes(inputs: PartitionInputs, *, backend: str) -> list[Any]:
    with _open_batch(inputs, backend, sorts=False) as batch:
        return batch.predicted_labels.classes


@retry_on_device_oom
def count_label_pairs(inputs: PartitionInputs, *, backend: str) -> LabelPairTable:
    with _open_batch(inputs, backend, sorts=False) as batch:
        return LabelPairTable.from_batch(batch)


@retry_on_device_oom
def reduce_partition(
    inputs: PartitionInputs,
    context: PartitionContext,
    statistics: list[Statistic[Any]],
    rankings: dict[SortSpec, list[ScoreRange]],
    *,
    backend: str,
) -> tuple[PartialReduction, *tuple[RangeChunk, ...]]:
    """Return the accumulators of `statistics`, then a chunk for each range of each ranking."""
    with open_partition(inputs, context, backend) as (task_batch, grouping):
        accumulators = StatisticMap(
            (statistic, statistic.create_accumulator(task_batch, grouping))
            for statistic in statistics
        )
        chunks: list[RangeChunk] = []
        for sort_spec, ranges in rankings.items():
            binary_scores, segments = drop_empty_segments(
                task_batch.backend, sort_spec.build_binary_scores(task_batch, grouping)
            )
            *columns, offsets = rank_columns(
                task_batch.backend, binary_scores
            ).compute_score_counts(narrow=True)
            scores, positives, negatives = map(to_host, columns)
            chunks += partition_by_range(
                ScoreCounts(scores, positives, negatives, offsets), segments, ranges
            )
        return PartialReduction(accumulators, task_batch.backend.name == "cuda"), *chunks


def drop_empty_segments(
    backend: Backend, binary_scores: BinaryScores
) -> tuple[BinaryScores, HostArray]:
    """Return `binary_scores` without empty groups, and the global index of each segment."""
    column_offsets = np.arange(binary_scores.scores.shape[1]) * binary_scores.group_count
    if binary_scores.groups is None:
        return binary_scores, column_offsets
    codes = binary_scores.groups.codes
    group_indices, groups = group_by_value(
        backend, codes, ValueRange(codes.dtype, 0, binary_scores.group_count - 1)
    )
    return binary_scores._replace(groups=groups), (column_offsets[:, None] + group_indices).ravel()


def merge_reductions(reductions: Sequence[PartialReduction]) -> PartialReduction:
    accumulators = StatisticMap(
        (
            s,
            functools.reduce(
                s.merge_accumulators, (reduction.accumulators[s] for reduction in reductions)
            ),
        )
        for s in reductions[0].accumulators
    )
    return PartialReduction(accumulators, any(reduction.used_cuda for reduction in reductions))


def partition_by_query(
    inputs: PartitionInputs, context: PartitionContext, first_queries: HostArray
) -> list[list[HostArray]]:
    """Return, for each task, the query codes, scores, grades and weights of its rows.

    `first_queries` has the index of the first query of each task.
    """
    with open_partition(inputs, context, "cpu") as (task_batch, grouping):
        assert grouping.queries is not None
        codes, grades = grouping.queries.codes, task_batch.batch.grades
        is_relevant, _ = task_batch.true_classes
        columns = [
            codes,
            task_batch.scores.to_native_dtype()
            if task_batch.scores.values.ndim == 1
            else task_batch.binary_scores.scores[:, 0],
            is_relevant if grades is None else grades.values,
            np.ones(len(codes), bool) if task_batch.weights is None else task_batch.weights,
        ]
    task_indices = (first_queries.searchsorted(codes, "right") - 1).astype(np.uint16)
    ends = np.bincount(task_indices, minlength=len(first_queries)).cumsum()
    return [
        [column[row_indices] for column in columns]
        for row_indices in np.split(task_indices.argsort(kind="stable"), ends[:-1])
    ]


@retry_on_device_oom
def apply_metrics(
    chunks: Sequence[list[HostArray]], statistics: list[QueryMeanStatistic], *, backend: str
) -> list[HostArray]:
    """Return the weighted values by query of each statistic. `chunks` hold complete queries."""
    codes, *columns = map(np.concatenate, zip(*chunks, strict=True))
    codes -= codes.min()
    with (
        worker_task_context(),
        select_backend(backend, *columns, needs_sort=True) as selected_backend,
    ):
        scores, grades = (
            ScoreColumn(selected_backend, "y_score", column) for column in columns[:2]
        )
        labels, weights = (
            EncodedLabels(selected_backend, "y_true", columns[1] > 0),
            WeightColumn(selected_backend, "", columns[2]),
        )
        weights.may_be_zero = True
        validate_columns(labels, scores, grades, weights)
        binary_scores = (
            Batch(labels, scores, None)
            .to_binary(1)
            ._replace(
                weights=weights.values,
                groups=RowGroups(selected_backend.to_backend_array(codes), np.bincount(codes)),
            )
        )
        queries = QueryRankings(
            selected_backend, binary_scores, None if grades.dtype == bool else grades
        )
        return [statistic.compute_weighted_values(queries) for statistic in statistics]
