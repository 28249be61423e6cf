"""The CUDA implementation of the `Backend` protocol, which documents each primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.cuda.launch import KernelSpecialization, compute_grid_size
from gpumetrics.backends.cuda.ranking import build_device_ranking
from gpumetrics.backends.cuda.reductions import (
    CudaRowBuffer,
    reduce_class_axis,
    reduce_value_ranges,
)
from gpumetrics.backends.cuda.session import CudaSession
from gpumetrics.backends.cuda.structs import (
    LabelPairsStruct,
    UnitInfluenceSums,
    describe_array,
    describe_weights,
    get_count_dtype,
    get_number_kind,
    get_ordered_bits_bias,
    get_resample_count,
    pack_binary_scores,
    pack_struct,
)
from gpumetrics.backends.protocol import (
    Array,
    BinaryScores,
    ClassScoreRows,
    HostArray,
    LabelPairs,
    LossRequest,
    LossTotals,
    Ranking,
    RowBuffer,
    RowGroups,
    RowReductions,
    RowSum,
    SamplingUnits,
    to_host,
)
from gpumetrics.backends.value_range import ValueRange, is_float, wrap_to_unsigned


class CudaBackend(CudaSession):
    name = "cuda"
    xp: Any = cupy
    sort_batch_elements = tuning.MAX_BATCH_ELEMENTS
    block_elements = tuning.MAP_BLOCK_ELEMENTS

    def compute_value_ranges(self, *arrays: Array) -> list[ValueRange]:
        return reduce_value_ranges(arrays)

    def reduce_rows(self, rows: ClassScoreRows, *, with_sums: bool = False) -> RowReductions:
        return reduce_class_axis(rows, with_sums)

    def create_row_buffer(self) -> RowBuffer:
        return CudaRowBuffer()

    def to_float64(self, values: Array) -> Array:
        if values.dtype.kind == "b":  # CuPy would convert a boolean byte of 255 to 255.0.
            values = values.view(np.uint8) != 0
        if not is_float(values.dtype) or values.itemsize == 8:
            return values.astype(np.float64, copy=False)
        flattened, doubles = values.reshape(-1), cupy.empty(values.shape, np.float64)
        KernelSpecialization("to_float64.cu", values.itemsize).launch(
            "convert_to_float64",
            compute_grid_size(len(flattened)),
            pack_struct(describe_array(flattened)),
            len(flattened),
            np.int32(get_number_kind(flattened.dtype)),
            doubles,
        )
        return doubles

    def transpose(self, matrix: Array) -> Array:
        return cupy.ascontiguousarray(matrix.T)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return cupy.concatenate(arrays)

    def gather(self, values: Array, indices: Array) -> Array:
        return values.take(indices)

    def compute_dense_ranks(self, values: Array, value_range: ValueRange) -> tuple[Array, Array]:
        # CuPy flushes float32 subnormals to zero.
        exact_values = self.to_float64(values) if is_float(values.dtype) else values
        # This synchronizes.
        _, first_indices, ranks = cupy.unique(exact_values, return_index=True, return_inverse=True)
        return values.take(first_indices), ranks.astype(np.uint32)

    def compute_inclusive_sum(self, weighted_counts: Array) -> Array:
        size = len(weighted_counts)
        if weighted_counts.dtype.kind != "f" or size == 1:
            return weighted_counts.cumsum()
        kernels, block_count = KernelSpecialization("prefix_sum.cu"), compute_grid_size(size)
        thread_sums = cupy.empty(-(-size // tuning.ITEMS_PER_THREAD), np.float64)
        prefix_sums = cupy.empty(size, np.float64)
        kernels.launch("sum_thread_items", block_count, weighted_counts, size, thread_sums)
        thread_prefixes = self.compute_inclusive_sum(thread_sums)
        kernels.launch(
            "scan_thread_items", block_count, weighted_counts, size, thread_prefixes, prefix_sums
        )
        return prefix_sums

    def sum_by_key(self, values: Array, codes: Array, length: int) -> Array:
        totals = cupy.zeros(length, np.float64)
        KernelSpecialization("sum_by_key.cu", values.itemsize).launch(
            "sum_by_key",
            compute_grid_size(len(codes)),
            pack_struct(describe_array(values)),
            codes,
            len(codes),
            np.uint32(length),
            totals,
        )
        return totals

    def sum_squares(
        self, vectors: Sequence[Array], origins: Sequence[Array | None], groups: RowGroups | None
    ) -> HostArray:
        group_count, codes = (1, None) if groups is None else (len(groups.sizes), groups.codes)
        totals = cupy.zeros((len(vectors), group_count), np.float64)
        for index, (vector, origin) in enumerate(zip(vectors, origins, strict=True)):
            KernelSpecialization("sum_by_key.cu", vector.itemsize).launch(
                "sum_squares_by_key",
                compute_grid_size(len(vector)),
                pack_struct(describe_array(vector)),
                pack_struct(describe_array(origin)),
                codes,
                len(vector),
                np.uint32(group_count),
                totals[index],
            )
        return to_host(totals)

    def count_label_pairs(self, pairs: LabelPairs) -> Array | None:
        class_count = len(pairs.classes)
        counts = _count_labels("count_confusion_matrix", pairs, class_count**2)
        # Either the copy or the read of the flag synchronizes, but not both.
        if class_count**2 <= tuning.MAX_HOST_MATRIX_ELEMENTS:
            counts = counts.get()
        return None if counts[-1] else counts[:-1].reshape(class_count, class_count)

    def count_class_outcomes(
        self, pairs: LabelPairs, resamples: Resamples | None = None
    ) -> HostArray:
        class_count = len(pairs.classes)
        device_counts = _count_labels("count_class_outcomes", pairs, 3 * class_count, resamples)
        counts = to_host(device_counts)[:-1].reshape(-1, 3, class_count)
        return counts[0] if resamples is None else counts.transpose(1, 0, 2)

    def count_binary_confusion(
        self, binary_scores: BinaryScores, threshold: int, resamples: Resamples | None = None
    ) -> HostArray:
        dtype = binary_scores.scores.dtype
        weighted = binary_scores.weights is not None or resamples is not None
        block_count, shape = _plan_segment_grid(binary_scores, resamples)
        counts = cupy.zeros((*shape, 2, 2), get_count_dtype(weighted=weighted))
        KernelSpecialization("binary_confusion.cu", dtype.itemsize, weighted=weighted).launch(
            "count_binary_confusion",
            block_count,
            pack_binary_scores(binary_scores, resamples),
            np.uint64(threshold + get_ordered_bits_bias(dtype)),
            counts,
        )
        return to_host(counts if weighted else counts.view(np.int64))

    def sum_losses(
        self, binary_scores: BinaryScores, request: LossRequest, resamples: Resamples | None = None
    ) -> LossTotals:
        # The kernel is memory-bound, so it also computes the sums that are not requested.
        epsilon = request.epsilon or np.finfo(float).eps
        if not is_float(binary_scores.scores.dtype):
            binary_scores = binary_scores._replace(scores=self.to_float64(binary_scores.scores))
        block_count, shape = _plan_segment_grid(binary_scores, resamples)
        sums = cupy.zeros((*shape, 3 + 3 * request.bin_count), np.float64)
        KernelSpecialization("losses.cu", binary_scores.scores.itemsize).launch(
            "sum_losses",
            block_count,
            pack_binary_scores(binary_scores, resamples),
            np.float64(epsilon),
            np.int32(request.bin_count),
            sums,
        )
        return LossTotals.from_packed_sums(to_host(sums))

    def compute_row_influences(
        self,
        binary_scores: BinaryScores,
        threshold: int,
        epsilon: float,
        gradients: HostArray,
        units: SamplingUnits,
    ) -> Array:
        unit_sums, dtype = UnitInfluenceSums(gradients, units), binary_scores.scores.dtype
        KernelSpecialization("row_influences.cu", dtype.itemsize).launch(
            "sum_row_influences",
            compute_grid_size(*binary_scores.scores.shape),
            pack_binary_scores(binary_scores),
            np.uint64(threshold + get_ordered_bits_bias(dtype)),
            np.float64(epsilon * gradients[..., RowSum.LOG_LOSS].any()),
            unit_sums.argument,
        )
        return unit_sums.totals.T

    def map_parallel[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        return [function(item) for item in items]

    def map_row_blocks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        row_count = len(arrays[0])
        max_row_size = max(array.size // row_count for array in arrays)
        rows_per_block = max(1, tuning.MAP_BLOCK_ELEMENTS // max_row_size)
        chunks = []
        for start in range(0, row_count, rows_per_block):
            views = (array[start : start + rows_per_block] for array in arrays)
            converted = (self.to_float64(view) if is_float(view.dtype) else view for view in views)
            chunks.append(function(*converted))
        return cupy.concatenate(chunks) if len(chunks) > 1 else chunks[0]

    def build_ranking(
        self, binary_scores: BinaryScores, *, return_indices: bool = False
    ) -> Ranking:
        return build_device_ranking(self, binary_scores, return_indices)


def _plan_segment_grid(
    binary_scores: BinaryScores, resamples: Resamples | None
) -> tuple[int, tuple[int, int]]:
    """Return the block count, and the shape of a result over the segments."""
    row_count, column_count = binary_scores.scores.shape
    resample_count = get_resample_count(resamples)
    block_count = compute_grid_size(row_count, column_count * resample_count)
    return block_count, (column_count, resample_count * binary_scores.group_count)


def _count_labels(
    kernel_name: str, pairs: LabelPairs, bin_count: int, resamples: Resamples | None = None
) -> Array:
    """Return `bin_count` counts per resample, then a flag for any label outside the classes."""
    weighted = pairs.weights is not None or resamples is not None
    row_count, resample_count = len(pairs.true_labels), get_resample_count(resamples)
    totals = cupy.zeros(resample_count * bin_count + 1, get_count_dtype(weighted=weighted))
    fields = LabelPairsStruct(
        true_labels=describe_array(pairs.true_labels),
        predicted_labels=describe_array(pairs.predicted_labels),
        weights=describe_weights(pairs.weights, resamples),
        row_count=row_count,
        first_label=wrap_to_unsigned(pairs.classes.start, pairs.true_labels.dtype),
        class_count=len(pairs.classes),
    )
    KernelSpecialization("confusion.cu", pairs.true_labels.itemsize, weighted=weighted).launch(
        kernel_name, compute_grid_size(row_count, resample_count), pack_struct(fields), totals
    )
    return totals if weighted else totals.view(np.int64)
