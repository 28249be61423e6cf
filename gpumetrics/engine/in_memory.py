"""The executor for in-memory arrays, which treats all rows as one batch."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.protocol import Array, Backend, Ranking, RowGroups, SamplingUnits, to_host
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.engine.executor import build_row_grouping, get_pass_units, sum_pass_influences
from gpumetrics.engine.planning import EvaluationSettings, StatisticsPlan
from gpumetrics.inference.covariance import BinaryDecisions
from gpumetrics.inference.estimator import ClusterLevel, FusedPass
from gpumetrics.inference.sampling_design import SamplingDesign, StratumSums
from gpumetrics.inputs.grouping import (
    NO_GROUPING,
    GroupByColumns,
    GroupIndex,
    GroupingSpec,
    combine_group_columns,
    group_by_value,
)
from gpumetrics.inputs.labels import count_values
from gpumetrics.inputs.summary import InputSummary
from gpumetrics.inputs.targets import TargetLoader
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import infer_task
from gpumetrics.statistics.base import Statistic, StatisticMap, StatisticValues
from gpumetrics.statistics.confusion_counts import LabelPairTable
from gpumetrics.statistics.influence_passes import subdivide_groups
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec


class InMemoryExecutor:
    """An `Executor` that validates and uploads the inputs shared by all models once."""

    def __init__(
        self,
        backend: Backend,
        targets: TargetLoader,
        grouping_spec: GroupingSpec = NO_GROUPING,
        group_bys: Sequence[GroupByColumns] = (),
    ) -> None:
        self.backend, self.grouping_spec, self._targets = backend, grouping_spec, targets
        self.in_memory_row_count = len(self._targets.labels.values)
        self.ignored_row_count: int | None = (
            self._targets.total_row_count - self.in_memory_row_count
        )
        columns = {
            name: self._targets.load_groups(name, value)
            for name, value in grouping_spec.columns.items()
        }
        self.group_index = GroupIndex({name: keys for name, (keys, _) in columns.items()})
        self.groups: dict[GroupByColumns, RowGroups] = {
            (name,): groups for name, (_, groups) in columns.items()
        }
        for group_by in group_bys:
            self._get_groups(group_by)
        self._designs: dict[Hashable, SamplingDesign] = {}
        self._lock = threading.Lock()

    def load_model(
        self, name: str, predictions: Any, settings: EvaluationSettings
    ) -> "InMemoryModelData":
        batch = self._targets.load_batch(name, predictions)
        summary = InputSummary.from_batch(batch, settings.options)
        task = infer_task(
            summary,
            settings.options,
            lambda: batch.predicted_labels,
            lambda: LabelPairTable.from_batch(batch),
        )
        task_batch = TaskBatch(
            batch,
            task,
            return_indices=settings.inference is not None and not self.grouping_spec.folds,
        )
        return InMemoryModelData(self, summary, task_batch, settings.plan_statistics(task, name))

    def get_design(
        self, task_batch: TaskBatch, group_by: GroupByColumns, clusters: GroupByColumns
    ) -> SamplingDesign:
        """Return the sampling design, which is cached for all models with the same classes."""
        key = group_by, clusters, tuple(task_batch.task.classes)
        with self._lock:
            if key not in self._designs:
                self._designs[key] = self._build_design(task_batch, group_by, clusters)
            return self._designs[key]

    def _get_groups(self, group_by: GroupByColumns) -> RowGroups:
        """Return the groups of `group_by`, computing and indexing them on first use."""
        if group_by not in self.groups:
            codes = {name: self.groups[name,].codes for name in group_by}
            group_keys, self.groups[group_by] = self.group_index.group_rows(
                self.backend, group_by, codes
            )
            self.group_index.groups[group_by] = group_keys
        return self.groups[group_by]

    def _build_design(
        self, task_batch: TaskBatch, group_by: GroupByColumns, clusters: GroupByColumns
    ) -> SamplingDesign:
        """Build the design over rows or `clusters`, stratified by group and true class."""
        backend, weights, groups = self.backend, task_batch.weights, self.groups.get(group_by)
        true_classes, class_count = task_batch.true_classes
        strata, stratum_sizes = subdivide_groups(RowGrouping(groups), true_classes, class_count)
        if weights is None:
            squared_weights = count_values(backend, strata, range(len(stratum_sizes)))
        else:
            squared_weights = to_host(
                backend.sum_by_key(weights * weights, strata, len(stratum_sizes))
            )
        if not clusters:
            if weights is None:
                stratum_sums, stratum_corrections = StratumSums.from_row_counts(squared_weights)
                corrections = backend.gather(backend.to_backend_array(stratum_corrections), strata)
            else:
                stratum_sums, corrections = StratumSums.from_unit_weights(
                    backend, weights, strata, len(stratum_sizes)
                )
            units = SamplingUnits(self.in_memory_row_count, None, corrections)
            return SamplingDesign.from_stratum_sums(
                units, groups, stratum_sums, squared_weights, are_clusters=False
            )

        cluster_codes = self._get_groups(combine_group_columns(group_by, clusters)).codes
        parent_indices = self.group_index.compute_parent_indices(
            combine_group_columns(group_by, clusters), group_by
        )
        keys = cluster_codes.astype(np.int64) * class_count + true_classes.astype(np.int64)
        entry_keys, entries = group_by_value(
            backend, keys, ValueRange(keys.dtype, 0, len(parent_indices) * class_count - 1)
        )
        if weights is None:
            weighted_counts = backend.to_backend_array(entries.sizes.astype(np.float64))
        else:
            weighted_counts = backend.sum_by_key(weights, entries.codes, len(entry_keys))
        entry_strata = (
            parent_indices[entry_keys // class_count] * class_count + entry_keys % class_count
        ).astype(np.uint32)
        stratum_sums, corrections = StratumSums.from_unit_weights(
            backend, weighted_counts, backend.to_backend_array(entry_strata), len(stratum_sizes)
        )
        units = SamplingUnits(
            len(parent_indices), cluster_codes, backend.gather(corrections, entries.codes)
        )
        groups = groups and RowGroups(
            backend.to_backend_array(parent_indices.astype(np.uint32)), np.bincount(parent_indices)
        )
        return SamplingDesign.from_stratum_sums(
            units, groups, stratum_sums, squared_weights, are_clusters=True
        )


class InMemoryModelData:
    """The `ModelData` of an `InMemoryExecutor`."""

    def __init__(
        self,
        executor: InMemoryExecutor,
        summary: InputSummary,
        task_batch: TaskBatch,
        plan: StatisticsPlan,
    ) -> None:
        self._executor, self.summary, self._task_batch, self.plan = (
            executor,
            summary,
            task_batch,
            plan,
        )
        self.backend_name = task_batch.backend.name

    def compute_statistics(
        self, group_by: GroupByColumns, statistics: list[Statistic[Any]]
    ) -> "InMemoryStatistics":
        return InMemoryStatistics(self._executor, self._task_batch, self.plan, group_by, statistics)

    def clear_sort_cache(self) -> None:
        self._task_batch.sort_cache.clear()


class InMemoryStatistics:
    """The `GroupedStatistics` of in-memory rows. Its methods reuse the cached sorts."""

    def __init__(
        self,
        executor: InMemoryExecutor,
        task_batch: TaskBatch,
        plan: StatisticsPlan,
        group_by: GroupByColumns,
        statistics: list[Statistic[Any]],
    ) -> None:
        self._executor, self._task_batch, self._plan, self._group_by = (
            executor,
            task_batch,
            plan,
            group_by,
        )
        self.backend, self.task = task_batch.backend, task_batch.task
        self.grouping = build_row_grouping(
            group_by, executor.grouping_spec, executor.group_index, executor.groups
        )
        self._decisions_by_threshold: dict[float | None, BinaryDecisions] = {}
        self.statistics = StatisticMap(
            (s, s.compute_value(task_batch, self.grouping)) for s in statistics
        )

    def get_ranking(self, sort_spec: SortSpec) -> Ranking:
        return sort_spec.get_ranking(self._task_batch, self.grouping)

    def get_design(self, cluster_level: ClusterLevel) -> SamplingDesign:
        return self._executor.get_design(
            self._task_batch,
            self._group_by,
            cluster_level.get_cluster_columns(self._executor.grouping_spec),
        )

    def compute_influences(self, passes: list[FusedPass]) -> dict[str, Array]:
        def run_pass(fused_pass: FusedPass) -> Array:
            units = get_pass_units(fused_pass, self.get_design(fused_pass.cluster_level).units)
            return fused_pass.influence_pass.compute_influences(
                self._task_batch, self.grouping, fused_pass.gradients, units
            )

        return sum_pass_influences(passes, run_pass)

    def get_binary_decisions(self, threshold: float | None) -> BinaryDecisions:
        if threshold not in self._decisions_by_threshold:
            binary_scores = self._task_batch.binary_scores._replace(groups=self.grouping.groups)
            self._decisions_by_threshold[threshold] = BinaryDecisions(
                self.backend,
                binary_scores,
                self._task_batch.compute_predicted_positive(threshold)[:, 0],
            )
        return self._decisions_by_threshold[threshold]

    def compute_resampled(self, resamples: Resamples) -> StatisticValues:
        unit_resamples = resamples._replace(
            clusters=self.get_design(ClusterLevel.DEFAULT).units.codes
        )
        grouping = self.grouping._replace(resamples=unit_resamples)
        statistics = (
            statistic for statistic in self._plan.metric_statistics if statistic.supports_bootstrap
        )
        return StatisticMap((s, s.compute_value(self._task_batch, grouping)) for s in statistics)
