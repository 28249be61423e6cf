"""The ranking over sorted keys in host memory, and influence values by sampling unit."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu.counts import (
    compute_histogram,
    compute_resample_weights,
    get_histogram_block_size,
    get_unit_codes,
)
from gpumetrics.backends.cpu.row_sums import (
    ProbabilityLosses,
    apply_threshold,
    compute_positive_mask,
)
from gpumetrics.backends.cpu.score_blocks import (
    BlockMetadata,
    BlockRanking,
    ScoreBlock,
    build_block_metadata,
)
from gpumetrics.backends.cpu.score_counts import (
    MIN_DIVISOR,
    KeyBlock,
    compute_block_dcg,
    compute_block_placements,
    compute_class_score_indices,
    compute_score_indices,
)
from gpumetrics.backends.cpu.sorting import (
    gather_values,
    pack_keys,
    sort_keys,
    sort_keys_with_indices,
)
from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    WEIGHTED_BLOCK_SIZE,
    parallel_map,
    split_into_blocks,
)
from gpumetrics.backends.cpu.u_statistic import (
    U_STATISTIC_BLOCK_SIZE,
    PositiveKeys,
    compute_bootstrap_sums,
    compute_twice_u_statistic,
)
from gpumetrics.backends.protocol import (
    NOT_COMPUTED,
    Backend,
    BinaryScores,
    HostArray,
    OperatingPoints,
    RankingFields,
    RankingSums,
    RankSum,
    RowSum,
    SamplingUnits,
    ThresholdQuery,
    select_influence_dtype,
)
from gpumetrics.backends.sort_keys import plan_sort_keys

_LOSS_GETTERS: dict[RowSum, Callable[[ProbabilityLosses], HostArray]] = {
    RowSum.LOG_LOSS: lambda losses: losses.log_loss,
    RowSum.SQUARED_ERROR: lambda losses: losses.squared_error,
    RowSum.PROBABILITY: lambda losses: losses.probability,
}


# Segments shorter than this share blocks, since a block costs dozens of NumPy calls.
_MIN_LONG_SEGMENT_LENGTH = 4096
_SEARCH_BLOCK_COUNT = 48


class _SegmentSums(NamedTuple):
    """The `RankingSums` of one unweighted segment. Unrequested fields are None."""

    positives: int
    negatives: int
    twice_u_statistic: int
    precision_sum: float | None = None
    break_even_tp: float | None = None
    ks_numerator: float | None = None
    curve_samples: HostArray | None = None


class CpuRanking(BlockRanking):
    """A ranking over sorted keys, split into blocks at boundaries between distinct scores."""

    _is_coarse = False
    _max_block_size = sys.maxsize

    def __init__(self, backend: Backend, binary_scores: BinaryScores, return_indices: bool) -> None:
        binary_scores, self._layout = plan_sort_keys(
            backend, binary_scores, binary_scores.group_count
        )
        keys = pack_keys(binary_scores, self._layout)
        self._weights = None
        if binary_scores.weights is None and not return_indices:
            sort_keys(keys)
        else:
            self._row_indices = sort_keys_with_indices(keys, self._layout.key_bit_count)
            if binary_scores.weights is not None:
                self._weights = gather_values(binary_scores.weights, self._row_indices.ravel())
        self._keys = keys.ravel()
        self._binary_scores = binary_scores
        self.shape = (len(keys), binary_scores.group_count)

    def compute_sums(self, fields: RankingFields, curve_steps: int = 0) -> RankingSums:
        key_count, segment_count = len(self._keys), self.shape[0] * self.shape[1]
        if self._weights is None:
            if segment_count == 1:
                sums = self._compute_segment_sums(fields, curve_steps, (0, key_count))
                return RankingSums(
                    *[NOT_COMPUTED if value is None else np.array([[value]]) for value in sums]
                )
            if key_count >= segment_count * _MIN_LONG_SEGMENT_LENGTH:
                bounds = list(pairwise(self._binary_scores.compute_segment_offsets().tolist()))
                segment_sums = parallel_map(
                    partial(self._compute_segment_sums, fields, curve_steps), bounds
                )
                return RankingSums(*map(self._stack_segments, zip(*segment_sums, strict=True)))
        return super().compute_sums(fields, curve_steps)

    def _stack_segments(self, values: tuple[Any, ...]) -> HostArray:
        """Return one field of all `_SegmentSums` as an array of shape (columns, groups, ...)."""
        if values[0] is None:
            return NOT_COMPUTED
        stacked = np.array(values)
        return stacked.reshape(self.shape + stacked.shape[1:])

    def compute_resampled_sums(self, fields: RankingFields, resamples: Resamples) -> RankingSums:
        column_count, group_count = self.shape
        units = get_unit_codes(resamples, self._row_indices)
        if group_count == 1 and fields <= RankingFields.PRECISION:
            keys = self._keys.reshape(column_count, -1)
            weights = (
                [None] * column_count
                if self._weights is None
                else self._weights.reshape(keys.shape)
            )
            segments = zip(keys, units, weights, strict=True)
            sums = [compute_bootstrap_sums(*segment, fields, resamples) for segment in segments]
            return RankingSums(*np.stack(sums, axis=1))

        def sum_resample(starts: HostArray, lane: int) -> RankingSums:
            return self._select_resample(starts, lane).compute_sums(fields)

        resample_sums = []
        for window, lanes in resamples.list_windows():
            sum_lane = partial(sum_resample, resamples.compute_window_starts(units.ravel(), window))
            resample_sums += parallel_map(sum_lane, range(lanes.start, lanes.stop))
        return RankingSums(*map(np.hstack, zip(*resample_sums, strict=True)))

    def iterate_resamples(self, resamples: Resamples) -> Iterator[Self]:
        units = get_unit_codes(resamples, self._row_indices).ravel()
        for window, lanes in resamples.list_windows():
            starts = resamples.compute_window_starts(units, window)
            for lane in range(lanes.start, lanes.stop):
                yield self._select_resample(starts, lane)

    def _select_resample(self, window_starts: HostArray, lane: int) -> Self:
        """Return the same keys with the weights of resample `lane` of a window."""
        ranking = self._copy_without_caches()
        ranking._weights = compute_resample_weights(lane, window_starts, self._weights)
        return ranking

    def _copy_without_caches(self) -> Self:
        """Return a shallow copy that will split the keys into blocks again."""
        ranking = copy.copy(self)
        # Deleting a cached property that was never computed raises AttributeError.
        with contextlib.suppress(AttributeError):
            del ranking._metadata_and_totals
        with contextlib.suppress(AttributeError):
            del ranking._key_blocks
        with contextlib.suppress(AttributeError):
            del ranking._short_block_ranking
        return ranking

    @cached_property
    def _short_block_ranking(self) -> Self:
        """A copy with short blocks, since a threshold search counts only one or two blocks."""
        ranking = self._copy_without_caches()
        ranking._max_block_size = max(
            _MIN_LONG_SEGMENT_LENGTH, len(self._keys) // _SEARCH_BLOCK_COUNT
        )
        return ranking

    def compute_class_totals(self) -> HostArray:
        return BlockRanking.compute_class_totals(self._short_block_ranking)

    def find_operating_points(self, queries: list[ThresholdQuery]) -> OperatingPoints:
        return BlockRanking.find_operating_points(self._short_block_ranking, queries)

    def compute_placements(self) -> HostArray:
        placements = np.empty(self._row_indices.size, np.uint32)

        def scatter_block(block: ScoreBlock) -> None:
            placements[self._get_element_indices(block)] = compute_block_placements(
                block.counts, block.exclusive_prefix
            )

        self.map_blocks(scatter_block)
        return placements.reshape(self._row_indices.shape)

    def compute_influences(
        self, gradients: HostArray, units: SamplingUnits, corners: HostArray | None = None
    ) -> HostArray:
        coarse = copy.copy(self)
        coarse._is_coarse = True
        score_influences = ScoreInfluences(
            coarse, gradients, corners, select_influence_dtype(self._row_indices.shape[1])
        )
        return coarse.scatter_to_units(score_influences, len(gradients), units)

    def scatter_to_units(
        self,
        score_influences: Callable[[ScoreBlock], HostArray],
        metric_count: int,
        units: SamplingUnits,
    ) -> HostArray:
        """Gather each row's value from `score_influences`, and sum the values by unit."""
        units.validate_metric_count(metric_count)
        element_values = np.empty(
            (metric_count, self._row_indices.size),
            select_influence_dtype(self._row_indices.shape[1]),
        )

        def scatter_block(block: ScoreBlock) -> None:
            table_indices = compute_class_score_indices(
                self._key_blocks[block.block_id[0]][1].keys, block.counts.last_key_indices
            )
            element_indices = self._get_element_indices(block)
            for output, table in zip(element_values, score_influences(block), strict=True):
                output[element_indices] = table.astype(output.dtype, copy=False).take(
                    table_indices, mode="wrap"
                )

        self.map_blocks(scatter_block)
        column_values = element_values.reshape(metric_count, *self._row_indices.shape)
        row_values = (
            column_values[:, 0] if self.shape[0] == 1 else column_values.sum(axis=1, dtype=float)
        )
        return sum_by_unit(row_values, self._binary_scores.weights, units)

    def compute_dcg(self, discounts: HostArray, gains: HostArray | None = None) -> HostArray:
        """Return each segment's DCG, counting only the ties that start within `discounts`."""
        cumulative_discounts = np.append(0, discounts.cumsum())

        def compute_dcg(index: int) -> tuple[slice, HostArray]:
            (key_slice, block), prefix = self._key_blocks[index], int(starts[index])
            top_block, top_indices = block.select_top_keys(len(discounts) - prefix)
            counts = top_block.compute_score_counts()
            score_gains = counts.positives
            if gains is not None:
                key_gains = gains.take(self._row_indices.ravel()[key_slice][top_indices]) * (
                    top_block.keys & 1
                )
                score_gains = np.bincount(compute_score_indices(counts.last_key_indices), key_gains)
            return block.segments, compute_block_dcg(
                counts, score_gains, prefix, cumulative_discounts
            )

        offsets = self._binary_scores.compute_segment_offsets()
        starts = [
            key_slice.start - offsets[block.segments.start] for key_slice, block in self._key_blocks
        ]
        indices = [index for index, start in enumerate(starts) if start < len(discounts)]
        return self._sum_block_results(parallel_map(compute_dcg, indices))

    def _get_element_indices(self, block: ScoreBlock) -> HostArray:
        """Return the flat (column, row) index of each key in `block`."""
        key_slice, row_count = self._key_blocks[block.block_id[0]][0], self._row_indices.shape[1]
        rows: HostArray = self._row_indices.ravel()[key_slice]
        first_column, last_column = key_slice.start // row_count, (key_slice.stop - 1) // row_count
        if first_column == last_column:
            return rows + first_column * row_count if first_column else rows
        return np.asarray(
            rows + np.arange(key_slice.start, key_slice.stop) // row_count * row_count
        )

    def may_span_blocks(self, metadata: BlockMetadata) -> bool:
        return bool(
            metadata.exclusive_prefix.any()
            or (metadata.inclusive_prefix != metadata.totals[:, 0]).any()
        )

    def _build_metadata(self) -> tuple[list[BlockMetadata], HostArray]:
        key_blocks = [block for _, block in self._key_blocks]
        block_totals = parallel_map(KeyBlock.compute_class_totals, key_blocks)
        return build_block_metadata(
            [key_block.segments for key_block in key_blocks],
            block_totals,
            self.shape[0] * self.shape[1],
        )

    def _iterate_blocks(self, metadata_index: int) -> Iterator[ScoreBlock]:
        block, (segments, prefix, _, totals) = (
            self._key_blocks[metadata_index][1],
            self._metadata_and_totals[0][metadata_index],
        )
        counts = block.compute_score_counts(coarse=self._is_coarse)

        def get_scores(indices: Any) -> HostArray:
            return np.asarray(
                self._layout.decode_keys(block.keys.take(counts.last_key_indices[indices]))
            )

        yield ScoreBlock((metadata_index, 0), segments, prefix, totals, counts, get_scores)

    def _compute_segment_sums(
        self, fields: RankingFields, curve_steps: int, bounds: tuple[int, int]
    ) -> _SegmentSums:
        """Return the sums of the unweighted segment within `bounds`, directly from its keys."""
        boundaries = self._find_block_boundaries(*bounds, U_STATISTIC_BLOCK_SIZE)
        key_blocks = [self._keys[start:stop] for start, stop in pairwise(boundaries)]
        block_results = parallel_map(compute_twice_u_statistic, key_blocks)
        positives = negatives = twice_u = 0
        prefixed_blocks = []
        for keys, (block_positives, block_twice_u) in zip(key_blocks, block_results, strict=True):
            prefixed_blocks.append((keys, (positives, negatives)))
            twice_u += block_twice_u + 2 * positives * (len(keys) - block_positives)
            positives += block_positives
            negatives += len(keys) - block_positives
        if fields is RankingFields.U_STATISTIC and not curve_steps:
            return _SegmentSums(positives, negatives, twice_u)
        curve_samples = np.zeros((curve_steps + 1, 5)) if curve_steps else None
        has_precision, has_all = fields >= RankingFields.PRECISION, fields is RankingFields.ALL

        def sum_block(block: tuple[HostArray, tuple[int, int]]) -> tuple[float, float, float]:
            positive_keys = PositiveKeys(*block, (positives, negatives))
            if curve_samples is not None:
                positive_keys.fill_curve_samples(curve_samples, self._layout.decode_keys)
            return (
                positive_keys.compute_precision_sum() if has_precision else 0.0,
                positive_keys.compute_break_even_tp() if has_all else 0.0,
                positive_keys.compute_ks_numerator() if has_all else 0.0,
            )

        block_sums = parallel_map(sum_block, prefixed_blocks)
        precision_sums, break_even_tps, ks_numerators = zip(*block_sums, strict=True)
        return _SegmentSums(
            positives,
            negatives,
            twice_u,
            sum(precision_sums) if has_precision else None,
            sum(break_even_tps) if has_all else None,
            max(ks_numerators) if has_all else None,
            curve_samples,
        )

    @cached_property
    def _key_blocks(self) -> list[tuple[slice, KeyBlock]]:
        """The (key slice, block) pairs. Each holds entire short segments, or entire ties of one."""
        offsets, weights = self._binary_scores.compute_segment_offsets(), self._weights
        size = min(BLOCK_SIZE if weights is None else WEIGHTED_BLOCK_SIZE, self._max_block_size)
        if len(self._keys) < _MIN_LONG_SEGMENT_LENGTH:
            single_block = KeyBlock(self._keys, weights, slice(0, len(offsets) - 1), offsets[:-1])
            return [(slice(0, len(self._keys)), single_block)]
        boundaries = {
            len(self._keys),
            *offsets[offsets.searchsorted(range(0, offsets[-1], size))].tolist(),
        }
        for segment in (
            (offsets[1:] - offsets[:-1] >= _MIN_LONG_SEGMENT_LENGTH).nonzero()[0].tolist()
        ):
            begin, end = offsets[segment : segment + 2].tolist()
            boundaries.update(self._find_block_boundaries(begin, end, size))
        key_blocks = []
        for start, stop in pairwise(sorted(boundaries)):
            first_end, last_end = offsets.searchsorted((start, stop - 1), "right").tolist()
            segments, key_slice = slice(first_end - 1, last_end), slice(start, stop)
            block_weights = None if weights is None else weights[key_slice]
            starts = offsets[segments] - start
            starts = np.maximum(starts, 0)
            key_blocks.append(
                (key_slice, KeyBlock(self._keys[key_slice], block_weights, segments, starts))
            )
        return key_blocks

    def _find_block_boundaries(self, begin: int, end: int, max_size: int) -> list[int]:
        """Return boundaries of blocks that have at most `max_size` keys, or a single score."""
        boundaries = [begin]
        while end - boundaries[-1] > max_size:
            remaining_keys = self._keys[boundaries[-1] : end]
            key = remaining_keys[max_size] | 1
            boundaries.append(
                boundaries[-1]
                + int(
                    remaining_keys.searchsorted(key ^ 1)
                    or remaining_keys.searchsorted(key, "right")
                )
            )
        return boundaries if boundaries[-1] == end else [*boundaries, end]


def compute_row_influences(
    binary_scores: BinaryScores,
    threshold: int,
    epsilon: float,
    gradients: HostArray,
    units: SamplingUnits,
) -> HostArray:
    """Return influence values by (metric, unit), for `gradients` by `RowSum`."""
    units.validate_metric_count(len(gradients))
    row_count, column_count = binary_scores.scores.shape
    row_values = np.empty((len(gradients), row_count), select_influence_dtype(row_count))
    flat_gradients = gradients.reshape(len(gradients), -1, len(RowSum))
    is_used = np.asarray(flat_gradients.any(axis=1))
    # Lookup tables for the confusion counts' contribution, by (segment, class, predicted class).
    count_gradient, predicted_gradient = (
        flat_gradients[..., RowSum.WEIGHTED_COUNT],
        flat_gradients[..., RowSum.PREDICTED_POSITIVE],
    )
    tables = np.stack([count_gradient, count_gradient + predicted_gradient], axis=-1).reshape(
        len(flat_gradients), -1
    )

    def fill_block(rows: slice) -> None:
        scores = binary_scores.scores[rows].T
        is_positive = compute_positive_mask(binary_scores, rows, slice(0, column_count))
        class_indices = is_positive.astype(np.intp)
        if binary_scores.groups is not None:
            class_indices += 2 * binary_scores.groups.codes[rows].astype(np.intp)
        if column_count > 1:
            class_indices = class_indices + np.arange(column_count)[:, None] * (
                2 * binary_scores.group_count
            )
        table_indices = class_indices + class_indices
        if is_used[:, RowSum.PREDICTED_POSITIVE].any():
            table_indices += apply_threshold(scores, threshold)
        losses = ProbabilityLosses(scores, binary_scores.value_range, is_positive, epsilon)
        for output, table, metric_gradients, is_sum_used in zip(
            row_values, tables, flat_gradients, is_used, strict=True
        ):
            if column_count == 1 and not is_sum_used[RowSum.LOG_LOSS :].any():
                table.astype(output.dtype, copy=False).take(
                    table_indices[0], out=output[rows], mode="wrap"
                )
                continue
            influences = table.take(table_indices, mode="wrap")
            for row_sum, get_values in _LOSS_GETTERS.items():
                if is_sum_used[row_sum]:
                    values = get_values(losses)
                    influences += (
                        metric_gradients[:, row_sum].take(class_indices, mode="wrap") * values
                    )
            output[rows] = influences[0] if column_count == 1 else influences.sum(axis=0)

    parallel_map(
        fill_block,
        split_into_blocks(row_count, max(1, max(BLOCK_SIZE // 2, tables.shape[1]) // column_count)),
    )
    return sum_by_unit(row_values, binary_scores.weights, units)


class ScoreInfluences:
    """Maps a `ScoreBlock` to influences per unit weight, by (metric, class, distinct score).

    A row's weight enters the precision at its own score and at all lower scores, so the constructor
    first computes suffix sums over the blocks of each segment.
    """

    def __init__(
        self, ranking: BlockRanking, gradients: HostArray, corners: HostArray | None, dtype: type
    ) -> None:
        self._dtype, self._corners = dtype, None if corners is None else corners.reshape(-1, 2)
        self._gradients = gradients.reshape(len(gradients), -1, 2, len(RankSum))
        self._suffix_sums: dict[tuple[int, int], HostArray] = {}
        if not gradients[..., RankSum.PRECISION_SUM].any():
            return
        sums = ranking.map_blocks(_sum_precision_terms, ranking.may_span_blocks)
        segment, suffix = None, np.zeros(2)
        for block_segment, (block_id, block_sums) in reversed(sums):
            self._suffix_sums[block_id] = suffix = suffix * (block_segment == segment)
            segment, suffix = block_segment, suffix + block_sums

    def __call__(self, block: ScoreBlock) -> HostArray:
        counts, (tp, fp) = block.counts, block.compute_tp_fp()
        gradients = self._gradients[:, block.segments]
        # Each derivative is (offset, factor, values): a constant per segment, plus factor * values.
        derivatives: dict[RankSum, list[tuple[Any, float, HostArray]]] = {}
        if gradients[..., RankSum.TWICE_U_STATISTIC].any():
            twice_mid_tp, twice_mid_fp = tp + tp, fp + fp
            twice_mid_tp -= counts.positives
            twice_mid_fp -= counts.negatives
            if self._corners is not None:
                max_tp, max_fp = map(counts.repeat_per_score, 2 * self._corners[block.segments].T)
                twice_mid_tp = _compute_clipped_mean(twice_mid_tp, counts.positives, max_tp)
                twice_mid_fp = _compute_clipped_mean(twice_mid_fp, counts.negatives, max_fp)
            derivatives[RankSum.TWICE_U_STATISTIC] = [
                (0, 1, twice_mid_tp),
                (2 * block.totals[1], -1, twice_mid_fp),
            ]
        if gradients[..., RankSum.PRECISION_SUM].any():
            precision, loss, gain = _compute_precision_terms(block, tp, fp)
            suffix_loss, suffix_gain = self._suffix_sums.get(block.block_id, (0, 0))
            precision += _compute_suffix_sums(block, gain)
            negative_derivative = -suffix_loss, -1, _compute_suffix_sums(block, loss)
            derivatives[RankSum.PRECISION_SUM] = [negative_derivative, (suffix_gain, 1, precision)]

        influences: HostArray = np.empty((len(gradients), 2, len(tp)), self._dtype)
        for metric_influences, gradient in zip(influences, gradients, strict=True):
            for binary_class, output in enumerate(metric_influences):
                constant, score_terms = gradient[:, binary_class, RankSum.WEIGHTED_COUNT], []
                for rank_sum, class_derivatives in derivatives.items():
                    if (sum_gradient := gradient[:, binary_class, rank_sum]).any():
                        offset, factor, values = class_derivatives[binary_class]
                        constant = constant + sum_gradient * offset
                        score_terms.append(counts.repeat_per_score(sum_gradient * factor) * values)
                total = (
                    functools.reduce(np.add, score_terms) if score_terms else np.zeros(len(output))
                )
                total += counts.repeat_per_score(constant)
                output[:] = total
        return influences


def _compute_clipped_mean(center: HostArray, half_width: HostArray, limit: HostArray) -> HostArray:
    """Return the mean of `min(x, limit)` for x uniform within `half_width` of `center`."""
    overlap = np.maximum(half_width - abs(center - limit), 0)
    return np.asarray(
        np.minimum(center, limit) - overlap**2 / np.maximum(4 * half_width, MIN_DIVISOR)
    )


def _compute_precision_terms(
    block: ScoreBlock, tp: HostArray, fp: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """Return each score's precision, and the precision sum's loss and gain at that score.

    The loss is per unit weight of a negative at or above the score, and the gain of a positive.
    """
    predicted_positive = tp + fp
    if not predicted_positive[block.counts.segment_starts].all():
        np.maximum(predicted_positive, MIN_DIVISOR, out=predicted_positive)
    precision = tp / predicted_positive
    fraction = np.divide(block.counts.positives, predicted_positive, out=predicted_positive)
    loss = fraction * precision
    return precision, loss, np.subtract(fraction, loss, out=fraction)


def _sum_precision_terms(block: ScoreBlock) -> tuple[tuple[int, int], HostArray]:
    return block.block_id, np.array(
        [terms.sum() for terms in _compute_precision_terms(block, *block.compute_tp_fp())[1:]]
    )


def _compute_suffix_sums(block: ScoreBlock, terms: HostArray) -> HostArray:
    """Return segmented inclusive suffix sums, in fixed point, which is ten times as fast."""
    counts, scale = block.counts, 2.0**62 / len(terms)  # No term is above 1.
    terms *= scale
    sums = terms.astype(np.int64)
    sums[::-1].cumsum(out=sums[::-1])
    if len(counts.segment_starts) > 1:
        sums -= counts.repeat_per_score(np.append(sums[counts.segment_starts[1:]], 0))
    return np.asarray(np.multiply(sums, 1 / scale, out=terms))


def sum_by_unit(
    row_values: HostArray, weights: HostArray | None, units: SamplingUnits
) -> HostArray:
    """Multiply `row_values` in place by weights and leverage corrections, and sum by unit."""

    def reduce_block(rows: slice) -> HostArray:
        block = row_values[:, rows]
        if factors := [
            values[rows] for values in (weights, units.leverage_corrections) if values is not None
        ]:
            block *= functools.reduce(np.multiply, factors).astype(block.dtype, copy=False)
        if units.codes is None:
            return block
        codes = units.codes[rows].astype(np.intp)
        return np.array([compute_histogram(codes, values, units.size) for values in block])

    size = (
        BLOCK_SIZE if units.codes is None else get_histogram_block_size(units.size, weighted=False)
    )
    sums = parallel_map(reduce_block, split_into_blocks(row_values.shape[1], size))
    return row_values if units.codes is None else np.asarray(functools.reduce(np.add, sums))
