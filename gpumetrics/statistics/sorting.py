"""Sorts the score columns for the statistics that need a ranking, and caches the sorts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.protocol import (
    MAX_ROWS,
    Array,
    Backend,
    BinaryScores,
    CountRatio,
    HostArray,
    OperatingPoints,
    Ranking,
    RankingFields,
    RankingSums,
    RowGroups,
    SamplingUnits,
    ScoreCountFunction,
    ScoreCounts,
    ThresholdQuery,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.statistics.row_grouping import RowGrouping


@dataclass(frozen=True)
class SortSpec:
    """Specifies what is sorted. Statistics with equal specifications share one sort."""

    micro: bool = False  # whether the elements of all columns are ranked together
    by_query: bool = False  # whether the segments are the queries, not the subsets
    with_row_counts: bool = False  # whether unweighted copies of the columns precede them

    def get_segments(self, grouping: RowGrouping) -> RowGroups | None:
        return grouping.queries if self.by_query else grouping.groups

    def build_binary_scores(self, batch: TaskBatch, grouping: RowGrouping) -> BinaryScores:
        backend, binary_scores = (
            batch.backend,
            batch.binary_scores._replace(groups=self.get_segments(grouping)),
        )
        if not self.with_row_counts:
            return (
                flatten_for_micro_average(backend, binary_scores) if self.micro else binary_scores
            )
        copies = [binary_scores._replace(weights=_count_rows(batch)), binary_scores]
        return _concatenate_columns(
            backend,
            [flatten_for_micro_average(backend, copy) for copy in copies] if self.micro else copies,
        )

    def get_ranking(self, batch: TaskBatch, grouping: RowGrouping) -> Ranking:
        key = self.micro, self.with_row_counts, id(self.get_segments(grouping))
        if key not in batch.sort_cache:
            batch.sort_cache[key] = rank_columns(
                batch.backend,
                self.build_binary_scores(batch, grouping),
                return_indices=batch.return_indices,
            )
        ranking: Ranking = batch.sort_cache[key]
        return ranking

    def expand_units(self, batch: TaskBatch, units: SamplingUnits) -> SamplingUnits:
        """Return the sampling units of the ranked elements, given those of the rows."""
        if not self.micro:
            return units
        backend, shape, corrections = (
            batch.backend,
            batch.binary_scores.scores.shape,
            units.leverage_corrections,
        )
        corrections = (
            None if corrections is None else broadcast_to_elements(backend, corrections, shape[1])
        )
        return SamplingUnits(
            units.size, expand_unit_codes(backend, units.codes, shape), corrections
        )


def _count_rows(batch: TaskBatch) -> Array | None:
    """Return how many input rows each row or element stands for, or None if it is 1 for all."""
    row_counts, valid_mask = batch.batch.row_counts, batch.batch.valid_mask
    if valid_mask is None:
        return None if row_counts is None else 1.0 * row_counts
    return 1.0 * valid_mask * (1 if row_counts is None else row_counts[:, None])


def _concatenate_columns(backend: Backend, copies: list[BinaryScores]) -> BinaryScores:
    """Join copies of the same columns that differ in their weights, with a weight per element."""
    xp, shape = backend.xp, copies[0].scores.shape
    binary_scores = expand_to_label_matrix(backend, copies[0])
    weights = [xp.ones(shape[0]) if copy.weights is None else copy.weights for copy in copies]

    def concatenate_copies(arrays: list[Array]) -> Array:
        # Column-major, so that the weights of each column are contiguous.
        by_column = (xp.broadcast_to(array.reshape(shape[0], -1), shape).T for array in arrays)
        return xp.ascontiguousarray(xp.concatenate(list(by_column))).T

    return binary_scores._replace(
        scores=concatenate_copies([binary_scores.scores] * len(copies)),
        labels=concatenate_copies([binary_scores.labels] * len(copies)),
        weights=concatenate_copies(weights),
    )


def rank_columns(
    backend: Backend, binary_scores: BinaryScores, *, return_indices: bool = False
) -> Ranking:
    """Rank any number of columns, in memory that does not grow with that number."""
    is_small = (
        binary_scores.scores.size <= backend.sort_batch_elements
        or binary_scores.scores.shape[1] == 1
    )
    if is_small and not binary_scores.has_element_weights:
        return backend.build_ranking(binary_scores, return_indices=return_indices)
    return _BatchedRanking(backend, binary_scores)


class _BatchedRanking:
    """A `Ranking` of more columns than one sort takes. Each pass sorts them again, in batches."""

    def __init__(self, backend: Backend, binary_scores: BinaryScores) -> None:
        self._backend, self._binary_scores = backend, binary_scores
        self.shape = binary_scores.scores.shape[1], binary_scores.group_count

    def _map_batches(
        self, function: Callable[[Ranking, slice], Any], return_indices: bool = False
    ) -> Iterator[Any]:
        start = 0
        for batch in self._binary_scores.split_columns(self._backend.sort_batch_elements):
            columns = slice(start, start := start + batch.scores.shape[1])
            yield function(
                self._backend.build_ranking(batch, return_indices=return_indices), columns
            )

    def compute_class_totals(self) -> HostArray:
        count_matrices, min_score_bits = (
            self._backend.count_binary_confusion,
            self._binary_scores.value_range.min_bits,
        )
        matrices = np.concatenate(
            [
                count_matrices(chunk, min_score_bits)
                for _, chunk in self._binary_scores.split_by_weight_column()
            ]
        )
        return np.asarray(np.moveaxis(matrices.sum(axis=-1), -1, 0)[::-1], np.float64)

    def compute_sums(self, ranking_fields: RankingFields, curve_steps: int = 0) -> RankingSums:
        chunks: list[RankingSums] = [
            *self._map_batches(lambda ranking, _: ranking.compute_sums(ranking_fields, curve_steps))
        ]
        return concatenate_fields(chunks, axis=0)

    def sum_over_scores(
        self, function: ScoreCountFunction, parameters: Sequence[HostArray] = ()
    ) -> HostArray:
        sums = self._map_batches(
            lambda ranking, columns: ranking.sum_over_scores(
                function, [p[columns] for p in parameters]
            )
        )
        return np.concatenate([*sums], axis=1)

    def iterate_resamples(self, resamples: Resamples) -> Iterator[Ranking]:
        raise TypeError("A batched ranking is resampled batch by batch. Call compute_per_resample.")

    def compute_resampled_sums(
        self, ranking_fields: RankingFields, resamples: Resamples
    ) -> RankingSums:
        chunks: list[RankingSums] = [
            *self._map_batches(
                lambda ranking, _: ranking.compute_resampled_sums(ranking_fields, resamples), True
            )
        ]
        return concatenate_fields(chunks, axis=0)

    def compute_score_counts(self, *, narrow: bool = False) -> ScoreCounts:
        *columns, offsets = zip(
            *self._map_batches(lambda ranking, _: ranking.compute_score_counts(narrow=narrow)),
            strict=True,
        )
        scores, positives, negatives = map(self._backend.xp.concatenate, columns)
        sizes = np.concatenate([[0], *map(np.diff, offsets)])
        return ScoreCounts(scores, positives, negatives, sizes.cumsum())

    def find_operating_points(self, queries: list[ThresholdQuery]) -> OperatingPoints:
        def query_batch(ranking: Ranking, columns: slice) -> OperatingPoints:
            def select_columns(coefficients: Any) -> Any:
                if isinstance(coefficients, ThresholdQuery | CountRatio):
                    return type(coefficients)(*map(select_columns, coefficients))
                return np.broadcast_to(coefficients, self.shape)[columns]

            return ranking.find_operating_points(list(map(select_columns, queries)))

        chunks: list[OperatingPoints] = [*self._map_batches(query_batch)]
        return concatenate_fields(chunks, axis=1)

    def compute_partial_areas(self, max_fpr: float) -> HostArray:
        return np.concatenate(
            [*self._map_batches(lambda ranking, _: ranking.compute_partial_areas(max_fpr))]
        )

    def compute_dcg(self, discounts: HostArray, gains: Array | None = None) -> HostArray:
        sums = self._map_batches(
            lambda ranking, _: ranking.compute_dcg(discounts, gains), gains is not None
        )
        return np.concatenate([*sums])

    def compute_placements(self) -> Array:
        return self._backend.xp.concatenate(
            [*self._map_batches(lambda ranking, _: ranking.compute_placements(), True)]
        )

    def compute_influences(
        self, gradients: HostArray, units: SamplingUnits, corners: HostArray | None = None
    ) -> Array:
        def compute_batch(ranking: Ranking, columns: slice) -> Array:
            return ranking.compute_influences(
                gradients[:, columns], units, None if corners is None else corners[columns]
            )

        return sum(self._map_batches(compute_batch, return_indices=True))


def compute_per_resample[Fields: tuple[Any, ...]](
    ranking: Ranking, resamples: Resamples, compute_value: Callable[[Ranking], Fields]
) -> Fields:
    """Apply `compute_value` to the ranking of each resample, which takes one pass for each."""

    def compute_batch(batch: Ranking, _: slice | None = None) -> Fields:
        return concatenate_fields(
            [compute_value(resample) for resample in batch.iterate_resamples(resamples)], axis=1
        )

    if not isinstance(ranking, _BatchedRanking):
        return compute_batch(ranking)
    chunks: list[Fields] = [*ranking._map_batches(compute_batch, return_indices=True)]
    return concatenate_fields(chunks, axis=0)


def expand_to_label_matrix(backend: Backend, binary_scores: BinaryScores) -> BinaryScores:
    """Return `binary_scores` with one-vs-rest labels expanded to a one-hot matrix."""
    if not binary_scores.one_vs_rest:
        return binary_scores
    one_hot = binary_scores.labels == backend.xp.arange(binary_scores.scores.shape[1])
    return binary_scores._replace(labels=one_hot, positive_label=1, one_vs_rest=False)


def flatten_for_micro_average(backend: Backend, binary_scores: BinaryScores) -> BinaryScores:
    """Return all elements as one column, which is how a micro average ranks them."""
    if binary_scores.scores.size > MAX_ROWS:
        raise InputError(
            "too_many_micro_scores",
            "A micro average ranks up to {max_score_count:,} scores, not {score_count:,}. "
            "Use a macro or weighted average.",
            max_score_count=MAX_ROWS,
            score_count=binary_scores.scores.size,
        )
    binary_scores, column_count = (
        expand_to_label_matrix(backend, binary_scores),
        binary_scores.scores.shape[1],
    )
    weights, groups = binary_scores.weights, binary_scores.groups
    return binary_scores._replace(
        scores=binary_scores.scores.reshape(-1, 1),
        labels=binary_scores.labels.reshape(-1, 1),
        weights=None if weights is None else broadcast_to_elements(backend, weights, column_count),
        groups=groups
        and RowGroups(
            broadcast_to_elements(backend, groups.codes, column_count), groups.sizes * column_count
        ),
    )


def expand_unit_codes(backend: Backend, codes: Array | None, shape: tuple[int, int]) -> Array:
    """Return each flattened element's sampling unit: its row's code, or else its row index."""
    by_row = backend.xp.arange(shape[0], dtype=np.uint32) if codes is None else codes
    return broadcast_to_elements(backend, by_row, shape[1])


def broadcast_to_elements(backend: Backend, by_row: Array, column_count: int) -> Array:
    """Return `by_row` broadcast to `column_count` columns and flattened in row-major order."""
    return backend.xp.broadcast_to(
        by_row.reshape(len(by_row), -1), (len(by_row), column_count)
    ).ravel()


def concatenate_fields[Fields: tuple[Any, ...]](chunks: Sequence[Fields], axis: int) -> Fields:
    """Concatenate named tuples of arrays field by field."""
    if len(chunks) == 1:
        return chunks[0]
    return type(chunks[0])(*(np.concatenate(arrays, axis) for arrays in zip(*chunks, strict=True)))
