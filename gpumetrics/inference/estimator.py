"""Estimates the sampling variability of one model's metrics, by influence values or the bootstrap.

Both give deviations: vectors whose inner products are the covariances between models.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.protocol import (
    Array,
    Backend,
    HostArray,
    Ranking,
    RowSum,
    select_influence_dtype,
)
from gpumetrics.inference.covariance import BinaryDecisions, DecisionDeviations
from gpumetrics.inference.estimates import Estimate, InferenceMetadata, MetricEstimate
from gpumetrics.inference.sampling_design import (
    SamplingDesign,
    compute_leverage_corrections,
    compute_macro_degrees,
)
from gpumetrics.inputs.grouping import GroupByColumns, GroupingSpec
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.registry import (
    InferenceMethod,
    MetricDefinition,
    MetricValues,
    Ratio,
    arrange_by_class,
)
from gpumetrics.statistics.base import StatisticMap, StatisticValues
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic
from gpumetrics.statistics.influence_passes import (
    InfluenceContext,
    InfluencePass,
    InfluenceTerm,
    ScorePass,
)
from gpumetrics.statistics.operating_points import MIN_TAIL_ROW_COUNT
from gpumetrics.statistics.retrieval import QueryRankingSumsStatistic, has_small_queries
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec

# With fewer units than this, the sample variance of a class is too low.
_RARE_CLASS_SIZE = 10
_INSUFFICIENT_TAIL_REASON = (
    f"its limit leaves fewer than {MIN_TAIL_ROW_COUNT} rows on one side, or none meets it"
)


class ClusterLevel(enum.Enum):
    """The sampling units over which influence values are summed."""

    DEFAULT = enum.auto()  # clusters, or else rows
    UNCORRECTED = enum.auto()  # the same without HC2, so that McNemar's counts can be recovered
    QUERY = enum.auto()  # for a mean over many small groups, where no clusters are given

    def get_cluster_columns(self, layout: GroupingSpec) -> GroupByColumns:
        return layout.queries if self is ClusterLevel.QUERY else layout.clusters


class FusedPass(NamedTuple):
    """One pass over the rows that gives the influence values of several metrics."""

    influence_pass: InfluencePass
    cluster_level: ClusterLevel
    metrics: list[str]
    gradients: HostArray


class GroupedStatistics(Protocol):
    """One model's statistics under one grouping, with access to its rows for further passes."""

    backend: Backend
    task: Task
    grouping: RowGrouping
    statistics: StatisticValues

    def get_ranking(self, order: SortSpec) -> Ranking: ...

    def get_design(self, cluster_level: ClusterLevel) -> SamplingDesign: ...

    def compute_influences(self, passes: list[FusedPass]) -> dict[str, Array]:
        """Return each metric's influence values by unit, summed over `passes`."""

    def get_binary_decisions(self, threshold: float | None) -> BinaryDecisions | None:
        """Return a binary task's decisions, or None if the rows are not in memory."""

    def compute_resampled(self, resamples: Resamples) -> StatisticValues: ...


@dataclass(frozen=True)
class VarianceEstimator:
    confidence: float
    is_unweighted_iid: bool  # whether the formulas of DeLong, Wilson and McNemar hold
    has_clusters: bool
    resamples: Resamples | None = None

    def select_method(self, task: Task, metric: MetricDefinition) -> InferenceMethod:
        is_applicable = task.kind == "binary" or metric.method is InferenceMethod.MCNEMAR
        return (
            metric.method if is_applicable and self.is_unweighted_iid else InferenceMethod.INFLUENCE
        )

    def estimate_metrics(
        self, sample: GroupedStatistics, values: dict[MetricDefinition, MetricValues]
    ) -> dict[str, MetricEstimate]:
        """Return each metric's estimate and deviations. The caller computes the variance."""
        estimates, gradients_by_pass = (
            {},
            defaultdict[tuple[InfluencePass, ClusterLevel], dict[str, HostArray]](dict),
        )
        resamples = self.resamples if sample.grouping.groups is None else None
        resampled: StatisticValues = StatisticMap()
        for metric, metric_values in values.items():
            name, method = metric.name, self.select_method(sample.task, metric)
            cluster_level = (
                ClusterLevel.UNCORRECTED
                if method is InferenceMethod.MCNEMAR
                else self._select_cluster_level(sample, metric)
            )
            design = sample.get_design(cluster_level)
            context = InfluenceContext(
                sample.task, sample.grouping, design.row_weights, sample.get_ranking
            )
            terms = metric.build_influence_terms(sample.statistics, context)
            estimates[name] = _build_metric_estimate(
                sample, metric, method, metric_values, design, terms
            )
            has_dedicated_test = method in (InferenceMethod.DELONG, InferenceMethod.MCNEMAR)
            can_resample = all(statistic.supports_bootstrap for statistic in metric.statistics)
            if (
                resamples is not None
                and can_resample
                and not (has_dedicated_test or metric.untestable_reason)
            ):
                resampled = resampled or sample.compute_resampled(resamples)
                replicates = metric.compute_values(sample.task, resampled)
                estimates[name] = _apply_bootstrap(
                    sample.backend, estimates[name], replicates, design
                )
                continue
            uses_only_decisions = all(
                isinstance(statistic, ConfusionCountsStatistic) for statistic in metric.statistics
            )
            if (
                self.is_unweighted_iid
                and uses_only_decisions
                and (
                    decision_deviations := _to_decision_deviations(
                        sample, terms, design, cluster_level
                    )
                )
            ):
                estimates[name] = estimates[name]._replace(deviations=decision_deviations)
                continue
            for term in terms:
                gradients = gradients_by_pass[term.influence_pass, cluster_level]
                gradients[name] = (
                    gradients[name] + term.gradients if name in gradients else term.gradients
                )
        passes = [
            FusedPass(*key, list(by_metric), np.array([*by_metric.values()]))
            for key, by_metric in gradients_by_pass.items()
        ]
        for name, influences in sample.compute_influences(passes).items():
            deviations = sample.backend.xp.ascontiguousarray(
                influences, select_influence_dtype(len(influences))
            )
            estimates[name] = estimates[name]._replace(deviations=deviations)
        return estimates

    def _select_cluster_level(
        self, sample: GroupedStatistics, metric: MetricDefinition
    ) -> ClusterLevel:
        statistic = metric.statistics[0]
        if self.has_clusters or not isinstance(statistic, QueryRankingSumsStatistic):
            return ClusterLevel.DEFAULT
        return (
            ClusterLevel.QUERY
            if has_small_queries(sample.statistics[statistic], sample.grouping)
            else ClusterLevel.DEFAULT
        )


def _build_metric_estimate(
    sample: GroupedStatistics,
    metric: MetricDefinition,
    method: InferenceMethod,
    values: MetricValues,
    design: SamplingDesign,
    terms: list[InfluenceTerm],
) -> MetricEstimate:
    """Return the estimate without its deviations, which need another pass over the rows."""
    task, estimate = sample.task, Estimate.from_value(values.mean)
    width = metric.bounds[1] - metric.bounds[0]
    effective_sizes, degrees = design.effective_class_sizes, design.degrees_of_freedom
    negative_sizes = effective_sizes.sum(axis=0) - effective_sizes
    if task.kind == "multilabel" and values.support is not None:
        positive_counts = values.support / np.maximum(design.row_weights, 1e-300)
        all_units, effective_sizes = effective_sizes, np.minimum(positive_counts, effective_sizes)
        negative_sizes = np.maximum(all_units - positive_counts * design.units_per_row, 1)
        has_positives = effective_sizes.any(axis=0)
        degrees = np.minimum(
            degrees, np.where(has_positives, compute_macro_degrees(effective_sizes), np.inf)
        )

    rare_event_variance = estimate.rare_event_variance + sum(
        term.rare_event_variance for term in terms
    )
    # One row changes a proportion by about 1 / n, which implies its sample size n.
    implied_row_count = min(width, 1e100) / np.sqrt(np.maximum(rare_event_variance, 1e-200))
    trials_at_bound = np.where(
        rare_event_variance > 0, implied_row_count * design.units_per_row, degrees + 1
    )
    if width < np.inf:
        rare_event_variance = np.minimum(rare_event_variance, width**2 / 4)
        if metric.average == "macro" or (values.is_average and metric.average is None):
            rare_event_variance += width**2 * _compute_rare_class_variance(effective_sizes, task)

    rare_event_variance += _compute_class_inclusion_variance(values, design)

    if method in (InferenceMethod.WILSON, InferenceMethod.MCNEMAR):
        ratio = metric.formula(*metric.get_formula_arguments(task, sample.statistics))
        assert isinstance(ratio, Ratio)
        trials = arrange_by_class(ratio.denominator, task)[0]
        estimate = estimate._replace(trials=np.where(trials > 0, trials, np.nan))
    has_too_few, has_value = np.isnan(degrees), ~np.isnan(values.mean)
    suppressed_reasons = (
        {} if method is InferenceMethod.MCNEMAR else {design.requirement: has_too_few & has_value}
    )
    is_missing = values.is_missing
    for term in terms:
        if term.has_insufficient_tail is not False:
            suppressed_reasons[_INSUFFICIENT_TAIL_REASON] = (
                term.has_insufficient_tail & has_value & ~has_too_few
            )
            is_missing = is_missing | term.has_insufficient_tail
    estimate = estimate._replace(
        rare_event_variance=rare_event_variance,
        degrees_of_freedom=np.where(is_missing, np.nan, degrees),
        trials_at_bound=np.maximum(trials_at_bound, 1),
    )
    averaged = slice(None) if values.is_average else slice(-1, None)
    name = "influence" if method is InferenceMethod.WILSON else method.name.lower()
    metadata = InferenceMetadata(
        name, suppressed_reasons, effective_sizes[averaged], negative_sizes[averaged]
    )
    return MetricEstimate(estimate, metadata, None, design.groups)


def _to_decision_deviations(
    sample: GroupedStatistics,
    terms: list[InfluenceTerm],
    design: SamplingDesign,
    cluster_level: ClusterLevel,
) -> DecisionDeviations | None:
    """Return the deviations as one bit per row, or None if the metric does not allow that."""
    influence_pass, gradients = terms[0][:2]
    if len(terms) > 1 or not isinstance(influence_pass, ScorePass) or sample.task.kind != "binary":
        return None
    if (decisions := sample.get_binary_decisions(influence_pass.threshold)) is None:
        return None
    table = gradients[0, ..., : RowSum.PREDICTED_POSITIVE + 1].cumsum(axis=-1)
    if cluster_level is not ClusterLevel.UNCORRECTED:
        table *= compute_leverage_corrections(
            np, 1 / np.maximum(design.effective_class_sizes.T, 1)
        )[..., None]
    return DecisionDeviations(decisions, table)


def _compute_rare_class_variance(effective_sizes: HostArray, task: Task) -> HostArray:
    """Bound the variance that small classes add to a macro average of values in [0, 1].

    HC2 corrects for estimating a class's mean, but not with one unit or multilabel rows.
    """
    is_present = effective_sizes > 0
    row_effects = (
        is_present / np.maximum(effective_sizes, 1) / np.maximum(is_present.sum(axis=0), 1)
    )
    squares = row_effects**2 * (effective_sizes < _RARE_CLASS_SIZE)
    hidden_variance = squares if task.kind == "multilabel" else squares * (effective_sizes < 2)
    return np.asarray(hidden_variance.sum(axis=0) / 4 + squares.max(axis=0) / 2)


def _compute_class_inclusion_variance(
    values: MetricValues, design: SamplingDesign
) -> HostArray | float:
    """Return by subset the variance from classes that are in an average only as predictions.

    One such prediction adds a class to the average, a jump that no gradient shows. With this
    variance, n such predictions against none give z = sqrt(n), as in a sign test.
    """
    if values.predicted_only_counts is None or values.is_included is None:
        return 0.0
    row_weights = np.maximum(design.row_weights.max(axis=0), 1e-290)
    unit_counts = values.predicted_only_counts / row_weights * design.units_per_row
    jumps = (values.mean - values.class_values) / np.maximum(values.is_included.sum(axis=0) - 1, 1)
    is_rare = (unit_counts > 0) & (unit_counts < _RARE_CLASS_SIZE)
    return np.asarray(np.where(is_rare, jumps**2 / np.maximum(unit_counts, 1), 0).sum(axis=0))


def _apply_bootstrap(
    backend: Backend, estimate: MetricEstimate, replicates: MetricValues, design: SamplingDesign
) -> MetricEstimate:
    """Return `estimate` with bootstrap deviations. Replicates with no value are left out."""
    is_defined = ~replicates.is_missing
    replicate_count = int(is_defined.sum())
    values = np.where(is_defined, replicates.mean, 0)
    deviations = (values - values.sum() / max(replicate_count, 1)) * is_defined
    deviations *= design.mean_correction / np.sqrt(max(replicate_count - 1, 1))
    degrees = 1 / (
        1 / estimate.estimate.degrees_of_freedom
        + (1 / (replicate_count - 1) if replicate_count > 1 else np.nan)
    )
    assert estimate.metadata is not None
    metadata = estimate.metadata._replace(method="bootstrap")
    return MetricEstimate(
        estimate.estimate._replace(degrees_of_freedom=degrees),
        metadata,
        backend.to_backend_array(deviations),
    )
