"""The `Executor` protocol, and the helpers that its implementations share."""

from collections.abc import Callable
from typing import Any, Protocol

from gpumetrics.backends.protocol import Array, Backend, RowGroups, SamplingUnits
from gpumetrics.engine.planning import EvaluationSettings, StatisticsPlan
from gpumetrics.exceptions import InputError
from gpumetrics.inference.estimator import ClusterLevel, FusedPass, GroupedStatistics
from gpumetrics.inputs.grouping import (
    GroupByColumns,
    GroupIndex,
    GroupingSpec,
    combine_group_columns,
)
from gpumetrics.inputs.summary import InputSummary
from gpumetrics.statistics.base import ModelStatistics, Statistic
from gpumetrics.statistics.row_grouping import RowGrouping


class ModelData(Protocol):
    """One model's validated predictions. Different models may be processed concurrently."""

    summary: InputSummary
    plan: StatisticsPlan
    backend_name: str  # where the statistics were computed

    def compute_statistics(
        self, group_by: GroupByColumns, statistics: list[Statistic[Any]]
    ) -> GroupedStatistics:
        """Compute `statistics` for each group of `group_by`, or for all rows if it is empty."""

    def clear_sort_cache(self) -> None: ...


class Executor(Protocol):
    """A provider of statistics, which holds the labels, weights and groups of all models."""

    backend: Backend
    grouping_spec: GroupingSpec
    group_index: GroupIndex
    in_memory_row_count: int
    ignored_row_count: int | None  # None if they are not counted

    def load_model(self, name: str, predictions: Any, settings: EvaluationSettings) -> ModelData:
        """Validate one model's `predictions`. `name` identifies them in messages."""


def compute_overall_state(model: ModelData) -> tuple[ModelStatistics, GroupedStatistics]:
    """Compute the statistics of all rows, without grouping."""
    overall = model.compute_statistics((), model.plan.overall_statistics)
    return ModelStatistics(
        model.summary, overall.task, model.backend_name, overall.statistics
    ), overall


def list_evaluated_group_bys(grouping_spec: GroupingSpec) -> list[GroupByColumns]:
    """Return the column combinations by which metrics are computed, with and without folds."""
    slicings = [(), *grouping_spec.slicings.values()]
    return [
        *slicings,
        *(combine_group_columns(group_by, grouping_spec.folds) for group_by in slicings),
    ]


def list_required_group_bys(
    grouping_spec: GroupingSpec, settings: EvaluationSettings
) -> list[GroupByColumns]:
    """Return every column combination whose groups must be indexed for this evaluation."""
    evaluated = list_evaluated_group_bys(grouping_spec)
    queries = [
        combine_group_columns(group_by, grouping_spec.queries)
        for group_by in evaluated
        if settings.needs_queries
    ]
    nested = []  # to validate that queries nest in clusters, and clusters in folds
    if grouping_spec.has_queries:
        nested += [
            grouping_spec.queries,
            combine_group_columns(grouping_spec.queries, grouping_spec.clusters),
        ]
    if grouping_spec.folds and grouping_spec.clusters:
        nested += [
            grouping_spec.clusters,
            combine_group_columns(grouping_spec.clusters, grouping_spec.folds),
        ]
    return [group_by for group_by in dict.fromkeys([*evaluated, *queries, *nested]) if group_by]


def build_row_grouping(
    group_by: GroupByColumns,
    grouping_spec: GroupingSpec,
    group_index: GroupIndex,
    groups: dict[GroupByColumns, RowGroups],
) -> RowGrouping:
    """Return the assignment of rows to the groups of `group_by`, and to queries if needed."""
    queries = combine_group_columns(group_by, grouping_spec.queries)
    if not grouping_spec.queries or queries not in groups:
        return RowGrouping(groups.get(group_by))
    return RowGrouping(
        groups.get(group_by),
        None,
        groups[queries],
        group_index.compute_parent_indices(queries, group_by),
    )


def sum_pass_influences(
    passes: list[FusedPass], run_pass: Callable[[FusedPass], Array]
) -> dict[str, Array]:
    """Run each pass and return the influence values by metric, summed over its passes."""
    totals: dict[str, Array] = {}
    for fused_pass in passes:
        influences = run_pass(fused_pass)
        for index, metric in enumerate(fused_pass.metrics):
            values = influences[index]
            totals[metric] = totals[metric] + values if metric in totals else values
    return totals


def get_pass_units(fused_pass: FusedPass, units: SamplingUnits) -> SamplingUnits:
    """Return `units`, without leverage corrections if `fused_pass` is uncorrected."""
    return (
        units._replace(leverage_corrections=None)
        if fused_pass.cluster_level is ClusterLevel.UNCORRECTED
        else units
    )


def create_all_ignored_error(ignore_index: int | None) -> InputError:
    return InputError(
        "all_labels_ignored",
        "Every label is ignored: all equal {setting_argument}, so no row is left to evaluate. Pass "
        "at least one row with another label, or change {@ignore_index} if {label} is a class.",
        setting_argument=f"ignore_index={ignore_index}",
        label=ignore_index,
    )
