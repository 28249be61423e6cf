"""The executor for Dask collections. Each computation is one pass over the partitions."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import dask
import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import (
    Array,
    Backend,
    HostArray,
    RowGroups,
    select_influence_dtype,
)
from gpumetrics.engine.dask import influence_tasks, tasks
from gpumetrics.engine.dask.influence_tasks import BucketCounts
from gpumetrics.engine.dask.partitions import align_partitions, find_shuffle_tasks
from gpumetrics.engine.dask.range_partitioning import (
    DaskRanking,
    ScoreRange,
    merge_range,
    plan_ranges,
    to_graph_constant,
)
from gpumetrics.engine.dask.tasks import PartitionContext, PartitionInputs, PartitionSummary
from gpumetrics.engine.executor import build_row_grouping
from gpumetrics.engine.planning import EvaluationSettings
from gpumetrics.exceptions import InputError
from gpumetrics.inference.estimator import ClusterLevel, FusedPass
from gpumetrics.inference.sampling_design import SamplingDesign
from gpumetrics.inputs.class_scores import subtract_other_column
from gpumetrics.inputs.data_frames import create_row_order_error
from gpumetrics.inputs.grouping import (
    NO_GROUPING,
    GroupByColumns,
    GroupIndex,
    GroupingSpec,
    GroupKeys,
)
from gpumetrics.inputs.labels import ObservedClasses
from gpumetrics.inputs.summary import InputSummary, TaskOptions
from gpumetrics.inputs.task_inference import PredictionFormat, Task, infer_task
from gpumetrics.statistics.base import Statistic, StatisticMap, StatisticValues
from gpumetrics.statistics.confusion_counts import LabelPairTable
from gpumetrics.statistics.rank_sums import RankingPass, RankStatistic
from gpumetrics.statistics.retrieval import QueryMeanStatistic, sum_over_queries
from gpumetrics.statistics.sorting import SortSpec

# One task merges the distinct scores of about this many elements.
ELEMENTS_PER_TASK = 1 << 20
# The graph has an entry per (partition, merge task) pair, which costs as much as a small merge.
# Tasks grow by a bounded factor to meet the entry target, and without bound to meet the task limit.
_TARGET_GRAPH_ENTRIES, _MAX_TASK_GROWTH, MAX_MERGE_TASKS = 512, 4, 512
# The number of inputs of each task in a tree reduction.
_FAN_IN = 3


class DaskExecutor:
    """An `Executor` whose statistics are computed by Dask workers."""

    in_memory_row_count = 0
    ignored_row_count: int | None = None

    def __init__(
        self,
        backend: str,
        y_true: Any,
        sample_weight: Any,
        options: TaskOptions,
        grouping_spec: GroupingSpec = NO_GROUPING,
        group_bys: Sequence[GroupByColumns] = (),
    ) -> None:
        self.backend: Backend = CpuBackend()  # of the client
        self.worker_backend_name, self.grouping_spec = backend, grouping_spec
        self._y_true, self._weights = y_true, sample_weight
        self._ignore_index = options.ignore_index
        self.designs: dict[Hashable, tuple[SamplingDesign, Any]] = {}
        self._persisted_partitions: list[dict[str, Any]] = []
        self.group_index = self._build_group_index(group_bys)

    def _build_group_index(self, group_bys: Sequence[GroupByColumns]) -> GroupIndex:
        """Return the index of all groups. Clusters are only hashed, as they may be very many."""
        names = list(dict.fromkeys(name for group_by in group_bys for name in group_by))
        if not names:
            return GroupIndex({})
        columns = {name: self.grouping_spec.columns[name] for name in names}
        if self._ignore_index is None:
            partitions = align_partitions(columns)
        else:
            with_labels = align_partitions({"y_true": self._y_true} | columns, self._ignore_index)
            partitions = [(offset, *values) for offset, _, *values in with_labels]
        find_keys = dask.delayed(tasks.find_group_keys)
        by_name = {
            name: _tree_reduce(
                GroupKeys.from_partitions,
                [find_keys(partition[0], name, partition[position]) for partition in partitions],
            )
            for position, name in enumerate(names, start=1)
        }
        group_index = GroupIndex(dask.compute(by_name)[0])
        shared_index, find_keys = (
            to_graph_constant(group_index),
            dask.delayed(tasks.find_group_combinations),
        )
        tables = [dict(zip(names, partition[1:], strict=True)) for partition in partitions]
        multi_column_group_bys = [group_by for group_by in group_bys if len(group_by) > 1]
        combinations = (
            _tree_reduce(
                GroupKeys.from_partitions,
                [find_keys(table, shared_index, group_by) for table in tables],
            )
            for group_by in multi_column_group_bys
        )
        group_index.groups.update(
            zip(multi_column_group_bys, dask.compute(*combinations), strict=True)
        )
        return group_index

    def persist_shuffled_rows(self, models: dict[str, Any]) -> None:
        """Persist the arguments on the workers if any of them comes from a shuffle or a join.

        Paired tests need the same row order in every pass, which a shuffle does not guarantee.
        """
        arguments = {"y_true": self._y_true} | models | self._optional_arguments
        if models and any(map(find_shuffle_tasks, arguments.values())):
            (partitions,) = dask.persist(
                [list(partition) for partition in align_partitions(arguments, self._ignore_index)]
            )
            self._persisted_partitions = [
                dict(zip(["offset", *arguments], partition, strict=True))
                for partition in partitions
            ]

    @property
    def _optional_arguments(self) -> dict[str, Any]:
        return {"sample_weight": self._weights} | self.grouping_spec.columns

    def load_model(
        self, name: str, predictions: Any, settings: EvaluationSettings
    ) -> "DaskModelData":
        arguments = {"y_true": self._y_true, name: predictions} | self._optional_arguments
        persisted = [
            tuple(partition[key] for key in ("offset", *arguments))
            for partition in self._persisted_partitions
        ]
        partitions = [
            dask.delayed(PartitionInputs)(
                name,
                *values[:4],
                dict(zip(self.grouping_spec.columns, values[4:], strict=True)),
                to_graph_constant(settings.options),
            )
            for values in persisted or align_partitions(arguments, self._ignore_index)
        ]
        return DaskModelData(self, name, partitions, settings)


class DaskModelData:
    """The `ModelData` of a `DaskExecutor`. Its constructor runs the pass that infers the task."""

    def __init__(
        self, executor: DaskExecutor, name: str, partitions: list[Any], settings: EvaluationSettings
    ) -> None:
        self.executor, self.partitions, self.backend_name = executor, partitions, "cpu"
        self.keeps_chunks = settings.inference is not None
        partition_summaries: list[PartitionSummary] = dask.compute(
            *self.map_partitions(tasks.summarize_partition, settings.options)
        )
        self.summary = functools.reduce(
            InputSummary.merge_with,
            (partition_summary.summary for partition_summary in partition_summaries),
        )
        for names in dict.fromkeys(
            names
            for partition_summary in partition_summaries
            for names in partition_summary.index_hash_differences
        ):
            if (
                sum(
                    partition_summary.index_hash_differences.get(names, 0)
                    for partition_summary in partition_summaries
                )
                % 2**64
                == 0
            ):
                raise create_row_order_error(*names)
        self.summary = _with_global_weight_scale(self.summary, partition_summaries)

        @functools.cache
        def find_predicted_classes() -> ObservedClasses:
            classes_by_partition = dask.compute(*self.map_partitions(tasks.find_predicted_classes))
            return ObservedClasses(name, sorted(set().union(*classes_by_partition)))

        def count_pairs() -> LabelPairTable:
            return LabelPairTable.from_chunks(
                dask.compute(*self.map_partitions(tasks.count_label_pairs)), name
            )

        self.task = infer_task(self.summary, settings.options, find_predicted_classes, count_pairs)
        self.plan = settings.plan_statistics(self.task, name)
        self.score_sample = _to_ranking_scores(
            np.concatenate(
                [partition_summary.score_sample for partition_summary in partition_summaries]
            ),
            self.task,
        )

    def map_partitions(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return a delayed call of `function(partition, *arguments)` for each partition."""
        delayed_function = dask.delayed(
            functools.partial(function, backend=self.executor.worker_backend_name), pure=False
        )
        shared_arguments = list(map(to_graph_constant, arguments))
        return [delayed_function(partition, *shared_arguments) for partition in self.partitions]

    def compute_statistics(
        self, group_by: GroupByColumns, statistics: list[Statistic[Any]]
    ) -> "DaskStatistics":
        return DaskStatistics(self, group_by, statistics)

    def clear_sort_cache(self) -> None:
        """Do nothing, since each `DaskStatistics` owns its rankings."""


class DaskStatistics:
    """The `GroupedStatistics` of Dask input. Its rankings stay on the workers."""

    def __init__(
        self, model: DaskModelData, group_by: GroupByColumns, statistics: list[Statistic[Any]]
    ) -> None:
        executor = model.executor
        self._model, self.backend, self.task = model, executor.backend, model.task
        self._context = PartitionContext(
            model.task,
            executor.grouping_spec._replace(columns={}),
            executor.group_index,
            group_by,
            model.summary.weight_half_exponent,
        )
        groups = {
            columns: RowGroups(None, keys.sizes)
            for columns, keys in executor.group_index.groups.items()
        }
        self.grouping = build_row_grouping(
            group_by, executor.grouping_spec, executor.group_index, groups
        )
        self._rankings: dict[SortSpec, DaskRanking] = {}
        sort_specs = dict.fromkeys(s.sort_spec for s in statistics if isinstance(s, RankStatistic))
        additive_statistics = [
            s for s in statistics if not isinstance(s, RankStatistic | QueryMeanStatistic)
        ]
        self.statistics = StatisticMap(
            (s, s.finalize_accumulator(accumulator))
            for s, accumulator in self._reduce_partitions(additive_statistics, sort_specs).items()
        )
        self.statistics.update(
            self._compute_query_statistics(
                [s for s in statistics if isinstance(s, QueryMeanStatistic)]
            )
        )
        for statistic in statistics:
            if isinstance(statistic, RankStatistic):
                self.statistics[statistic] = statistic.compute_from_ranking(
                    self.get_ranking(statistic.sort_spec), self.grouping
                )

    def _compute_query_statistics(self, statistics: list[QueryMeanStatistic]) -> StatisticValues:
        """Shuffle the rows by query, and return each of `statistics` summed by group."""
        if not statistics or (queries := self.grouping.queries) is None:
            return StatisticMap()
        task_size = self._choose_task_size(self._model.summary.row_count)
        first_queries = np.unique(
            (queries.sizes.cumsum() - queries.sizes) // task_size, return_index=True
        )[1]
        shuffle_rows, context = (
            dask.delayed(tasks.partition_by_query, pure=False),
            to_graph_constant(self._context),
        )
        chunks_by_partition = [
            shuffle_rows(partition, context, first_queries) for partition in self._model.partitions
        ]
        backend = self._model.executor.worker_backend_name
        evaluate_chunks = dask.delayed(
            functools.partial(tasks.apply_metrics, statistics=statistics, backend=backend)
        )
        task_results = dask.compute(
            *(
                evaluate_chunks([chunks[task_index] for chunks in chunks_by_partition])
                for task_index in range(len(first_queries))
            )
        )
        by_query = (np.concatenate(values, axis=1) for values in zip(*task_results, strict=True))
        return StatisticMap(
            (s, sum_over_queries(values, self.grouping))
            for s, values in zip(statistics, by_query, strict=True)
        )

    def _reduce_partitions(
        self, additive_statistics: list[Statistic[Any]], sort_specs: dict[SortSpec, None]
    ) -> StatisticValues:
        """Return the accumulators of `additive_statistics` and persist the rankings."""
        planned = {sort_spec: self._plan_score_ranges(sort_spec) for sort_spec in sort_specs}
        ranges = {sort_spec: spec_ranges for sort_spec, (_, spec_ranges) in planned.items()}
        reduced = self._model.map_partitions(
            tasks.reduce_partition, self._context, additive_statistics, ranges
        )
        all_ranges = [score_range for spec_ranges in ranges.values() for score_range in spec_ranges]
        chunks = [
            [outputs[position] for outputs in reduced] for position in range(1, len(all_ranges) + 1)
        ]
        merged = [
            dask.delayed(functools.partial(merge_range, score_range))(range_chunks)
            for score_range, range_chunks in zip(all_ranges, chunks, strict=True)
        ]
        total = _tree_reduce(tasks.merge_reductions, [outputs[0] for outputs in reduced])
        total, merged, chunks = dask.persist(total, merged, chunks * self._model.keeps_chunks)
        for sort_spec, (shape, spec_ranges) in planned.items():
            self._rankings[sort_spec] = DaskRanking(
                shape, spec_ranges, merged[: len(spec_ranges)], chunks[: len(spec_ranges)]
            )
            merged, chunks = merged[len(spec_ranges) :], chunks[len(spec_ranges) :]
        reduction: tasks.PartialReduction = total.compute()
        self._model.backend_name = "cuda" if reduction.used_cuda else self._model.backend_name
        return reduction.accumulators

    def _plan_score_ranges(self, sort_spec: SortSpec) -> tuple[tuple[int, int], list[ScoreRange]]:
        """Return the shape (columns, groups) of a ranking, and each merge task's score range."""
        scores, row_count = self._model.score_sample, self._model.summary.row_count
        segments = sort_spec.get_segments(self.grouping)
        sizes = np.array([row_count]) if segments is None else segments.sizes
        task_size = self._choose_task_size(row_count * scores.shape[1])
        if sort_spec.micro:
            sizes, scores = sizes * scores.shape[1], scores.reshape(-1, 1)
        if sort_spec.with_row_counts:
            scores = np.tile(scores, 2)
        ranges = plan_ranges(
            np.tile(sizes, scores.shape[1]),
            task_size,
            lambda segment: scores[:, segment // len(sizes)],
        )
        return (scores.shape[1], len(sizes)), ranges

    def _choose_task_size(self, element_count: int) -> int:
        """Return the number of elements that one merge task should process."""
        size_for_graph_target = min(
            element_count * len(self._model.partitions) // _TARGET_GRAPH_ENTRIES,
            _MAX_TASK_GROWTH * ELEMENTS_PER_TASK,
        )
        return max(ELEMENTS_PER_TASK, size_for_graph_target, -(-element_count // MAX_MERGE_TASKS))

    def get_ranking(self, sort_spec: SortSpec) -> DaskRanking:
        return self._rankings[sort_spec]

    def get_design(self, cluster_level: ClusterLevel) -> SamplingDesign:
        return self._get_design_and_buckets(cluster_level)[0]

    def _get_design_and_buckets(self, cluster_level: ClusterLevel) -> tuple[SamplingDesign, Any]:
        """Return the cached sampling design, and its delayed `BucketLookup` on the workers."""
        executor, clusters = (
            self._model.executor,
            cluster_level.get_cluster_columns(self._context.grouping_spec),
        )
        key = self._context.group_by, clusters, tuple(self.task.classes)
        if key not in executor.designs:
            count_buckets, context = (
                dask.delayed(influence_tasks.count_buckets, pure=False),
                to_graph_constant(self._context),
            )
            group_count = 1 if self.grouping.groups is None else len(self.grouping.groups.sizes)
            stratum_count = group_count * max(len(self._model.summary.classes), 1)
            bucket_counts = [
                count_buckets(partition, context, clusters, stratum_count)
                for partition in self._model.partitions
            ]
            build_design = functools.partial(
                BucketCounts.build_design, group_count=group_count, are_clusters=bool(clusters)
            )
            design_and_buckets = dask.delayed(build_design)(
                _tree_reduce(BucketCounts.merge_all, bucket_counts)
            )
            delayed_design, delayed_buckets = dask.persist(
                design_and_buckets[0], design_and_buckets[1]
            )
            executor.designs[key] = delayed_design.compute(), delayed_buckets
        return executor.designs[key]

    def compute_influences(self, passes: list[FusedPass]) -> dict[str, Array]:
        if not passes:
            return {}
        cluster_levels = {fused_pass.cluster_level for fused_pass in passes}
        buckets = {
            cluster_level.get_cluster_columns(
                self._context.grouping_spec
            ): self._get_design_and_buckets(cluster_level)[1]
            for cluster_level in cluster_levels
        }
        score_influences = {
            pass_index: self.get_ranking(
                fused_pass.influence_pass.sort_spec
            ).build_partition_influences(
                fused_pass.gradients,
                fused_pass.influence_pass.corners,
                select_influence_dtype(self._model.summary.row_count),
            )
            for pass_index, fused_pass in enumerate(passes)
            if isinstance(fused_pass.influence_pass, RankingPass)
        }
        shared_arguments = to_graph_constant(self._context), to_graph_constant(passes), buckets
        partition_influences = [
            dask.delayed(influence_tasks.compute_partition_influences, pure=False)(
                partition,
                *shared_arguments,
                {
                    pass_index: by_partition[partition_index]
                    for pass_index, by_partition in score_influences.items()
                },
            )
            for partition_index, partition in enumerate(self._model.partitions)
        ]
        unit_counts = {
            name: self.get_design(fused_pass.cluster_level).units.size
            for fused_pass in passes
            for name in fused_pass.metrics
        }
        sum_influences = functools.partial(influence_tasks.sum_influences, unit_counts)
        return {
            name: values
            for name, (_, values) in _tree_reduce(sum_influences, partition_influences)
            .compute()
            .items()
        }

    def get_binary_decisions(self, threshold: float | None) -> None:
        return None

    def compute_resampled(self, resamples: Resamples) -> StatisticValues:
        raise TypeError("Dask input is not resampled.")


def _with_global_weight_scale(
    summary: InputSummary, partition_summaries: list[PartitionSummary]
) -> InputSummary:
    """Return `schema` with the weight scale of the partition that has the largest weight."""
    heaviest = max(partition_summaries, key=lambda partition_summary: partition_summary.max_weight)
    if not heaviest.max_weight:
        raise InputError(
            "zero_weights",
            "{@sample_weight} is zero in every row. Pass at least one positive weight.",
        )
    if math.isinf(heaviest.max_weight * summary.row_count):
        raise InputError(
            "weight_overflow",
            "{@sample_weight} reaches {max_weight:g}, so its sum over {row_count:,} rows "
            "could overflow. Divide all weights by a constant.",
            max_weight=heaviest.max_weight,
            row_count=summary.row_count,
        )
    return summary._replace(
        weight_half_exponent=heaviest.summary.weight_half_exponent,
        has_integer_weights=summary.has_integer_weights
        and heaviest.max_weight * summary.row_count <= 2**53,
    )


def _tree_reduce(combine: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """Return a delayed tree reduction of `inputs`, which calls `combine` at least once."""
    outputs = [
        dask.delayed(combine)(inputs[i : i + _FAN_IN]) for i in range(0, len(inputs), _FAN_IN)
    ]
    return outputs[0] if len(outputs) == 1 else _tree_reduce(combine, outputs)


def _to_ranking_scores(sample: HostArray, task: Task) -> HostArray:
    """Convert a sample of the predictions to the score columns that the rankings sort."""
    if task.kind == "multiclass" and task.from_logits:
        shifted = sample - sample.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
    if task.kind != "binary" or task.class_mapping is None:
        return sample
    positive = task.positive_column
    ranked: HostArray = (
        subtract_other_column(sample, positive)
        if task.prediction_format is PredictionFormat.TWO_LOGITS
        else sample[:, positive]
    )
    return ranked[:, None]
