"""Statistics that are weighted means, over queries or groups, of a value computed within each."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    CountRatio,
    HostArray,
    Ranking,
    RankingFields,
    RankingSums,
    SamplingUnits,
    ThresholdQuery,
    to_host,
)
from gpumetrics.inputs.columns import ScoreColumn
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.autodiff import compute_gradients
from gpumetrics.statistics.base import Statistic
from gpumetrics.statistics.influence_passes import (
    InfluenceContext,
    InfluencePass,
    InfluenceTerm,
    LookupRows,
    compute_rare_event_variance,
    look_up_influences,
)
from gpumetrics.statistics.rank_sums import (
    RankStatistic,
    build_ranking_terms,
    query_operating_points,
)
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec, concatenate_fields

# The maximum of queries times resamples in one pass.
_MAX_SEGMENTS_PER_PASS = 1 << 20
# With fewer rows of its minority class, a query's rows underestimate the variance of its value.
_MIN_MINORITY_ROW_COUNT = 10


class QuerySums(NamedTuple):
    """Sums over queries, of shape (columns, subsets)."""

    weighted_values: HostArray
    weights: HostArray
    positives: HostArray
    by_query: Any = np.zeros((0, 0))  # the per-query data, except for resamples


@dataclass(frozen=True, kw_only=True)
class QueryRankingSumsStatistic(RankStatistic[QuerySums]):
    """A weighted mean of a function of each query's `RankingSums`."""

    handles_resamples = True
    compute_weighted_values: Callable[[RankingSums], tuple[HostArray, HostArray]]
    """Returns each query's value times its weight, and that weight."""

    @property
    def sort_spec(self) -> SortSpec:
        return SortSpec(by_query=True)

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> QuerySums:
        column_count, query_count = ranking.shape
        if (resamples := grouping.resamples) is None:
            ranking_sums = ranking.compute_sums(RankingFields.U_STATISTIC)
            assert grouping.query_subset_indices is not None
            start_indices = np.flatnonzero(np.diff(grouping.query_subset_indices, prepend=-1))
            return self._sum_by_subset(ranking_sums, start_indices)._replace(by_query=ranking_sums)
        resample_ids, chunk_size, chunks = (
            resamples.indices,
            max(1, _MAX_SEGMENTS_PER_PASS // query_count // column_count),
            [],
        )
        for chunk_ids in (
            resample_ids[start : start + chunk_size]
            for start in range(0, len(resample_ids), chunk_size)
        ):
            ranking_sums = ranking.compute_resampled_sums(
                RankingFields.U_STATISTIC, resamples._replace(indices=chunk_ids)
            )
            chunks.append(
                self._sum_by_subset(ranking_sums, np.arange(len(chunk_ids)) * query_count)
            )
        return concatenate_fields(chunks, axis=1)

    def _sum_by_subset(self, ranking_sums: RankingSums, start_indices: HostArray) -> QuerySums:
        fields = *self.compute_weighted_values(ranking_sums), ranking_sums.positives
        return QuerySums(*(np.add.reduceat(field, start_indices, axis=1) for field in fields))

    def build_influence_terms(
        self, value: QuerySums, gradient: QuerySums, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        gradients = [field[:, context.grouping.query_subset_indices] for field in gradient[:2]]

        def compute_linearization(ranking_sums: RankingSums) -> Any:
            """Return the first-order expansion of the metric in the per-query sums."""
            weighted_values, weights = self.compute_weighted_values(ranking_sums)
            return weighted_values * gradients[0] + weights * gradients[1]

        (by_query,) = compute_gradients(compute_linearization, [value.by_query])
        return build_ranking_terms(self.sort_spec, value.by_query, by_query, context)


def has_small_queries(sums: QuerySums, grouping: RowGrouping) -> bool:
    """Return whether the queries have too few rows to estimate the variance of their values."""
    assert grouping.queries is not None
    positives, negatives = (counts.astype(float) for counts in sums.by_query[:2])
    minority_counts = np.minimum(positives, negatives)
    has_both = minority_counts > 0
    row_counts = np.broadcast_to(grouping.queries.sizes, minority_counts.shape)[has_both]
    minority_row_counts = np.maximum(
        row_counts * minority_counts[has_both] / (positives + negatives)[has_both], 1
    )
    return bool(
        (row_counts / minority_row_counts).sum() > row_counts.sum() / _MIN_MINORITY_ROW_COUNT
    )


class QueryRankings:
    """The unweighted rankings of complete queries, which are the groups of one score column."""

    def __init__(
        self, backend: Backend, binary_scores: BinaryScores, grades: ScoreColumn | None
    ) -> None:
        assert binary_scores.groups is not None
        self._backend, self._binary_scores, self._grades = backend, binary_scores, grades
        self._groups, self.sizes = binary_scores.groups, binary_scores.groups.sizes
        self._unweighted_scores = binary_scores._replace(weights=None)

    @cached_property
    def ranking(self) -> Ranking:
        return self._backend.build_ranking(
            self._unweighted_scores, return_indices=self._grades is not None
        )

    @cached_property
    def relevant_counts(self) -> HostArray:
        return np.asarray(self.ranking.compute_class_totals()[0, 0])

    @cached_property
    def weights(self) -> HostArray:
        """The mean row weight of each query, or 0 if the query has no relevant row."""
        means: Any = 1.0
        if (weights := self._binary_scores.weights) is not None:
            sums = self._backend.sum_by_key(weights, self._groups.codes, len(self.sizes))
            means = to_host(sums) / self.sizes
        return np.asarray((self.relevant_counts > 0) * means)

    def get_ranks(self, cutoff: int | None) -> HostArray:
        """Return the ranks from 1 to `cutoff`, but not beyond the size of the largest query."""
        return np.arange(1, min(cutoff or np.inf, self.sizes.max()) + 1, dtype=np.int64)

    def compute_dcg(self, discounts: HostArray) -> HostArray:
        """Return each query's discounted cumulative gain."""
        grades = None if self._grades is None else self._grades.to_float64()
        return np.asarray(self.ranking.compute_dcg(discounts, grades)[0])

    def compute_ideal_dcg(self, discounts: HostArray) -> HostArray:
        """Return each query's discounted cumulative gain when it is sorted by relevance grade."""
        prefix_sums = np.append(0, discounts.cumsum())
        if (grades := self._grades) is None:
            return np.asarray(prefix_sums.take(self.relevant_counts.astype(np.intp), mode="clip"))
        by_grade = self._unweighted_scores._replace(
            scores=grades.values[:, None], value_range=grades.value_range
        )
        *columns, offsets = self._backend.build_ranking(by_grade).compute_score_counts()
        levels, positives, negatives = map(to_host, columns)
        ends = (positives + negatives).cumsum() - (self.sizes.cumsum() - self.sizes).repeat(
            np.diff(offsets)
        )
        discount_sums = prefix_sums.take(ends, mode="clip") - prefix_sums.take(
            ends - positives - negatives, mode="clip"
        )
        return np.asarray(np.add.reduceat(np.maximum(levels, 0) * discount_sums, offsets[:-1]))

    def average_at_first_hit(self, values_by_rank: HostArray) -> HostArray:
        """Return `values_by_rank` at the first relevant row, averaged over all orders of ties."""
        (tie,) = query_operating_points(
            self.ranking, [ThresholdQuery(CountRatio(-1, -1), CountRatio(numerator_tp=1), 1)]
        )
        hits, misses = (
            tie_counts[0].astype(np.int64) for tie_counts in (tie.positives, tie.negatives)
        )
        rows_before = tie.fp[0].astype(np.int64) - misses
        counts = np.minimum(misses + 1, len(values_by_rank) - rows_before).clip(min=0) * (hits > 0)
        query_indices = np.arange(len(counts)).repeat(counts)
        miss_counts = np.arange(len(query_indices)) - (counts.cumsum() - counts)[query_indices]
        hits, misses = hits[query_indices], misses[query_indices]
        # The negative hypergeometric probability that the tie has this many misses before a hit.
        log_factorials = np.append(
            0, np.log(np.arange(1, (hits + misses).max(initial=0) + 1)).cumsum()
        )
        log_ratios = log_factorials[misses] - log_factorials[misses - miss_counts]
        log_ratios -= log_factorials[hits + misses] - log_factorials[hits + misses - miss_counts]
        probabilities = np.exp(log_ratios) * hits / (hits + misses - miss_counts)
        return np.bincount(
            query_indices,
            probabilities * values_by_rank[rows_before[query_indices] + miss_counts],
            len(counts),
        )


@dataclass(frozen=True)
class QueryMeanStatistic(Statistic[QuerySums]):
    """A weighted mean over queries of a value that depends on ranks and not on row weights."""

    cutoff: int | None = None  # the last rank that counts

    @abstractmethod
    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        """Return each query's value. It may be any finite number if no row is relevant."""

    def get_unsupported_reason(self, task: Task) -> str | None:
        return task.no_scores_reason or (
            None if task.kind == "binary" else f"the task is {task.kind}"
        )

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> QuerySums:
        assert grouping.queries is not None
        if (key := (QueryRankings, id(grouping.queries))) not in batch.sort_cache:
            binary_scores = batch.binary_scores._replace(groups=grouping.queries)
            batch.sort_cache[key] = QueryRankings(batch.backend, binary_scores, batch.batch.grades)
        by_query = self.compute_weighted_values(batch.sort_cache[key])
        if grouping.resamples is None:
            return sum_over_queries(by_query, grouping)
        backend, (codes, sizes) = batch.backend, grouping.queries
        by_row = (backend.to_backend_array(field / sizes).take(codes) for field in by_query)
        values, weights = (grouping.sum_by_subset(backend, field, None)[None] for field in by_row)
        return QuerySums(values, weights, weights)

    def compute_weighted_values(self, queries: QueryRankings) -> HostArray:
        """Return each query's value times its weight, and that weight."""
        return np.array(
            [self.compute_query_values(queries).clip(0, 1) * queries.weights, queries.weights]
        )

    def build_influence_terms(
        self, value: QuerySums, gradient: QuerySums, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Distribute each query's influence over its rows."""
        grouping, (weighted, weights) = context.grouping, value.by_query
        assert grouping.queries is not None
        assert grouping.query_subset_indices is not None
        value_gradient, weight_gradient = gradient.weighted_values[0], gradient.weights[0]
        influences = (
            value_gradient[grouping.query_subset_indices] * weighted
            + weight_gradient[grouping.query_subset_indices] * weights
        )
        gradients = influences / np.maximum(weights, 1e-290) / grouping.queries.sizes
        typical_weights = np.bincount(grouping.query_subset_indices, weights**2) / np.maximum(
            value.weights[0], 1e-290
        )
        hit_weights, miss_weights = (
            value.weighted_values,
            np.maximum(value.weights - value.weighted_values, 0),
        )
        outcomes = [
            (hit_weights, value_gradient + weight_gradient),
            (miss_weights, weight_gradient),
        ]
        rare_variance = compute_rare_event_variance(
            typical_weights[:, None], *((m[..., None], s[:, None]) for m, s in outcomes)
        )
        return [InfluenceTerm(_QueryPass(), gradients, rare_variance)]


def sum_over_queries(by_query: HostArray, grouping: RowGrouping) -> QuerySums:
    assert grouping.query_subset_indices is not None
    values, weights = (
        np.bincount(grouping.query_subset_indices, field)[None] for field in by_query
    )
    return QuerySums(values, weights, weights, by_query)


@dataclass(frozen=True)
class _QueryPass(InfluencePass):
    """A pass with one gradient for each query."""

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        lookup_rows = LookupRows(batch.true_classes[0], grouping.queries, batch.weights)
        return look_up_influences(
            batch.backend, gradients[..., None].repeat(2, axis=-1), lookup_rows, units
        )


def compute_log_discounts(ranks: HostArray) -> HostArray:
    return np.asarray(1 / np.log2(ranks + 1))


def _divide_where_positive(numerator: HostArray, denominator: Any) -> HostArray:
    return np.asarray(numerator / np.where(denominator > 0, denominator, 1))


class NdcgStatistic(QueryMeanStatistic):
    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        discounts = compute_log_discounts(queries.get_ranks(self.cutoff))
        return _divide_where_positive(
            queries.compute_dcg(discounts), queries.compute_ideal_dcg(discounts)
        )


class ReciprocalRankStatistic(QueryMeanStatistic):
    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        return queries.average_at_first_hit(1 / queries.get_ranks(self.cutoff))


class HitRateStatistic(QueryMeanStatistic):
    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        return queries.average_at_first_hit(np.ones(len(queries.get_ranks(self.cutoff))))


class AveragePrecisionStatistic(QueryMeanStatistic):
    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        ranking_sums = queries.ranking.compute_sums(RankingFields.PRECISION)
        return _divide_where_positive(ranking_sums.precision_sum[0], queries.relevant_counts)


@dataclass(frozen=True)
class HitFractionStatistic(QueryMeanStatistic):
    """Precision or recall at `cutoff`."""

    per_relevant: bool = False  # whether the divisor is the relevant count, not `cutoff`

    def compute_query_values(self, queries: QueryRankings) -> HostArray:
        hits = queries.ranking.compute_dcg(np.ones(len(queries.get_ranks(self.cutoff))))[0]
        return _divide_where_positive(
            hits, queries.relevant_counts if self.per_relevant else np.array(self.cutoff)
        )
