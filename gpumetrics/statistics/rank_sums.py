"""Statistics of the ranking of the scores, and their influence terms.

A single batch is sorted directly. Several batches are each reduced to a sorted run of distinct
scores, and the runs merge exactly. In both cases, a statistic is computed from a `Ranking`.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpumetrics.backends.protocol import (
    MAX_PLACEMENT_ROWS,
    Array,
    CountRatio,
    HostArray,
    OperatingPoints,
    Ranking,
    RankingFields,
    RankingSums,
    RankSum,
    RowSum,
    SamplingUnits,
    ThresholdQuery,
    to_host,
)
from gpumetrics.backends.sorted_runs import (
    QuantizedCountTable,
    RunTable,
    ScoreCountTable,
    SortedRun,
    TableRanking,
    compute_sorted_runs,
)
from gpumetrics.backends.value_range import UNIT_INTERVAL
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.labels import count_values
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.base import Statistic, declare_output_option
from gpumetrics.statistics.influence_passes import (
    EPSILON,
    InfluenceContext,
    InfluencePass,
    InfluenceTerm,
    build_row_gradients,
    compute_rare_event_variance,
)
from gpumetrics.statistics.row_grouping import ALL_ROWS, RowGrouping
from gpumetrics.statistics.sorting import SortSpec, compute_per_resample, expand_unit_codes

# The slope of a curve is a central difference over this many standard errors of the threshold.
SLOPE_HALF_WIDTH = 1.96
MAX_CURVE_STEPS = 512
# Curves are downsampled no further beyond this many models, since plots show only the best few.
_MAX_CURVE_MODEL_COUNT = 256


type ClassGradients = tuple[Any, Any]
"""The gradients of a negative row and of a positive row."""


@dataclass(frozen=True)
class RankStatistic[Value](Statistic[Value]):
    """A statistic that is computed from the sorted scores."""

    micro: bool = False
    max_thresholds: int = declare_output_option(0)  # an evaluator's limit, or 0 for none
    with_row_counts: bool = field(default=False, kw_only=True)  # as in `SortSpec`
    handles_resamples: ClassVar[bool] = False  # whether `compute_from_ranking` accepts resamples
    needs_exact_scores: ClassVar[bool] = False  # whether quantized scores are insufficient

    @property
    def sort_spec(self) -> SortSpec:
        return SortSpec(self.micro, with_row_counts=self.with_row_counts)

    @abstractmethod
    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> Value: ...

    def get_unsupported_reason(self, task: Task) -> str | None:
        return task.no_scores_reason

    @property
    def supports_bootstrap(self) -> bool:
        return not self.with_row_counts  # Each column is resampled on its own.

    def specialize_for_task(self, task: Task) -> Self:
        return replace(self, micro=False) if self.micro and task.kind == "binary" else self

    def get_support(self, value: Any) -> Any:
        return value.positives

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> Value:
        ranking = self.sort_spec.get_ranking(batch, grouping)
        if self.micro and (resamples := grouping.resamples) is not None:
            clusters = expand_unit_codes(
                batch.backend, resamples.clusters, batch.binary_scores.scores.shape
            )
            grouping = grouping._replace(resamples=resamples._replace(clusters=clusters))
        if grouping.resamples is None or self.handles_resamples:
            return self.compute_from_ranking(ranking, grouping)
        compute_value: Callable[[Ranking], Any] = functools.partial(
            self.compute_from_ranking, grouping=ALL_ROWS
        )
        value: Value = compute_per_resample(ranking, grouping.resamples, compute_value)
        return value

    # The combiner protocol. An accumulator holds one table of score counts for each column.

    @property
    def accumulated_statistic(self) -> "RankingSumsStatistic":
        sort_spec = self.sort_spec
        return RankingSumsStatistic(
            sort_spec.micro, self.max_thresholds, with_row_counts=sort_spec.with_row_counts
        )

    def create_accumulator(self, batch: TaskBatch, grouping: RowGrouping) -> list[RunTable]:
        tables: list[RunTable] = []
        weights = batch.batch.weights
        are_counts = (
            batch.batch.row_counts is not None and weights is not None and weights.are_counts
        )
        for run in compute_sorted_runs(
            batch.backend, self.sort_spec.build_binary_scores(batch, grouping)
        ):
            if are_counts:  # Integer counts merge exactly.
                run = SortedRun(run.scores, *(counts.astype(np.int64) for counts in run[1:]))
            tables.append(
                QuantizedCountTable(self.max_thresholds)
                if self.max_thresholds
                else ScoreCountTable()
            )
            tables[-1].add_run(run)
        return tables

    def merge_accumulators(self, first: list[RunTable], second: list[RunTable]) -> list[RunTable]:
        return [table.merged_with(other) for table, other in zip(first, second, strict=True)]

    def finalize_accumulator(self, accumulator: list[RunTable]) -> Value:
        return self.compute_from_ranking(TableRanking(accumulator), ALL_ROWS)


@dataclass(frozen=True)
class RankingSumsStatistic(RankStatistic[RankingSums]):
    """The sums behind ROC AUC, average precision, KS and the break-even point."""

    handles_resamples = True
    ranking_fields: RankingFields = declare_output_option(RankingFields.U_STATISTIC)  # noqa: RUF009
    curve_model_count: int = declare_output_option(
        0
    )  # the number of models per plot, or 0 for no curves

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> RankingSums:
        if grouping.resamples is not None:
            return ranking.compute_resampled_sums(self.ranking_fields, grouping.resamples)
        if not self.curve_model_count or grouping.groups is not None:
            return ranking.compute_sums(self.ranking_fields)
        # The more curves a plot has, the fewer steps each gets.
        curve_count = ranking.shape[0] * min(self.curve_model_count, _MAX_CURVE_MODEL_COUNT)
        return ranking.compute_sums(
            self.ranking_fields, max(32, min(MAX_CURVE_STEPS, 64 * MAX_CURVE_STEPS // curve_count))
        )

    def build_influence_terms(
        self, value: RankingSums, gradient: RankingSums, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        return build_ranking_terms(self.sort_spec, value, gradient, context)


def build_ranking_terms(
    sort_spec: SortSpec, value: RankingSums, gradient: RankingSums, context: InfluenceContext
) -> list[InfluenceTerm]:
    """Return the influence terms of a metric that has `gradient` with respect to `value`."""
    if isinstance(gradient.ks_numerator, np.ndarray):
        return [build_ks_term(sort_spec, value, gradient, context)]
    if isinstance(gradient.break_even_tp, np.ndarray):
        return [build_break_even_term(sort_spec, value, gradient, context)]
    gradients = np.empty((*value.positives.shape, 2, len(RankSum)))
    for class_gradients, count_gradient in zip(
        np.moveaxis(gradients, -2, 0), gradient[1::-1], strict=True
    ):
        class_gradients[..., RankSum.WEIGHTED_COUNT] = count_gradient
        class_gradients[..., RankSum.TWICE_U_STATISTIC] = gradient.twice_u_statistic
        class_gradients[..., RankSum.PRECISION_SUM] = gradient.precision_sum
    return [InfluenceTerm(RankingPass(sort_spec), gradients)]


@dataclass(frozen=True)
class RankingPass(InfluencePass):
    """A pass over a ranking, with gradients of shape (columns, segments, 2, `RankSum`)."""

    sort_spec: SortSpec
    # As in `Ranking.compute_influences`.
    corners: HostArray | None = field(default=None, compare=False)
    max_fpr: float = 1  # the false positive rate at `corners`

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        ranking, units = (
            self.sort_spec.get_ranking(batch, grouping),
            self.sort_spec.expand_units(batch, units),
        )
        return ranking.compute_influences(gradients, units, self.corners)


@dataclass(frozen=True, eq=False)
class ThresholdPass(InfluencePass):
    """Like `ScorePass`, but `RowSum.PROBABILITY` is a row's fraction that is predicted positive."""

    sort_spec: SortSpec
    thresholds: HostArray  # (columns, segments)
    tie_fractions: HostArray  # the predicted-positive fraction of the rows at the threshold

    def compute_influences(
        self,
        task_batch: TaskBatch,
        grouping: RowGrouping,
        gradients: HostArray,
        units: SamplingUnits,
    ) -> Array:
        backend, binary_scores = (
            task_batch.backend,
            self.sort_spec.build_binary_scores(task_batch, grouping),
        )
        units, total, start = self.sort_spec.expand_units(task_batch, units), 0, 0
        for chunk in binary_scores.split_columns(backend.sort_batch_elements // 4):
            columns = slice(start, start := start + chunk.scores.shape[1])
            tables = [
                backend.to_backend_array(table[columns].T.astype(float)) for table in self._tables
            ]
            if binary_scores.groups is not None:
                tables = [table.take(binary_scores.groups.codes, axis=0) for table in tables]
            scores = backend.to_float64(chunk.scores)
            predicted_fractions = (scores > tables[0]) + (scores == tables[0]) * tables[1]
            chunk = chunk._replace(scores=predicted_fractions, value_range=UNIT_INTERVAL)
            total = total + backend.compute_row_influences(
                chunk, 0, EPSILON, gradients[:, columns], units
            )
        return total

    @property
    def _tables(self) -> tuple[HostArray, HostArray]:
        return self.thresholds, self.tie_fractions


def build_ks_term(
    sort_spec: SortSpec, value: RankingSums, gradient: RankingSums, context: InfluenceContext
) -> InfluenceTerm:
    """Return the term of the Kolmogorov-Smirnov statistic.

    The threshold is held fixed, since moving it has no first-order effect at a maximum.
    """
    positives, negatives = class_totals = np.array(value[:2], float)
    queries = [ThresholdQuery(CountRatio(sign * negatives, -sign * positives)) for sign in (1, -1)]
    extrema = context.get_ranking(sort_spec).find_operating_points(queries)
    differences = extrema.tp * negatives - extrema.fp * positives
    is_positive = differences[0] >= -differences[1]
    point = OperatingPoints(*(np.where(is_positive, field[0], field[1]) for field in extrema))
    sum_gradient = np.where(is_positive, 1, -1) * gradient.ks_numerator
    base_gradients = (
        gradient.negatives + sum_gradient * point.tp,
        gradient.positives - sum_gradient * point.fp,
    )
    increments = -sum_gradient * positives, sum_gradient * negatives
    return build_threshold_term(
        sort_spec, point, 1.0, class_totals, (base_gradients, increments), context
    )


def build_break_even_term(
    sort_spec: SortSpec, value: RankingSums, gradient: RankingSums, context: InfluenceContext
) -> InfluenceTerm:
    """Return the term of the break-even point.

    Each additional positive lowers the threshold, which admits rows at the local precision.
    """
    class_totals, sum_gradient = np.array(value[:2], float), gradient.break_even_tp
    point, tie_fractions = find_top_boundary(context.get_ranking(sort_spec), class_totals[0])
    precision = estimate_local_precision(
        context.get_ranking(sort_spec), class_totals[0], class_totals, context
    )
    base_gradients = gradient.negatives, gradient.positives + sum_gradient * precision
    increments = -sum_gradient * precision, sum_gradient * (1 - precision)
    return build_threshold_term(
        sort_spec, point, tie_fractions, class_totals, (base_gradients, increments), context
    )


def query_operating_points(
    ranking: Ranking, queries: list[ThresholdQuery]
) -> list[OperatingPoints]:
    """Return the operating points of each of `queries` separately."""
    return [
        OperatingPoints(*fields)
        for fields in zip(*ranking.find_operating_points(queries), strict=True)
    ]


def find_top_boundary(ranking: Ranking, top_size: HostArray) -> tuple[OperatingPoints, HostArray]:
    """Return the tie that completes a top of `top_size`, and the fraction of it that is included.

    If the total weight is below `top_size`, that is the last tie.
    """
    boundary, last = query_operating_points(
        ranking,
        [
            ThresholdQuery(CountRatio(-1, -1), CountRatio(1, 1), top_size),
            ThresholdQuery(CountRatio(1, 1)),
        ],
    )
    is_reached = boundary.tp + boundary.fp > 0
    point = OperatingPoints(
        *(np.where(is_reached, a, b) for a, b in zip(boundary, last, strict=True))
    )
    tie_size = np.maximum(point.positives + point.negatives, 1e-290)
    count_above = (point.tp - point.positives) + (point.fp - point.negatives)
    return point, (top_size - count_above).clip(0, tie_size) / tie_size


def estimate_local_precision(
    ranking: Ranking, top_size: HostArray, class_totals: HostArray, context: InfluenceContext
) -> HostArray:
    """Return the fraction of positives among the rows near the boundary of a top of `top_size`."""
    half_width = SLOPE_HALF_WIDTH * np.sqrt(top_size * get_typical_weights(context))
    first_after = ThresholdQuery(CountRatio(-1, -1), CountRatio(1, 1), top_size + half_width)
    after, before = query_operating_points(
        ranking,
        [first_after, ThresholdQuery(CountRatio(1, 1), CountRatio(-1, -1), half_width - top_size)],
    )
    positives, negatives = np.where(after.tp + after.fp > 0, after[:2], class_totals) - before[:2]
    return np.asarray(positives / np.maximum(positives + negatives, 1e-290))


def get_typical_weights(context: InfluenceContext, binary_class: int | None = None) -> HostArray:
    """Return each subset's typical row weight in `binary_class`, or else the largest one."""
    is_by_class = binary_class is not None and context.task.kind == "binary"
    return np.asarray(
        context.row_weights[binary_class] if is_by_class else context.row_weights.max(axis=0)
    )


def build_threshold_term(
    sort_spec: SortSpec,
    point: OperatingPoints,
    tie_fractions: HostArray | float,
    class_totals: HostArray,
    class_gradients: tuple[ClassGradients, ClassGradients],
    context: InfluenceContext,
) -> InfluenceTerm:
    """Return the influence term of the counts at the thresholds of `point`.

    `class_gradients` holds the gradients of every row, then the addition for a predicted positive.
    """
    gradients = build_row_gradients(
        point.tp.shape,
        {RowSum.WEIGHTED_COUNT: class_gradients[0], RowSum.PROBABILITY: class_gradients[1]},
    )
    above = np.stack([point.fp, point.tp], axis=-1)
    below = np.maximum(np.stack([class_totals[1], class_totals[0]], axis=-1) - above, 0)
    base_gradients, increments = (
        gradients[..., RowSum.WEIGHTED_COUNT],
        gradients[..., RowSum.PROBABILITY],
    )
    weights = np.stack(
        [get_typical_weights(context, binary_class) for binary_class in (0, 1)], axis=-1
    )
    rare_variance = compute_rare_event_variance(
        weights, (below, base_gradients), (above, base_gradients + increments)
    )
    # Where no operating point exists, no row is predicted positive.
    thresholds = np.where(point.tp + point.fp > 0, point.scores, np.inf)
    return InfluenceTerm(
        ThresholdPass(sort_spec, thresholds, np.broadcast_to(tie_fractions, point.tp.shape)),
        gradients,
        rare_variance,
    )


def compute_pairwise_u_statistics(class_scores: ClassScores) -> tuple[HostArray, HostArray]:
    """Return twice the Mann-Whitney U of each ordered pair of classes, and the class sizes.

    Element [a, b] compares the rows of class a with those of class b, in the score column of a.
    """
    backend, class_indices = class_scores.backend, class_scores.true_columns
    if len(class_indices) > MAX_PLACEMENT_ROWS:
        raise InputError(
            "too_many_ovo_rows",
            "multi_class='ovo' takes up to {max_row_count:,} rows, but received {row_count:,}. "
            "Pass multi_class='ovr'.",
            max_row_count=MAX_PLACEMENT_ROWS,
            row_count=len(class_indices),
        )
    sizes = count_values(backend, class_indices, range(len(class_scores.classes)))
    row_order, ends = (
        class_indices.argsort(),
        backend.to_backend_array(np.maximum(sizes.cumsum() - 1, 0)),
    )
    # With the rows sorted by class, each class's sum is a difference of two prefix sums.
    totals = []
    for batch in class_scores.binary_scores.split_columns(backend.sort_batch_elements // 4):
        placements = (
            backend.build_ranking(batch, return_indices=True)
            .compute_placements()
            .take(row_order, axis=1)
        )
        totals.append(to_host(placements.cumsum(axis=1, dtype=np.int64).take(ends, axis=1)))
    twice_u_statistics = np.diff(np.concatenate(totals) * (sizes.cumsum() > 0), prepend=0)
    return twice_u_statistics, sizes
