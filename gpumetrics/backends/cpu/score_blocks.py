"""The passes over a ranking in host memory, shared by all sources of score counts.

A `ScoreBlock` lists distinct scores in order: those of several short segments, or a slice of one
long segment. Sorted keys, key histograms, an evaluator's tables and Dask's ranges each subclass
`BlockRanking` to produce their blocks.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu.score_counts import (
    BlockScoreCounts,
    BlockSums,
    compute_block_dcg,
    compute_block_partial_area,
    compute_block_sums,
    compute_exact_dot,
    downcast_counts,
)
from gpumetrics.backends.cpu.threads import parallel_map
from gpumetrics.backends.protocol import (
    MAX_ROWS,
    NOT_COMPUTED,
    Array,
    BinaryScores,
    HostArray,
    OperatingPoints,
    Ranking,
    RankingFields,
    RankingSums,
    SamplingUnits,
    ScoreCountFunction,
    ScoreCounts,
    ThresholdQuery,
    pack_query_coefficients,
)
from gpumetrics.backends.sort_keys import KeyLayout

_NO_ROW_INDICES_MESSAGE = "This pass needs row indices. Build the ranking with return_indices=True."
_PRUNING_TOLERANCE = 1e-9


# Larger histograms exceed the fast memory of both backends.
MAX_HISTOGRAM_BINS = 1 << 17


class BlockMetadata(NamedTuple):
    """The class counts around a range of scores, known before those scores are listed.

    The first axis of each array is positives, then negatives.
    """

    segments: slice
    exclusive_prefix: HostArray  # in the first segment, above this range
    inclusive_prefix: HostArray  # in the first segment, above and within this range
    totals: HostArray  # (2, segments)

    @property
    def is_single_segment(self) -> bool:
        return len(self.totals[0]) == 1


class ScoreBlock(NamedTuple):
    """Consecutive distinct scores, with their class counts and the counts before them."""

    block_id: tuple[int, int]  # the index of its metadata, and its index within that range
    segments: slice
    exclusive_prefix: HostArray
    totals: HostArray
    counts: BlockScoreCounts
    get_scores: Callable[[Any], HostArray]  # maps indices into `counts` to scores

    def compute_tp_fp(self) -> tuple[HostArray, HostArray]:
        """Return tp and fp at each distinct score, as float64."""
        counts = self.counts
        tp, fp = map(
            counts.compute_prefix_sums, (counts.positives, counts.negatives), self.exclusive_prefix
        )
        return tp.astype(float, copy=False), fp.astype(float, copy=False)


def build_block_metadata(
    segments: list[slice], block_totals: list[HostArray], segment_count: int
) -> tuple[list[BlockMetadata], HostArray]:
    """Return each range's metadata and each segment's totals.

    `block_totals` holds each range's class counts, in the shape (2, its segments).
    """
    totals, prefixes = (
        np.zeros((2, segment_count), np.result_type(*{m.dtype for m in block_totals})),
        [],
    )
    for block_segments, class_totals in zip(segments, block_totals, strict=True):
        exclusive_prefix = totals[:, block_segments.start].copy()
        totals[:, block_segments] += class_totals
        prefixes.append((exclusive_prefix, totals[:, block_segments.start].copy()))
    return [
        BlockMetadata(segment_slice, *prefix, totals[:, segment_slice])
        for segment_slice, prefix in zip(segments, prefixes, strict=True)
    ], totals


class BlockRanking(ABC):
    """A `Ranking` whose passes map a function over `ScoreBlock`s and combine the results.

    A subclass with row indices overrides the passes that need them.
    """

    shape: tuple[int, int]

    @abstractmethod
    def _build_metadata(self) -> tuple[list[BlockMetadata], HostArray]:
        """Return the result of `build_block_metadata`."""

    @abstractmethod
    def _iterate_blocks(self, metadata_index: int) -> Iterable[ScoreBlock]:
        """Return the blocks of the range at `metadata_index`."""

    @cached_property
    def _metadata_and_totals(self) -> tuple[list[BlockMetadata], HostArray]:
        return self._build_metadata()

    def may_span_blocks(self, metadata: BlockMetadata) -> bool:
        """Return whether the segment of `metadata` may have more than one block."""
        return metadata.is_single_segment

    def map_blocks[Result](
        self,
        function: Callable[[ScoreBlock], Result],
        predicate: Callable[[BlockMetadata], bool] = bool,
    ) -> list[tuple[slice, Result]]:
        """Return (segments, result) for each block whose metadata satisfies `predicate`.

        The results are in order. `function` must be picklable.
        """
        indices = [
            metadata_index
            for metadata_index, metadata in enumerate(self._metadata_and_totals[0])
            if predicate(metadata)
        ]
        return [item for items in self._map_block_indices(function, indices) for item in items]

    def _map_block_indices[Result](
        self, function: Callable[[ScoreBlock], Result], metadata_indices: list[int]
    ) -> list[list[tuple[slice, Result]]]:
        return parallel_map(
            lambda metadata_index: apply_to_blocks(self._iterate_blocks(metadata_index), function),
            metadata_indices,
        )

    def compute_class_totals(self) -> HostArray:
        return self._metadata_and_totals[1].astype(np.float64).reshape(2, *self.shape)

    def compute_sums(self, fields: RankingFields, curve_steps: int = 0) -> RankingSums:
        totals = self._metadata_and_totals[1]
        # Past `MAX_ROWS`, the U statistic may overflow an int64, so use Python integers.
        is_large = totals.dtype.kind != "f" and totals.sum(axis=0).max() > MAX_ROWS
        totals = totals.astype(object) if is_large else totals
        compute_sums = functools.partial(_compute_partial_sums, fields, curve_steps, is_large)
        results = self.map_blocks(compute_sums)

        def combine(get_field: Callable[[BlockSums], Any], operator: np.ufunc) -> HostArray:
            if (first := get_field(results[0][1])) is None:
                return NOT_COMPUTED
            combined = np.zeros((totals.shape[1], *first.shape[1:]), first.dtype)
            for segments, block_sums in results:
                view = combined[segments]
                operator(view, get_field(block_sums), out=view)
            return combined.reshape(*self.shape, *first.shape[1:])

        return RankingSums(
            totals[0].reshape(self.shape),
            totals[1].reshape(self.shape),
            combine(lambda sums: sums.twice_u_statistic, np.add),
            combine(lambda sums: sums.precision_sum, np.add),
            combine(lambda sums: sums.break_even_tp, np.add),
            combine(lambda sums: sums.ks_numerator, np.maximum),
            combine(lambda sums: sums.curve_samples, np.add),
        )

    def find_operating_points(self, queries: list[ThresholdQuery]) -> OperatingPoints:
        packed_queries = pack_query_coefficients(queries, self.shape)
        shape = len(queries), self.shape[0] * self.shape[1]
        objectives, counts, scores = np.full(shape, np.nan), np.zeros((4, *shape)), None
        metadata = self._metadata_and_totals[0]
        # Only the blocks that could hold the optimum of a query are searched.
        is_candidate = dict(
            zip(map(id, metadata), _find_candidate_blocks(packed_queries, metadata), strict=True)
        )
        search_block = functools.partial(_search_block, packed_queries)
        for segments, result in self.map_blocks(search_block, lambda info: is_candidate[id(info)]):
            block_objectives, block_counts, block_scores = result
            scores = np.zeros(shape, block_scores.dtype) if scores is None else scores
            min_equal = _subtract_tolerance(block_objectives, self._metadata_and_totals[1])
            is_better = ~np.isnan(block_objectives) & ~(objectives[:, segments] >= min_equal)
            for best, candidate in (
                (objectives, block_objectives),
                (counts, block_counts),
                (scores, block_scores),
            ):
                np.copyto(best[..., segments], candidate, where=is_better)
        assert scores is not None
        return OperatingPoints(*(field.reshape(-1, *self.shape) for field in (*counts, scores)))

    def sum_over_scores(
        self, function: ScoreCountFunction, parameters: Sequence[HostArray] = ()
    ) -> HostArray:
        flat_parameters = [parameter.ravel() for parameter in parameters]
        return self._sum_block_results(
            self.map_blocks(functools.partial(_sum_over_scores, function, flat_parameters))
        )

    def compute_partial_areas(self, max_fpr: float) -> HostArray:
        """Return the partial ROC areas, skipping the blocks that lie beyond `max_fpr`."""

        def starts_below_limit(metadata: BlockMetadata) -> bool:
            return not metadata.is_single_segment or bool(
                metadata.exclusive_prefix[1] < max_fpr * metadata.totals[1, 0]
            )

        return self._sum_block_results(
            self.map_blocks(functools.partial(_compute_partial_area, max_fpr), starts_below_limit)
        )

    def compute_dcg(self, discounts: HostArray, gains: Array | None = None) -> HostArray:
        if gains is not None:
            raise TypeError(_NO_ROW_INDICES_MESSAGE)
        compute_dcg = functools.partial(_compute_dcg, np.append(0, discounts.cumsum()))
        return self._sum_block_results(
            self.map_blocks(
                compute_dcg, lambda metadata: metadata.exclusive_prefix.sum() < len(discounts)
            )
        )

    def _sum_block_results(self, results: list[tuple[slice, HostArray]]) -> HostArray:
        """Sum block results, whose last axis is their segments, into (..., columns, groups)."""
        leading_shape = results[0][1].shape[:-1] if results else ()
        sums = np.zeros((*leading_shape, self.shape[0] * self.shape[1]))
        for segments, block_sums in results:
            sums[..., segments] += block_sums
        return sums.reshape(*leading_shape, *self.shape)

    def compute_score_counts(self, *, narrow: bool = False) -> ScoreCounts:
        def collect_columns(block: ScoreBlock) -> tuple[HostArray, ...]:
            score_counts = block.counts
            class_counts = map(downcast_counts, score_counts[1:3]) if narrow else score_counts[1:3]
            return block.get_scores(np.s_[:]), *class_counts, score_counts.segment_sizes

        segments, block_columns = zip(*self.map_blocks(collect_columns), strict=True)
        *columns, block_sizes = zip(*block_columns, strict=True)
        segment_sizes = np.zeros(self.shape[0] * self.shape[1] + 1, np.int64)
        for block_segments, sizes in zip(segments, block_sizes, strict=True):
            segment_sizes[1:][block_segments] += sizes
        map_columns = parallel_map if len(block_columns) > 1 else map
        scores, positives, negatives = map_columns(np.concatenate, columns)
        return ScoreCounts(scores, positives, negatives, segment_sizes.cumsum())

    def compute_resampled_sums(self, fields: RankingFields, resamples: Resamples) -> RankingSums:
        raise TypeError(_NO_ROW_INDICES_MESSAGE)

    def compute_placements(self) -> Array:
        raise TypeError(_NO_ROW_INDICES_MESSAGE)

    def iterate_resamples(self, resamples: Resamples) -> Iterator[Ranking]:
        raise TypeError(_NO_ROW_INDICES_MESSAGE)

    def compute_influences(
        self, gradients: HostArray, units: SamplingUnits, corners: HostArray | None = None
    ) -> Array:
        raise TypeError(_NO_ROW_INDICES_MESSAGE)


def apply_to_blocks[Result](
    score_blocks: Iterable[ScoreBlock], function: Callable[[ScoreBlock], Result]
) -> list[tuple[slice, Result]]:
    return [(block.segments, function(block)) for block in score_blocks]


def _compute_partial_sums(
    fields: RankingFields, curve_steps: int, is_large: bool, block: ScoreBlock
) -> BlockSums:
    counts = block.counts
    if not is_large:
        return compute_block_sums(
            counts, block.exclusive_prefix, block.totals, fields, curve_steps, block.get_scores
        )
    float_counts = counts._replace(
        positives=1.0 * counts.positives, negatives=1.0 * counts.negatives
    )
    sums = compute_block_sums(
        float_counts, block.exclusive_prefix, block.totals, fields, curve_steps, block.get_scores
    )
    twice_mid_tp = (
        2 * counts.compute_prefix_sums(counts.positives, block.exclusive_prefix[0])
        - counts.positives
    )
    factors = (
        np.split(factor, counts.segment_starts[1:]) for factor in (counts.negatives, twice_mid_tp)
    )
    return sums._replace(twice_u_statistic=np.array(list(map(compute_exact_dot, *factors)), object))


@np.errstate(all="ignore")
def _evaluate_ratio(terms: Iterable[HostArray], tp: HostArray, fp: HostArray) -> HostArray:
    numerator_tp, numerator_fp, denominator_tp, denominator_fp, denominator_constant = terms
    return np.asarray(
        (numerator_tp * tp + numerator_fp * fp)
        / (denominator_tp * tp + denominator_fp * fp + denominator_constant)
    )


@np.errstate(invalid="ignore")
def _find_candidate_blocks(packed_queries: HostArray, metadata: list[BlockMetadata]) -> HostArray:
    """Return the mask of ranges that may hold a query's optimum, by branch and bound.

    Within one segment, a ratio is maximal at one of the four corners of a range's (tp, fp) box.
    """
    segments = np.array([info.segments.start for info in metadata])
    is_single_segment = np.array([info.is_single_segment for info in metadata])
    prefixes = np.array(
        [(info.exclusive_prefix, info.inclusive_prefix) for info in metadata], float
    ).T
    tp, fp = prefixes[0, [0, 0, 1, 1], None], prefixes[1, [0, 1, 0, 1], None]
    terms = packed_queries[segments % len(packed_queries)].T  # by (coefficient, query, range)
    objectives, constraints = (
        _evaluate_ratio(terms[:5], tp, fp),
        _evaluate_ratio(terms[5:10], tp, fp),
    )
    # The last corner is an actual threshold, so if it is feasible it bounds the optimum from below.
    lower_bounds = np.full((segments.max() + 1, len(terms[0])), -np.inf)
    is_feasible = is_single_segment & (constraints[-1] >= terms[10]) & (tp[-1] + fp[-1] > 0)
    np.fmax.at(lower_bounds, segments, np.where(is_feasible, objectives[-1], -np.inf).T)
    is_pruned = np.zeros(terms[0].shape, bool)
    for upper_bound, required in (
        (objectives.max(axis=0), lower_bounds[segments].T),
        (constraints.max(axis=0), terms[10]),
    ):
        is_pruned |= upper_bound + _PRUNING_TOLERANCE * abs(upper_bound) < required
    is_candidate = ~(np.all(is_pruned, axis=0) & is_single_segment)
    is_candidate[0] = True  # One block is needed for the dtype of the scores.
    return np.asarray(is_candidate)


def _subtract_tolerance(objectives: HostArray, counts: HostArray) -> HostArray:
    """Return the lowest value that equals each objective up to the rounding of weights."""
    return (
        objectives * (1 - 1e-12 * np.sign(objectives)) if counts.dtype.kind == "f" else objectives
    )


def _search_block(
    packed_queries: HostArray, block: ScoreBlock
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the objective, counts and score of the best threshold, by (query, segment)."""
    counts, (tp, fp) = block.counts, block.compute_tp_fp()
    has_weight = counts.positives + counts.negatives > 0

    def evaluate_ratio(terms: HostArray) -> HostArray:
        return _evaluate_ratio(map(counts.repeat_per_score, terms), tp, fp)

    best_objectives, best_indices = [], []
    for query in (
        packed_queries if len(packed_queries) == 1 else packed_queries[block.segments]
    ).transpose(1, 2, 0):
        objective, constraint = evaluate_ratio(query[:5]), evaluate_ratio(query[5:10])
        objective[~(has_weight & (constraint >= counts.repeat_per_score(query[10])))] = np.nan
        best_objectives.append(np.fmax.reduceat(objective, counts.segment_starts))
        candidates = np.flatnonzero(
            objective
            >= counts.repeat_per_score(_subtract_tolerance(best_objectives[-1], block.totals))
        )
        best_indices.append(
            np.append(candidates, 0)[candidates.searchsorted(counts.segment_starts)]
        )
    indices = np.array(best_indices)
    best_counts = np.array(
        [column[indices] for column in (tp, fp, counts.positives, counts.negatives)]
    )
    return np.array(best_objectives), best_counts, block.get_scores(indices)


def _compute_partial_area(max_fpr: float, block: ScoreBlock) -> HostArray:
    return compute_block_partial_area(
        block.counts, block.exclusive_prefix, max_fpr * block.totals[1]
    )


def _compute_dcg(cumulative_discounts: HostArray, block: ScoreBlock) -> HostArray:
    return compute_block_dcg(
        block.counts, block.counts.positives, block.exclusive_prefix.sum(), cumulative_discounts
    )


def _sum_over_scores(
    function: ScoreCountFunction, parameters: list[HostArray], block: ScoreBlock
) -> HostArray:
    counts = block.counts
    columns = (
        values.astype(np.float64, copy=False)
        for values in (block.get_scores(np.s_[:]), *counts[1:3])
    )
    score_parameters = (counts.repeat_per_score(values[block.segments]) for values in parameters)
    return np.array(list(map(counts.sum_by_segment, function(np, *columns, *score_parameters))))


def count_possible_keys(binary_scores: BinaryScores, layout: KeyLayout) -> int:
    """Return the number of possible keys per column. The layout's segments must be the groups."""
    return ((binary_scores.group_count - 1) << (layout.score_bit_count + 1)) + 2 * (
        layout.max_offset + 1
    )


def has_no_zero_weights(binary_scores: BinaryScores) -> bool:
    """Return whether all weights are nonzero. On CUDA, this synchronizes.

    A histogram would omit a distinct score whose rows all have weight 0.
    """
    return binary_scores.weights is None or bool(binary_scores.weights.all())


class HistogramRanking(BlockRanking):
    """A ranking built from a histogram of keys, with no sort.

    It applies where few keys are possible: 16-bit scores, small integers, and wider dtypes that
    hold such values.
    """

    def __init__(
        self,
        histograms: HostArray,
        group_count: int,
        layout: KeyLayout,
        to_backend_array: Callable[[Array], Array],
    ) -> None:
        """`histograms` has one row per column of scores, and one bin per possible key."""
        self.shape, self._layout, self._to_backend_array = (
            (len(histograms), group_count),
            layout,
            to_backend_array,
        )
        negatives, positives = histograms[:, 0::2], histograms[:, 1::2]
        columns, score_bins = (negatives + positives).nonzero()
        self._keys = (2 * score_bins).astype(layout.dtype)
        segments = columns * group_count + (score_bins >> layout.score_bit_count)
        offsets = segments.searchsorted(np.arange(len(histograms) * group_count + 1))
        self._counts = BlockScoreCounts.from_counts(
            positives[columns, score_bins], negatives[columns, score_bins], offsets
        )

    def _build_metadata(self) -> tuple[list[BlockMetadata], HostArray]:
        totals = np.array([self._counts.sum_by_segment(counts) for counts in self._counts[1:3]])
        return build_block_metadata([slice(0, totals.shape[1])], [totals], totals.shape[1])

    def _iterate_blocks(self, metadata_index: int) -> Iterator[ScoreBlock]:
        ((segments, prefix, _, totals),) = self._metadata_and_totals[0]
        yield ScoreBlock((0, 0), segments, prefix, totals, self._counts, self._get_scores)

    def _get_scores(self, indices: Any) -> HostArray:
        return np.asarray(self._layout.decode_keys(self._keys[indices]))

    def compute_score_counts(self, *, narrow: bool = False) -> ScoreCounts:
        scores, positives, negatives, offsets = super().compute_score_counts()
        return ScoreCounts(
            self._to_backend_array(scores),
            self._to_backend_array(positives),
            self._to_backend_array(negatives),
            offsets,
        )
