"""Statistics at data-dependent thresholds, and the table of the counts at every threshold.

A threshold follows from a constraint on a rate, or from the number of top-scored rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    CountRatio,
    HostArray,
    OperatingPoints,
    Ranking,
    RankSum,
    RowSum,
    ScoreCounts,
    ThresholdQuery,
    to_host,
)
from gpumetrics.inputs.batch import Batch
from gpumetrics.statistics.confusion_counts import ConfusionCounts
from gpumetrics.statistics.influence_passes import (
    InfluenceContext,
    InfluenceTerm,
    build_row_gradients,
)
from gpumetrics.statistics.rank_sums import (
    SLOPE_HALF_WIDTH,
    RankingPass,
    RankStatistic,
    ThresholdPass,
    build_threshold_term,
    estimate_local_precision,
    find_top_boundary,
    get_typical_weights,
    query_operating_points,
)
from gpumetrics.statistics.row_grouping import RowGrouping

type RateName = Literal["recall", "precision", "specificity"]

# Each rate's numerator and denominator, as coefficients of (tp, fp, positives, negatives).
_RATE_COEFFICIENTS = {
    "recall": np.array([(1, 0, 0, 0), (0, 0, 1, 0)]),
    "precision": np.array([(1, 0, 0, 0), (1, 1, 0, 0)]),
    "specificity": np.array([(0, -1, 0, 1), (0, 0, 0, 1)]),
}
# A rate that violates its constraint only by rounding error satisfies it.
_RATE_TOLERANCE = 1e-12
# With fewer rows than this on one side of a constraint, its error cannot be estimated.
MIN_TAIL_ROW_COUNT = 3


def build_confusion_counts(
    tp: HostArray, fp: HostArray, class_totals: HostArray
) -> ConfusionCounts:
    """Complete the counts from `class_totals`, which holds the positives and the negatives."""
    return ConfusionCounts(tp, np.maximum(class_totals[0] - tp, 0), fp, class_totals[1] - fp)


def stack_sums(counts: ConfusionCounts) -> HostArray:
    """Return the array of (tp, fp, positives, negatives)."""
    return np.array([counts.tp, counts.fp, counts.tp + counts.fn, counts.fp + counts.tn])


def convert_gradient(gradient: ConfusionCounts, template: HostArray) -> HostArray:
    """Convert a gradient with respect to (tp, fn, fp, tn) to the variables of `stack_sums`."""
    tp, fn, fp, tn = (field + 0 * template for field in gradient)
    return np.array([tp - fn, fp - tn, fn, tn])


def _has_insufficient_tail(tail_row_counts: HostArray, gradients: HostArray) -> HostArray:
    """Return for each subset whether a column with a nonzero gradient has too few tail rows."""
    return np.asarray(((tail_row_counts < MIN_TAIL_ROW_COUNT) & gradients.any(axis=0)).any(axis=0))


@dataclass(frozen=True, kw_only=True)
class ConstrainedRateStatistic(RankStatistic[ConfusionCounts]):
    """The counts where `objective_rate` is highest, subject to `constrained_rate >= min_rate`."""

    objective_rate: RateName
    constrained_rate: RateName
    min_rate: float

    def get_support(self, value: ConfusionCounts) -> HostArray:
        return value.support

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> ConfusionCounts:
        class_totals = ranking.compute_class_totals()
        (point,) = query_operating_points(ranking, [self._build_query(class_totals, self.min_rate)])
        return build_confusion_counts(point.tp, point.fp, class_totals)

    def _build_query(self, class_totals: HostArray, min_rate: HostArray | float) -> ThresholdQuery:
        def build_ratio(name: RateName) -> tuple[CountRatio, float]:
            """Return the ratio and its constant term, which `CountRatio` cannot represent."""
            numerator, denominator = _RATE_COEFFICIENTS[name]
            offset = denominator[2] * class_totals[0] + denominator[3] * class_totals[1]
            return CountRatio(
                numerator[0], numerator[1], denominator[0], denominator[1], offset
            ), numerator[3]

        constraint, constant = build_ratio(self.constrained_rate)
        return ThresholdQuery(
            build_ratio(self.objective_rate)[0], constraint, min_rate - constant - _RATE_TOLERANCE
        )

    def build_influence_terms(
        self, value: ConfusionCounts, gradient: ConfusionCounts, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Add the effect of a row on the constrained rate, and so on the threshold.

        The slope of the curve at the threshold is a central difference.
        """
        sums, gradients = stack_sums(value), convert_gradient(gradient, value.tp)
        numerator, denominator = _RATE_COEFFICIENTS[self.constrained_rate]
        trials = np.maximum(np.tensordot(denominator, sums, 1), 1e-290)
        binary_class = {"recall": 1, "specificity": 0}.get(self.constrained_rate)
        row_count = trials / np.maximum(get_typical_weights(context, binary_class), 1e-290)
        half_width = SLOPE_HALF_WIDTH * np.sqrt(
            self.min_rate * (1 - self.min_rate) / np.maximum(row_count, 1)
        )
        limits = np.clip([self.min_rate - half_width, self.min_rate + half_width], 0, 1)
        queries = [self._build_query(sums[2:], min_rate) for min_rate in (self.min_rate, *limits)]
        point, loose, tight = query_operating_points(context.get_ranking(self.sort_spec), queries)
        gain = gradients[0] * (loose.tp - tight.tp) + gradients[1] * (loose.fp - tight.fp)
        curve_slope = gain / np.maximum(limits[1] - limits[0], _RATE_TOLERANCE)
        threshold_effects = np.multiply.outer(
            numerator - self.min_rate * denominator, curve_slope * (row_count > 1e-9) / trials
        )
        tp, fp, positives, negatives = gradients + threshold_effects
        term = build_threshold_term(
            self.sort_spec, point, 1.0, sums[2:], ((negatives, positives), (fp, tp)), context
        )
        tail_row_counts = row_count * min(self.min_rate, 1 - self.min_rate)
        if binary_class is None:  # The predicted positives were selected for their precision.
            tail_row_counts = np.minimum(
                tail_row_counts, sums[2] / np.maximum(get_typical_weights(context, 1), 1e-290) / 3
            )
        rare_variance = term.rare_event_variance + _compute_tie_jump_variance(
            [point, loose, tight], gradients
        )
        return [
            term._replace(
                rare_event_variance=rare_variance,
                has_insufficient_tail=_has_insufficient_tail(tail_row_counts, gradients),
            )
        ]


def _compute_tie_jump_variance(points: list[OperatingPoints], gradients: HostArray) -> HostArray:
    """Return the variance of a tie that crosses the constraint, which no derivative captures."""
    tp, fp, positives, negatives = np.array([point[:4] for point in points]).swapaxes(0, 1)
    may_cross = tp + fp > (tp + fp).min(axis=0)
    jumps = abs(gradients[0] * positives + gradients[1] * negatives) * may_cross
    return np.asarray((jumps.max(axis=0) ** 2 / 2).sum(axis=0))


class PartialAreaSums(NamedTuple):
    positives: HostArray
    negatives: HostArray
    area: HostArray  # under the curve of tp against fp


@dataclass(frozen=True, kw_only=True)
class PartialAreaStatistic(RankStatistic[PartialAreaSums]):
    """The unnormalized area under the ROC curve up to `max_fpr`."""

    max_fpr: float

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> PartialAreaSums:
        positives, negatives = ranking.compute_class_totals()
        return PartialAreaSums(positives, negatives, ranking.compute_partial_areas(self.max_fpr))

    def build_influence_terms(
        self, value: PartialAreaSums, gradient: PartialAreaSums, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Use the influences on the full area of a ROC curve that is clamped at `max_fpr`."""
        fp = self.max_fpr * value.negatives
        (point,) = query_operating_points(
            context.get_ranking(self.sort_spec),
            [ThresholdQuery(CountRatio(-1, -1), CountRatio(numerator_fp=1), fp)],
        )
        tp = point.tp - point.positives * (point.fp - fp) / np.maximum(point.negatives, 1e-290) * (
            point.fp > 0
        )
        gradients = np.zeros((*tp.shape, 2, len(RankSum)))
        gradients[..., RankSum.TWICE_U_STATISTIC] = gradient.area[..., None] / 2
        gradients[..., 0, RankSum.WEIGHTED_COUNT] = (
            gradient.negatives - gradient.area * (1 - self.max_fpr) * tp
        )
        gradients[..., 1, RankSum.WEIGHTED_COUNT] = gradient.positives - gradient.area * (
            value.negatives - fp
        )
        tail_row_counts = fp / np.maximum(get_typical_weights(context, 0), 1e-290)
        influence_pass = RankingPass(self.sort_spec, np.stack([tp, fp], axis=-1), self.max_fpr)
        return [
            InfluenceTerm(
                influence_pass,
                gradients,
                0.0,
                _has_insufficient_tail(tail_row_counts, gradient.area[None]),
            )
        ]


@dataclass(frozen=True, kw_only=True)
class TopRowsStatistic(RankStatistic[ConfusionCounts]):
    """The counts when the top-scored rows, selected by weighted count, are predicted positive."""

    size: float = 0
    fraction: float = 0  # the size as a fraction of the total weight, instead of `size`
    is_padded: bool = False  # whether unfilled positions count as false positives

    def get_support(self, value: ConfusionCounts) -> HostArray:
        return value.support

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> ConfusionCounts:
        class_totals = ranking.compute_class_totals()
        top_size = self.size + self.fraction * class_totals.sum(axis=0)
        top_size = top_size if self.is_padded else np.minimum(top_size, class_totals.sum(axis=0))
        point, tie_fractions = find_top_boundary(ranking, top_size)
        tp = (point.tp - point.positives) + tie_fractions * point.positives
        return build_confusion_counts(tp, np.maximum(top_size - tp, 0), class_totals)

    def build_influence_terms(
        self, value: ConfusionCounts, gradient: ConfusionCounts, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Treat a fixed size as a fixed fraction, since another sample would have as many rows."""
        ranking, sums = context.get_ranking(self.sort_spec), stack_sums(value)
        top_size, class_totals = sums[:2].sum(axis=0), sums[2:]
        tp, fp, positives, negatives = convert_gradient(gradient, value.tp)
        fraction = top_size / np.maximum(class_totals.sum(axis=0), 1e-290)
        precision = estimate_local_precision(ranking, top_size, class_totals, context) * (
            fraction < 1
        )
        hit_gradient = tp - fp
        base_gradient = fraction * (fp + hit_gradient * precision)
        class_gradients = (
            (negatives + base_gradient, positives + base_gradient),
            (-hit_gradient * precision, hit_gradient * (1 - precision)),
        )
        return [
            build_threshold_term(
                self.sort_spec,
                *find_top_boundary(ranking, top_size),
                class_totals,
                class_gradients,
                context,
            )
        ]


@dataclass(frozen=True, kw_only=True)
class TopRowsByCountStatistic(TopRowsStatistic):
    """The top is selected by counting rows, and its outcomes are sums of their weights.

    The ranking has each column twice: unweighted in its first half, and weighted in its second.
    """

    with_row_counts: bool = True

    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> ConfusionCounts:
        row_counts, class_totals = np.split(ranking.compute_class_totals(), 2, axis=1)
        row_count = row_counts.sum(axis=0)
        top_size = self.size + self.fraction * row_count
        tp, fp = _sum_top_weights(ranking, *_find_top_threshold(ranking, top_size))
        if self.is_padded:  # A position that no row fills has the mean weight.
            fp = fp + np.maximum(top_size / np.maximum(row_count, 1) - 1, 0) * class_totals.sum(
                axis=0
            )
        return build_confusion_counts(tp, fp, class_totals)

    def build_influence_terms(
        self, value: ConfusionCounts, gradient: ConfusionCounts, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """A row adds its weight and, if it is in the top, displaces an average boundary row."""
        ranking = context.get_ranking(self.sort_spec)
        row_counts, class_totals = np.split(ranking.compute_class_totals(), 2, axis=1)
        row_count = np.maximum(row_counts.sum(axis=0), 1)
        top_size = np.minimum(self.size + self.fraction * row_count, row_count)
        tp, fp, positives, negatives = convert_gradient(gradient, value.tp)

        half_width = SLOPE_HALF_WIDTH * np.sqrt(top_size)
        sizes = np.clip([top_size - half_width, top_size + half_width], 0, row_count)
        smaller, larger = (
            _sum_top_weights(ranking, *_find_top_threshold(ranking, size)) for size in sizes
        )
        gain_per_row = ((larger - smaller) * [tp, fp]).sum(axis=0) / (sizes[1] - sizes[0])
        displaced = gain_per_row * (top_size < row_count)
        by_count = build_row_gradients(
            tp.shape,
            {
                RowSum.WEIGHTED_COUNT: (displaced * top_size / row_count,) * 2,
                RowSum.PROBABILITY: (-displaced,) * 2,
            },
        )

        point, tie_fractions = _find_top_threshold(ranking, top_size)
        class_gradients = (negatives, positives), (fp, tp)
        weighted_point = point._replace(tp=value.tp, fp=value.fp)
        by_weight = build_threshold_term(
            self.sort_spec, weighted_point, tie_fractions, class_totals, class_gradients, context
        )
        influence_pass = ThresholdPass(
            self.sort_spec, _duplicate_columns(point.scores), _duplicate_columns(tie_fractions)
        )
        return [
            InfluenceTerm(
                influence_pass,
                np.concatenate([by_count, by_weight.gradients]),
                by_weight.rare_event_variance,
            )
        ]


def _duplicate_columns(by_column: HostArray) -> HostArray:
    return np.concatenate([by_column, by_column])


def _find_top_threshold(ranking: Ranking, top_size: HostArray) -> tuple[OperatingPoints, HostArray]:
    """Return the tie that completes `top_size` rows, and the fraction of it that is in the top."""
    point, tie_fractions = find_top_boundary(ranking, _duplicate_columns(top_size))
    unweighted = slice(len(top_size))
    return OperatingPoints(*(field[unweighted] for field in point)), tie_fractions[unweighted]


def _sum_top_weights(
    ranking: Ranking, point: OperatingPoints, tie_fractions: HostArray
) -> HostArray:
    """Return the weights of the positives and of the negatives in the top, by (column, subset)."""
    sums = ranking.sum_over_scores(
        _select_top, [_duplicate_columns(point.scores), _duplicate_columns(tie_fractions)]
    )
    return sums[:, len(tie_fractions) :]


def _select_top(
    xp: Array,
    scores: Array,
    positives: Array,
    negatives: Array,
    threshold: Array,
    tie_fraction: Array,
) -> list[Array]:
    top_fraction = (scores > threshold) + (scores == threshold) * tie_fraction
    return [positives * top_fraction, negatives * top_fraction]


type CurveThinning = Literal["corners", "recall_steps", "inner_recall_steps"]
"""Which points to keep: the corners of the ROC curve, or both ends of each step in recall.

The first point is kept, except with "inner_recall_steps", where a point at infinity precedes it.
"""

# The relative tolerance for sums of the same weights in different orders.
_WEIGHT_SUM_TOLERANCE = 1e-12


class ThresholdTable(NamedTuple):
    """The weighted counts `tp` and `fp` at or above each threshold, in descending order."""

    thresholds: Array
    tp: Array
    fp: Array
    positives: float
    negatives: float


def iterate_threshold_tables(
    backend: Backend,
    binary_scores: BinaryScores,
    thinning: CurveThinning | None = None,
    *,
    keep_zero_weights: bool = False,
) -> Iterator[ThresholdTable]:
    """Yield each column's table. By default, a score with a total weight of 0 is no threshold."""
    for batch in binary_scores.split_columns(backend.sort_batch_elements):
        score_counts = backend.build_ranking(batch).compute_score_counts()
        if binary_scores.weights is not None and not keep_zero_weights:
            has_weight = score_counts.positives + score_counts.negatives > 0
            columns, offsets = _filter_segments(
                backend, score_counts[:3], score_counts.offsets, has_weight
            )
            score_counts = ScoreCounts(columns[0], columns[1], columns[2], offsets)
        columns = [
            score_counts.scores,
            *(
                _compute_segmented_prefix_sums(backend, counts, score_counts.offsets)
                for counts in score_counts[1:3]
            ),
        ]
        offsets = score_counts.offsets
        if thinning is not None:
            columns, offsets = _filter_segments(
                backend, columns, offsets, _compute_thinning_mask(backend, score_counts, thinning)
            )
        last_indices = backend.to_backend_array(offsets[1:] - 1)
        totals = (
            to_host(backend.xp.concatenate([column.take(last_indices) for column in columns[1:]]))
            .reshape(2, -1)
            .T
        )
        for (start, stop), total in zip(pairwise(offsets.tolist()), totals.tolist(), strict=True):
            thresholds, tp, fp = (column[start:stop] for column in columns)
            yield ThresholdTable(thresholds, tp, fp, *total)


def build_binary_threshold_table(
    batch: Batch, pos_label: Any, *, keep_zero_weights: bool = False
) -> ThresholdTable:
    batch.true_labels.validate_binary()
    binary_scores = batch.to_binary(batch.true_labels.get_positive_code(pos_label))
    (table,) = iterate_threshold_tables(
        batch.backend, binary_scores, keep_zero_weights=keep_zero_weights
    )
    return table


def _compute_segmented_prefix_sums(
    backend: Backend, weighted_counts: Array, offsets: HostArray
) -> Array:
    """Return inclusive prefix sums of `weighted_counts` that restart at each of `offsets`."""
    if len(offsets) == 2:
        return backend.compute_inclusive_sum(weighted_counts)
    if weighted_counts.dtype.kind == "f":
        segments = pairwise(offsets.tolist())
        return backend.xp.concatenate(
            [backend.compute_inclusive_sum(weighted_counts[start:stop]) for start, stop in segments]
        )
    # Integer sums are exact, so one scan suffices if each segment subtracts the previous total.
    starts = backend.to_backend_array(offsets[1:-1])
    increments = weighted_counts.copy()
    increments[starts] -= backend.xp.diff(
        backend.compute_inclusive_sum(weighted_counts).take(starts - 1), prepend=0
    )
    return backend.compute_inclusive_sum(increments)


def _compute_thinning_mask(
    backend: Backend, score_counts: ScoreCounts, thinning: CurveThinning
) -> Array:
    mask = backend.xp.empty(len(score_counts.scores), np.bool_)
    if thinning == "corners":
        mask[:-1] = _compare_adjacent_counts(score_counts.positives) | _compare_adjacent_counts(
            score_counts.negatives
        )
    else:
        steps = score_counts.positives > 0
        mask[:-1] = steps[:-1] | steps[1:]
    mask[backend.to_backend_array(score_counts.offsets[1:] - 1)] = True
    if thinning != "inner_recall_steps":
        mask[backend.to_backend_array(score_counts.offsets[:-1])] = True
    return mask


def _compare_adjacent_counts(weighted_counts: Array) -> Array:
    """Return whether each element differs from the next by more than rounding error."""
    if weighted_counts.dtype.kind != "f":
        return weighted_counts[1:] != weighted_counts[:-1]
    return (
        abs(weighted_counts[1:] - weighted_counts[:-1])
        > _WEIGHT_SUM_TOLERANCE * weighted_counts[1:]
    )


def _filter_segments(
    backend: Backend, columns: Sequence[Array], offsets: HostArray, mask: Array
) -> tuple[list[Array], HostArray]:
    """Return `columns` filtered by `mask`, and the segment offsets after filtering."""
    indices = backend.xp.flatnonzero(mask)
    offsets = to_host(backend.xp.searchsorted(indices, backend.to_backend_array(offsets)))
    return [
        column if len(indices) == len(column) else backend.gather(column, indices)
        for column in columns
    ], offsets
