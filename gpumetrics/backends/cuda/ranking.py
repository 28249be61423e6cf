"""The CUDA `Ranking`: packs sort keys, sorts them on first use, and launches the passes."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cpu.score_blocks import (
    MAX_HISTOGRAM_BINS,
    HistogramRanking,
    count_possible_keys,
    has_no_zero_weights,
)
from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.cuda.launch import (
    KernelSpecialization,
    compute_grid_size,
    compute_warp_grid_size,
    get_multiprocessor_count,
)
from gpumetrics.backends.cuda.sorting import KeyColumns, sort_key_columns
from gpumetrics.backends.cuda.structs import (
    SCORE_INFLUENCE_WORD_COUNT,
    CurveSamplesStruct,
    OperatingPointStruct,
    RankingSumsStruct,
    ScanStateStruct,
    SortedKeysStruct,
    UnitInfluenceSums,
    allocate_structs,
    describe_weights,
    get_address,
    get_count_dtype,
    get_resample_count,
    pack_binary_scores,
    pack_key_layout,
    pack_struct,
)
from gpumetrics.backends.protocol import (
    CURVE_STEP_OFFSET,
    Array,
    Backend,
    BinaryScores,
    HostArray,
    OperatingPoints,
    Ranking,
    RankingFields,
    RankingSums,
    RankSum,
    SamplingUnits,
    ScoreCountFunction,
    ScoreCounts,
    ThresholdQuery,
    pack_query_coefficients,
    to_host,
)
from gpumetrics.backends.sort_keys import KeyLayout, compute_key_layout, plan_sort_keys


def build_device_ranking(
    backend: Backend, binary_scores: BinaryScores, return_indices: bool
) -> Ranking:
    """Return a ranking from a histogram of the keys if few are possible, and else from a sort."""
    row_count, column_count = binary_scores.scores.shape
    if not return_indices:
        layout = compute_key_layout(binary_scores.value_range, binary_scores.group_count)
        bin_count = count_possible_keys(binary_scores, layout)
        # The host processes the histogram, far more slowly per element than the GPU sorts.
        max_total_bins = tuning.BASE_KEY_BINS + row_count * column_count // tuning.ROWS_PER_KEY_BIN
        if (
            bin_count <= MAX_HISTOGRAM_BINS
            and bin_count * column_count <= max_total_bins
            and has_no_zero_weights(binary_scores)
        ):
            weighted = binary_scores.weights is not None
            counts = cupy.zeros((column_count, bin_count), get_count_dtype(weighted=weighted))
            _launch_key_kernel(
                "count_keys", binary_scores, layout, np.uint32(bin_count), counts, weighted=weighted
            )
            histogram = to_host(counts if weighted else counts.view(np.int64))
            return HistogramRanking(
                histogram, binary_scores.group_count, layout, backend.to_backend_array
            )
    return CudaRanking(backend, binary_scores, return_indices)


class SegmentedScan:
    """Sorted keys, split into tiles for the kernels that include segmented_scan.cuh.

    If `offsets` is None, the segments have equal lengths. `weights` is in the order of `keys`.
    """

    def __init__(
        self,
        keys: Array,
        segment_count: int,
        offsets: Array | None,
        weights: Array | None,
        resamples: Resamples | None = None,
    ) -> None:
        resample_count = get_resample_count(resamples)
        max_tile_count = get_multiprocessor_count() * tuning.TILES_PER_MULTIPROCESSOR
        min_tile_size = resample_count * len(keys) // max_tile_count
        tile_bits = max(min_tile_size, tuning.WARP_SIZE * tuning.ITEMS_PER_THREAD - 1).bit_length()
        tiles_per_resample = segment_count + (len(keys) >> tile_bits)
        self.keys = keys
        self.tile_count = resample_count * tiles_per_resample
        self.segment_count = resample_count * segment_count
        self.weighted = weights is not None or resamples is not None
        self._references = offsets, weights, resamples  # The struct holds only their addresses.
        fields = SortedKeysStruct(
            keys=get_address(keys),
            weights=describe_weights(weights, resamples),
            offsets=get_address(offsets),
            segment_length=len(keys) // segment_count,
            segments_per_resample=segment_count,
            tiles_per_resample=tiles_per_resample,
            tile_bits=tile_bits,
        )
        self._argument = pack_struct(fields)

    @cached_property
    def states(self) -> tuple[Array, Array]:
        """The `ScanState` before each tile within its segment, and that of each entire segment."""
        prefixes = allocate_structs(ScanStateStruct, self.tile_count)
        totals = allocate_structs(ScanStateStruct, self.segment_count)
        self.launch("ranking_sums.cu", "reduce_tile_states", self.tile_count, prefixes)
        self.launch("ranking_sums.cu", "scan_tile_prefixes", self.segment_count, prefixes, totals)
        return prefixes, totals

    @property
    def tile_prefixes(self) -> Array:
        return self.states[0]

    def download_segment_totals(self) -> ScanStateStruct:
        """Return the state of each entire segment. This synchronizes."""
        return ScanStateStruct(*self.states[1].get().T)

    def launch(self, file: str, kernel_name: str, warp_count: int, *arguments: Any) -> None:
        """Queue a kernel whose parameters are the `SortedKeys`, then `arguments`."""
        kernels = KernelSpecialization(file, key_size=self.keys.itemsize, weighted=self.weighted)
        kernels.launch(kernel_name, compute_warp_grid_size(warp_count), self._argument, *arguments)


class CudaRanking:
    """Implements `Ranking` with sorted keys. A keys-only sort is deferred until a pass needs it."""

    def __init__(self, backend: Backend, binary_scores: BinaryScores, return_indices: bool) -> None:
        row_count, column_count = binary_scores.scores.shape
        group_count = binary_scores.group_count
        self._backend, self.shape = backend, (column_count, group_count)
        columns_per_sort = column_count if row_count < tuning.MIN_SEPARATE_SORT_ROWS else 1
        binary_scores, self._layout = plan_sort_keys(
            backend, binary_scores, group_count * columns_per_sort
        )
        keys = cupy.empty(binary_scores.scores.size, self._layout.dtype)
        column_step = group_count if columns_per_sort > 1 else 0
        _launch_key_kernel("pack_keys", binary_scores, self._layout, keys, column_step=column_step)
        self._unsorted = KeyColumns(keys, column_count // columns_per_sort)
        self._segment_sizes, self._offsets = np.full(self.shape, row_count), None
        if binary_scores.groups is not None:
            # This upload overlaps the packing. A later one would wait for the sort.
            self._offsets = cupy.asarray(binary_scores.compute_segment_offsets())
            self._segment_sizes[:] = binary_scores.groups.sizes
        self._weights: Array | None = None
        self._score_table: list[Array] | None = None
        if return_indices or binary_scores.weights is not None:
            self._scan = self._sort_with_values(binary_scores.weights, return_indices)

    def _sort_with_values(self, weights: Array | None, return_indices: bool) -> SegmentedScan:
        bit_count, column_count = self._layout.key_bit_count, self.shape[0]
        if not return_indices and column_count == 1:
            # Sorting the weights with the keys is cheaper than gathering them afterwards.
            weighted_keys = self._unsorted._replace(values=cupy.ascontiguousarray(weights))
            keys, _, self._weights = sort_key_columns(weighted_keys, bit_count)
        else:
            keys, sort_count, indices = sort_key_columns(
                self._unsorted, bit_count, return_indices=True
            )
            self._row_indices: Array = indices
            if sort_count < column_count:
                self._row_indices %= len(keys) // column_count
            if weights is not None:
                self._weights = weights.take(self._row_indices)
        return self._create_scan(keys)

    @cached_property
    def _scan(self) -> SegmentedScan:
        return self._create_scan(sort_key_columns(self._unsorted, self._layout.key_bit_count).keys)

    def _create_scan(self, sorted_keys: Array) -> SegmentedScan:
        del self._unsorted
        return SegmentedScan(sorted_keys, self._segment_sizes.size, self._offsets, self._weights)

    def compute_class_totals(self) -> HostArray:
        totals = self._scan.download_segment_totals()
        counts = np.array([totals.positives, totals.negatives]).reshape(2, *self.shape)
        return counts.view(np.float64) if self._scan.weighted else counts.astype(np.float64)

    def compute_sums(self, fields: RankingFields, curve_steps: int = 0) -> RankingSums:
        if fields is RankingFields.U_STATISTIC and not curve_steps and not self._scan.weighted:
            return _compute_u_statistic(self._scan, self._segment_sizes)
        sums = _compute_ranking_sums(self._scan, self.shape, fields, curve_steps)
        if curve_steps:
            # The kernel stores a key's bits where the caller expects its score.
            scores = sums.curve_samples[..., -1]
            is_written = sums.curve_samples[..., 2:4].any(axis=-1)
            scores[is_written] = self._decode_host_keys(scores[is_written].view(np.uint64))
        return sums

    def compute_score_counts(self, *, narrow: bool = False) -> ScoreCounts:
        scan = self._scan
        tie_counts = scan.download_segment_totals().tie_count.view(np.int64)
        offsets = np.concatenate([[0], tie_counts.cumsum()])
        size, count_dtype = int(offsets[-1]), get_count_dtype(weighted=scan.weighted)
        keys = cupy.empty(size, scan.keys.dtype)
        positives, negatives = cupy.empty(size, count_dtype), cupy.empty(size, count_dtype)
        arguments = scan.tile_prefixes, cupy.asarray(offsets), keys, positives, negatives
        scan.launch("ranking_sums.cu", "write_score_counts", scan.tile_count, *arguments)
        if not scan.weighted:
            positives, negatives = positives.view(np.int64), negatives.view(np.int64)
        return ScoreCounts(self._layout.decode_keys(keys), positives, negatives, offsets)

    def find_operating_points(self, queries: list[ThresholdQuery]) -> OperatingPoints:
        packed_queries, query_count = pack_query_coefficients(queries, self.shape), len(queries)
        query_stride = query_count if len(packed_queries) > 1 else 0
        arguments = self._backend.to_backend_array(packed_queries), query_count, query_stride
        scan, file = self._scan, "partial_ranking.cu"
        tile_optima = allocate_structs(OperatingPointStruct, scan.tile_count * query_count)
        optima = allocate_structs(OperatingPointStruct, scan.segment_count * query_count)
        scan.launch(
            file, "find_tile_optima", len(tile_optima), scan.tile_prefixes, *arguments, tile_optima
        )
        scan.launch(file, "find_segment_optima", len(optima), tile_optima, query_count, optima)
        words = optima.get().reshape(*self.shape, query_count, -1)  # Synchronizes.
        points = OperatingPointStruct(*words.transpose(3, 2, 0, 1))
        return OperatingPoints(
            points.tp.view(np.float64),
            points.fp.view(np.float64),
            points.positives.view(np.float64),
            points.negatives.view(np.float64),
            self._decode_host_keys(points.key),
        )

    def _decode_host_keys(self, keys: HostArray) -> HostArray:
        """Return the scores of uint64 `keys`. Dense ranks are looked up on the device."""
        keys, layout = keys.astype(self._layout.dtype), self._layout
        return to_host(
            layout.decode_keys(
                keys if layout.distinct_scores is None else self._backend.to_backend_array(keys)
            )
        )

    def sum_over_scores(
        self, function: ScoreCountFunction, parameters: Sequence[HostArray] = ()
    ) -> HostArray:
        if self._score_table is None:
            self._score_table = self._build_score_table()
        backend, (*columns, segments) = self._backend, self._score_table
        by_score = (
            backend.to_backend_array(parameter.ravel()).take(segments) for parameter in parameters
        )
        terms = function(cupy, *columns, *by_score)
        sums = [backend.sum_by_key(term, segments, self._segment_sizes.size) for term in terms]
        return to_host(cupy.stack(sums)).reshape(-1, *self.shape)

    def _build_score_table(self) -> list[Array]:
        """Return each distinct score, its positives and negatives as float64, and its segment."""
        *columns, offsets = self.compute_score_counts()
        ends, indices = self._backend.to_backend_array(offsets[1:]), cupy.arange(int(offsets[-1]))
        segments = cupy.searchsorted(ends, indices, side="right").astype(np.uint32)
        return [*map(self._backend.to_float64, columns), segments]

    def compute_partial_areas(self, max_fpr: float) -> HostArray:
        return self._sum_over_tiles("sum_partial_areas", *self._scan.states, np.float64(max_fpr))

    def compute_dcg(self, discounts: HostArray, gains: Array | None = None) -> HostArray:
        prefix_sums = self._backend.to_backend_array(np.append(0.0, discounts.cumsum()))
        by_row = (
            (None, None) if gains is None else (cupy.ascontiguousarray(gains), self._row_indices)
        )
        return self._sum_over_tiles("sum_discounted_gains", prefix_sums, len(discounts), *by_row)

    def _sum_over_tiles(self, kernel_name: str, *arguments: object) -> HostArray:
        """Return each segment's sum of the per-tile results of a kernel in partial_ranking.cu."""
        scan, file = self._scan, "partial_ranking.cu"
        tile_sums = cupy.empty(scan.tile_count, np.float64)
        sums = cupy.empty(self.shape, np.float64)
        scan.launch(file, kernel_name, scan.tile_count, *arguments, tile_sums)
        scan.launch(file, "reduce_tile_sums", scan.segment_count, tile_sums, sums)
        return to_host(sums)  # Synchronizes.

    def compute_resampled_sums(self, fields: RankingFields, resamples: Resamples) -> RankingSums:
        scan = self._create_resampled_scan(self._permute_units(resamples))
        shape = (len(resamples.indices), *self.shape)
        sums = _compute_ranking_sums(scan, shape, fields, 0)[:fields]
        return RankingSums(*(field.transpose(1, 0, 2).reshape(self.shape[0], -1) for field in sums))

    def iterate_resamples(self, resamples: Resamples) -> Iterator[Ranking]:
        permuted = self._permute_units(resamples)
        for index in resamples.indices:
            ranking = copy.copy(self)
            ranking._score_table = None
            ranking._scan = self._create_resampled_scan(
                permuted._replace(indices=range(index, index + 1))
            )
            yield ranking

    def _permute_units(self, resamples: Resamples) -> Resamples:
        """Return `resamples` with each row's sampling unit in the order of the sorted keys."""
        clusters = resamples.clusters
        return resamples._replace(
            clusters=self._row_indices if clusters is None else clusters.take(self._row_indices)
        )

    def _create_resampled_scan(self, permuted: Resamples) -> SegmentedScan:
        segment_count = self._segment_sizes.size
        return SegmentedScan(self._scan.keys, segment_count, self._offsets, self._weights, permuted)

    def compute_placements(self) -> Array:
        scan, row_count = self._scan, len(self._row_indices) // self.shape[0]
        placements = cupy.empty((self.shape[0], row_count), np.uint32)
        arguments = scan.tile_prefixes, self._row_indices, row_count, placements
        scan.launch("placements.cu", "compute_placements", scan.tile_count, *arguments)
        return placements

    def compute_influences(
        self, gradients: HostArray, units: SamplingUnits, corners: HostArray | None = None
    ) -> Array:
        scan, file = self._scan, "rank_influences.cu"
        unit_sums = UnitInfluenceSums(gradients, units)
        score_influences = cupy.empty((len(scan.keys), SCORE_INFLUENCE_WORD_COUNT), np.uint64)
        precision_terms = [None, None]  # of the negatives and of the positives
        if uses_precision := gradients[..., RankSum.PRECISION_SUM].any():
            precision_terms = [cupy.zeros(len(scan.keys)) for _ in precision_terms]
        limits = (
            None if corners is None else cupy.asarray(np.ascontiguousarray(corners, np.float64))
        )
        scan.launch(
            file,
            "compute_score_influences",
            scan.tile_count,
            *scan.states,
            limits,
            score_influences,
            *precision_terms,
        )
        if uses_precision:
            precision_terms = [cupy.cumsum(terms) for terms in precision_terms]
        scan.launch(
            file,
            "sum_rank_influences",
            scan.tile_count,
            scan.tile_prefixes,
            score_influences,
            *precision_terms,
            self._row_indices,
            unit_sums.argument,
        )
        return unit_sums.totals.T


def _compute_u_statistic(scan: SegmentedScan, segment_sizes: HostArray) -> RankingSums:
    """Return the class counts and twice the Mann-Whitney U of unweighted segments, in one pass."""
    counts = cupy.zeros((*segment_sizes.shape, 3), np.uint64)
    scan.launch("u_statistic.cu", "count_u_statistic", scan.tile_count, counts)
    positives, keys_after, tied_pairs = counts.get().transpose(2, 0, 1)  # Synchronizes.
    # Intermediate values may wrap around, but the result is exact modulo 2**64.
    twice_u = keys_after + keys_after - positives * (positives - 1) + tied_pairs
    positives = positives.view(np.int64)
    return RankingSums(positives, segment_sizes - positives, twice_u.view(np.int64))


def _compute_ranking_sums(
    scan: SegmentedScan, shape: tuple[int, ...], fields: RankingFields, step_count: int
) -> RankingSums:
    """Return the sums of each segment, with curve samples if `step_count` is not 0."""
    tile_sums = allocate_structs(RankingSumsStruct, scan.tile_count)
    segment_sums = allocate_structs(RankingSumsStruct, scan.segment_count)
    points = cupy.zeros((*shape, step_count + 1, 5)) if step_count else None
    samples = pack_struct(CurveSamplesStruct(get_address(points), step_count))
    arguments = *scan.states, tile_sums, samples, np.float64(CURVE_STEP_OFFSET)
    scan.launch("ranking_sums.cu", "sum_ranking_tiles", scan.tile_count, *arguments)
    scan.launch(
        "ranking_sums.cu", "sum_ranking_segments", scan.segment_count, tile_sums, segment_sums
    )

    words = RankingSumsStruct(*segment_sums.get().T.reshape(-1, *shape))  # Synchronizes.
    count_dtype = np.float64 if scan.weighted else np.int64
    all_sums = (
        words.positives.view(count_dtype),
        words.negatives.view(count_dtype),
        words.twice_u_statistic.view(count_dtype),
        words.precision_sum.view(np.float64),
        words.break_even_tp.view(np.float64),
        words.ks_numerator.view(np.float64),
    )
    sums = RankingSums(*all_sums[:fields])
    return sums if points is None else sums._replace(curve_samples=points.get())


def _launch_key_kernel(
    kernel_name: str,
    binary_scores: BinaryScores,
    layout: KeyLayout,
    *arguments: object,
    column_step: int = 0,
    weighted: bool = False,
) -> None:
    scores = binary_scores.scores
    KernelSpecialization("sort_keys.cu", scores.itemsize, layout.dtype.itemsize, weighted).launch(
        kernel_name,
        compute_grid_size(*scores.shape),
        pack_binary_scores(binary_scores),
        pack_key_layout(layout, column_step),
        *arguments,
    )
