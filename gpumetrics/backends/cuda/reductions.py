"""Reductions on the device: the value range of arrays, and each row's reductions over classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.cuda.launch import (
    KernelSpecialization,
    compute_grid_size,
    get_multiprocessor_count,
)
from gpumetrics.backends.cuda.structs import (
    NULL_ARRAY,
    WORD_BYTES,
    ClassScoresStruct,
    RangeInputStruct,
    StridedArrayStruct,
    describe_array,
    get_number_kind,
    get_ordered_bits_bias,
    pack_struct,
)
from gpumetrics.backends.protocol import Array, ClassScoreRows, RowBuffer
from gpumetrics.backends.value_range import ValueRange, get_sign_mask, is_float, wrap_to_unsigned

_RANGE_FIELD_COUNT = 5  # of `RangeField` in value_range.cu
_ARRAYS_PER_LAUNCH = 3
_RANGE_KERNELS = KernelSpecialization("value_range.cu")
_EMPTY_RANGE_INPUT = pack_struct(RangeInputStruct(NULL_ARRAY))
_NO_SUMS, _SUM_SCORES, _SUM_EXPONENTIALS = range(3)  # `SumMode` in row_reductions.cu


def reduce_value_ranges(arrays: Sequence[Array]) -> list[ValueRange]:
    """Return the value range of each array, with one synchronization for all of them."""
    if not arrays:
        return []
    maxima = cupy.zeros((len(arrays), _RANGE_FIELD_COUNT), np.uint64)
    row_major = [array.T if array.flags.f_contiguous else array for array in arrays]
    _launch_range_kernel(row_major, [0] * len(arrays), maxima)
    return [
        _decode_value_range(array.dtype, *fields)
        for array, fields in zip(arrays, maxima.get().tolist(), strict=True)
    ]


class CudaRowBuffer(RowBuffer):
    """Copies all arrays of a batch in one launch of the range kernel, and ignores the ranges."""

    def __init__(self) -> None:
        super().__init__(cupy)
        self._maxima = cupy.zeros((_ARRAYS_PER_LAUNCH, _RANGE_FIELD_COUNT), np.uint64)

    def _copy_batch(self, batch: tuple[Array, ...]) -> None:
        sources = [array if array.ndim == 1 else cupy.ascontiguousarray(array) for array in batch]
        destinations = [
            array.data.ptr + self.row_count * array.strides[0] for array in self._arrays
        ]
        _launch_range_kernel(sources, destinations, self._maxima)


def _launch_range_kernel(
    arrays: Sequence[Array], destinations: Sequence[int], maxima: Array
) -> None:
    """Reduce each array into its row of `maxima`, and copy it to its destination, unless 0."""
    arguments, block_counts = [], []
    for index, (array, destination) in enumerate(zip(arrays, destinations, strict=True)):
        if array.flags.c_contiguous:
            row_count, column_count = array.size, 1
            values = StridedArrayStruct(array.data.ptr, array.itemsize, 0)
        else:
            row_count, column_count = len(array), array.size // len(array)
            values = describe_array(array)
        block_counts.append(compute_grid_size(row_count, column_count))
        fields = RangeInputStruct(
            values=values,
            row_count=row_count,
            column_count=column_count,
            item_bytes=array.itemsize,
            kind=get_number_kind(array.dtype),
            copy_destination=destination,
            maxima=maxima.data.ptr + index * _RANGE_FIELD_COUNT * WORD_BYTES,
            block_count=block_counts[-1],
        )
        arguments.append(pack_struct(fields))
    arguments += [_EMPTY_RANGE_INPUT] * (-len(arrays) % _ARRAYS_PER_LAUNCH)
    for start in range(0, len(arrays), _ARRAYS_PER_LAUNCH):
        batch = slice(start, start + _ARRAYS_PER_LAUNCH)
        _RANGE_KERNELS.launch("reduce_value_ranges", sum(block_counts[batch]), *arguments[batch])


def _decode_value_range(
    dtype: np.dtype[Any],
    maximum: int,
    inverted_minimum: int,
    negated_min_magnitude: int,
    has_fraction: int,
    negated_lowest_bit: int,
) -> ValueRange:
    """Return the range that the values of each `RangeField` in value_range.cu encode."""
    modulus, bias = 2**64 if dtype.itemsize == 8 else 2**32, get_ordered_bits_bias(dtype)
    min_bits, max_bits = modulus - 1 - inverted_minimum - bias, maximum - bias
    if not is_float(dtype):
        return ValueRange(dtype, min_bits, max_bits)
    step = -negated_lowest_bit % modulus or get_sign_mask(dtype)
    min_magnitude = -negated_min_magnitude % modulus
    return ValueRange(dtype, min_bits, max_bits, min_magnitude, not has_fraction, step)


class CudaRowReductions(NamedTuple):
    """The outputs of the `reduce_rows` kernel, in its order. See `RowReductions`."""

    true_class: Array
    top_class: Array
    classes_ahead: Array
    true_score: Array
    top_score: Array
    lowest_score: Array
    score_sum: Array = None
    sum_of_squares: Array = None
    top_score_propagates_nan: bool = False


def reduce_class_axis(rows: ClassScoreRows, with_sums: bool) -> CudaRowReductions:
    """Return the reductions of each row's scores, from one launch that reads them in place."""
    scores, labels, ignored_label = rows.scores, rows.true_labels, rows.ignored_label
    outer_size, class_count, inner_size = scores.shape
    outer_stride, class_stride, inner_stride = scores.strides
    row_count, lanes_per_row = outer_size * inner_size, _select_lanes_per_row(scores)
    integers = cupy.empty((3, row_count), np.int32)
    doubles = cupy.empty((5 if with_sums else 3, row_count), np.float64)
    # Without labels, the kernel reads none of the label fields.
    label_dtype = scores.dtype if labels is None else labels.dtype
    label_range = _get_integer_range(label_dtype)
    sum_mode = _SUM_EXPONENTIALS if rows.are_logits else _SUM_SCORES
    fields = ClassScoresStruct(
        scores=StridedArrayStruct(scores.data.ptr, outer_stride, inner_stride),
        labels=NULL_ARRAY
        if labels is None
        else StridedArrayStruct(labels.data.ptr, *labels.strides),
        class_stride=class_stride,
        row_count=row_count,
        inner_size=inner_size,
        class_count=class_count,
        kind=get_number_kind(scores.dtype),
        label_bytes=label_dtype.itemsize,
        label_limit=min(class_count, label_range.stop),
        has_ignored_label=ignored_label is not None and ignored_label in label_range,
        ignored_label=wrap_to_unsigned(ignored_label or 0, label_dtype),
        prefer_last_on_tie=rows.prefer_last_on_tie,
        sum_mode=sum_mode if with_sums else _NO_SUMS,
        lanes_per_row=lanes_per_row,
    )
    block_count = -(-row_count * lanes_per_row // tuning.BLOCK_SIZE)
    KernelSpecialization("row_reductions.cu", scores.itemsize).launch(
        "reduce_rows", block_count, pack_struct(fields), integers, doubles
    )
    return CudaRowReductions(
        *(results[index] for results in (integers, doubles) for index in range(len(results)))
    )


def _select_lanes_per_row(scores: Array) -> int:
    """Return the number of threads that share a row, so that their loads coalesce."""
    outer_size, class_count, inner_size = scores.shape
    row_stride = scores.strides[2 if inner_size > 1 else 0]
    saturating_row_count = get_multiprocessor_count() * tuning.ROWS_PER_MULTIPROCESSOR
    saturates_gpu = outer_size * inner_size >= saturating_row_count
    if saturates_gpu and abs(row_stride) < abs(scores.strides[1]):
        return 1
    classes_per_lane = tuning.ITEMS_PER_THREAD * (tuning.LOADS_PER_LANE if saturates_gpu else 1)
    lane_count = int(class_count // classes_per_lane)
    return min(1 << max(lane_count.bit_length() - 1, 0), tuning.WARP_SIZE)


def _get_integer_range(dtype: np.dtype[Any]) -> range:
    """Return the integers that `dtype` can represent."""
    half_size = get_sign_mask(dtype)
    return range(-half_size, half_size) if dtype.kind == "i" else range(2 * half_size)
