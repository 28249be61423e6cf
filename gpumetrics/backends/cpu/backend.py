"""The NumPy implementation of the `Backend` protocol."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gpumetrics.backends.cpu import counts, row_sums, sorting
from gpumetrics.backends.cpu.ranking import CpuRanking, compute_row_influences
from gpumetrics.backends.cpu.reductions import CpuRowReductions, compute_value_range
from gpumetrics.backends.cpu.score_blocks import (
    MAX_HISTOGRAM_BINS,
    HistogramRanking,
    count_possible_keys,
    has_no_zero_weights,
)
from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    WEIGHTED_BLOCK_SIZE,
    parallel_map,
    split_into_blocks,
)
from gpumetrics.backends.interop import get_library_name
from gpumetrics.backends.protocol import (
    Array,
    BinaryScores,
    ClassScoreRows,
    HostArray,
    Ranking,
    RowBuffer,
    RowReductions,
    to_host,
)
from gpumetrics.backends.sort_keys import compute_key_layout
from gpumetrics.backends.value_range import ValueRange, is_float

# With fewer rows per possible key, or in total, sorting is faster than a histogram.
_MIN_ROWS_PER_HISTOGRAM_BIN, _MIN_HISTOGRAM_ROWS = 8, 1 << 16


class CpuBackend:
    name = "cpu"
    xp: Any = np
    sort_batch_elements = 1 << 24
    block_elements = BLOCK_SIZE

    gather = staticmethod(sorting.gather_values)
    compute_dense_ranks = staticmethod(sorting.compute_dense_ranks)
    sum_by_key = staticmethod(counts.sum_by_key)
    sum_squares = staticmethod(counts.sum_squares)
    count_label_pairs = staticmethod(counts.count_label_pairs)
    count_class_outcomes = staticmethod(counts.count_class_outcomes)
    count_binary_confusion = staticmethod(row_sums.count_binary_confusion)
    sum_losses = staticmethod(row_sums.sum_losses)
    compute_row_influences = staticmethod(compute_row_influences)
    map_parallel = staticmethod(parallel_map)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def from_foreign_array(self, value: Any, device_id: int) -> Array:
        if get_library_name(value) == "torch":
            return value.cpu()
        if hasattr(value, "__dlpack__"):
            return value  # NumPy requests a host copy through DLPack.
        import cupy  # CuPy is installed, since it identified this value's device.

        return cupy.asarray(value)

    def to_backend_array(self, array: Array) -> HostArray:
        return to_host(array)

    def to_output_array(self, array: Array) -> Array:
        return array

    def compute_value_ranges(self, *arrays: HostArray) -> list[ValueRange]:
        return list(map(compute_value_range, arrays))

    def reduce_rows(self, rows: ClassScoreRows, *, with_sums: bool = False) -> RowReductions:
        return CpuRowReductions(rows)

    def create_row_buffer(self) -> RowBuffer:
        return RowBuffer(np)

    def to_float64(self, values: HostArray) -> HostArray:
        return values.astype(np.float64, copy=False)

    def transpose(self, matrix: HostArray) -> HostArray:
        if matrix.strides[0] == matrix.itemsize:
            return matrix.T
        transposed = np.empty(matrix.shape[::-1], matrix.dtype)
        # Each block of rows stays in cache while its columns are read.
        row_blocks = split_into_blocks(len(matrix), max(64, BLOCK_SIZE // 2 // matrix.shape[1]))
        parallel_map(lambda rows: np.copyto(transposed[:, rows], matrix[rows].T), row_blocks)
        return transposed

    def concatenate(self, arrays: Sequence[HostArray]) -> HostArray:
        """Concatenate in parallel, since page faults dominate the time and threads share them."""
        starts = np.cumsum([0, *map(len, arrays)]).tolist()
        concatenated = np.empty((starts[-1], *arrays[0].shape[1:]), arrays[0].dtype)

        def copy_arrays(indices: slice) -> None:
            np.concatenate(
                arrays[indices], out=concatenated[starts[indices.start] : starts[indices.stop]]
            )

        parallel_map(
            copy_arrays,
            split_into_blocks(
                len(arrays), max(1, len(arrays) * 8 * BLOCK_SIZE // concatenated.size)
            ),
        )
        return concatenated

    def compute_inclusive_sum(self, weighted_counts: HostArray) -> HostArray:
        if len(weighted_counts) <= WEIGHTED_BLOCK_SIZE:
            return weighted_counts.cumsum()
        totals = np.empty_like(weighted_counts)
        slices = split_into_blocks(
            len(weighted_counts),
            WEIGHTED_BLOCK_SIZE if weighted_counts.dtype.kind == "f" else BLOCK_SIZE,
        )

        def scan_block(indices: slice) -> Any:
            return weighted_counts[indices].cumsum(out=totals[indices])[-1]

        def add_prefix(block_index: int) -> None:
            block = totals[slices[block_index]]
            block += block_prefixes[block_index - 1]

        block_prefixes: HostArray = np.cumsum(parallel_map(scan_block, slices))
        parallel_map(add_prefix, range(1, len(slices)))
        return totals

    def map_row_blocks(self, function: Callable[..., HostArray], *arrays: HostArray) -> HostArray:
        def apply_to_block(rows: slice) -> HostArray:
            return function(
                *(
                    self.to_float64(values[rows]) if is_float(values.dtype) else values[rows]
                    for values in arrays
                )
            )

        row_count = len(arrays[0])
        rows_per_block = max(1, BLOCK_SIZE // max(array.size // row_count for array in arrays))
        return np.concatenate(
            parallel_map(apply_to_block, split_into_blocks(row_count, rows_per_block))
        )

    def build_ranking(
        self, binary_scores: BinaryScores, *, return_indices: bool = False
    ) -> Ranking:
        row_count = len(binary_scores.scores)
        if row_count >= _MIN_HISTOGRAM_ROWS and not return_indices:
            layout = compute_key_layout(binary_scores.value_range, binary_scores.group_count)
            bin_count = count_possible_keys(binary_scores, layout)
            # Constant scores, whose maximum offset is 0, are faster to sort.
            is_faster = layout.max_offset and bin_count <= min(
                MAX_HISTOGRAM_BINS, row_count // _MIN_ROWS_PER_HISTOGRAM_BIN
            )
            if is_faster and has_no_zero_weights(binary_scores):
                histograms = sorting.count_keys(binary_scores, layout, bin_count)
                return HistogramRanking(
                    histograms, binary_scores.group_count, layout, self.to_backend_array
                )
        return CpuRanking(self, binary_scores, return_indices)
