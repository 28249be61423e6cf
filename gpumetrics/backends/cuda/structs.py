"""The kernels' structs on the host, and the conversion of the backend's data to them.

`NameStruct` mirrors the CUDA struct `Name`, with the same fields in the same order. Each field is
64 bits wide or is a nested struct, so there is no padding. tests/backends/test_compile.py checks
each offset, size and signedness against the compiler's.
"""

import functools
import struct
from typing import Any, NamedTuple, get_type_hints

import cupy
import numpy as np

from gpumetrics.backends.bootstrap import Resamples, get_poisson_table
from gpumetrics.backends.protocol import Array, BinaryScores, HostArray, SamplingUnits
from gpumetrics.backends.sort_keys import KeyLayout
from gpumetrics.backends.value_range import get_sign_mask, wrap_to_unsigned

# A field of type `int` is an i64.
type U64 = int
type Address = int  # a device pointer, or 0 for null; it does not keep its array alive

WORD_BYTES = 8


class StridedArrayStruct(NamedTuple):
    data: Address
    row_stride: int
    column_stride: int


class ChunkGridStruct(NamedTuple):
    row_count: int
    chunk_length: int
    chunks_per_column: int


class WeightsStruct(NamedTuple):
    sample_weights: StridedArrayStruct
    poisson_table: Address = 0
    unit_codes: Address = 0
    salt: U64 = 0
    first_resample: int = 0
    resample_count: int = 1


class BinaryScoresStruct(NamedTuple):
    scores: StridedArrayStruct
    labels: StridedArrayStruct
    weights: WeightsStruct
    group_codes: Address
    row_count: int
    column_count: int
    group_count: int
    score_kind: int
    label_bytes: int
    positive_label: U64
    positive_label_step: U64


class LabelPairsStruct(NamedTuple):
    true_labels: StridedArrayStruct
    predicted_labels: StridedArrayStruct
    weights: WeightsStruct
    row_count: int
    first_label: U64
    class_count: U64


class ClassScoresStruct(NamedTuple):
    scores: StridedArrayStruct
    labels: StridedArrayStruct
    class_stride: int
    row_count: int
    inner_size: int
    class_count: int
    kind: int
    label_bytes: int
    label_limit: U64
    has_ignored_label: int
    ignored_label: U64
    prefer_last_on_tie: int
    sum_mode: int
    lanes_per_row: int


class RangeInputStruct(NamedTuple):
    values: StridedArrayStruct
    row_count: int = 0
    column_count: int = 0
    item_bytes: int = 0
    kind: int = 0
    copy_destination: Address = 0
    maxima: Address = 0
    block_count: int = 0


class KeyLayoutStruct(NamedTuple):
    max_ordered_bits: U64
    zero_gap: U64
    unused_bit_count: int
    score_bit_count: int
    column_step: int


class RadixPassStruct(NamedTuple):
    keys: Address
    sorted_keys: Address
    values: Address
    sorted_values: Address
    chunks: ChunkGridStruct
    chunk_counts: Address
    group_counts: Address
    shift: int
    mask: U64


class SortedKeysStruct(NamedTuple):
    keys: Address
    weights: WeightsStruct
    offsets: Address
    segment_length: int
    segments_per_resample: int
    tiles_per_resample: int
    tile_bits: int


class SamplingUnitsStruct(NamedTuple):
    codes: Address
    leverage_corrections: Address
    unit_count: int
    metric_count: int
    gradients: Address
    totals: Address


class CurveSamplesStruct(NamedTuple):
    points: Address
    step_count: int


# The kernels write arrays of the following structs. On the host, each field is an array with the
# uint64 bit patterns of that field.


class ScanStateStruct(NamedTuple):
    positives: HostArray
    negatives: HostArray
    open_positives: HostArray
    open_negatives: HostArray
    tie_count: HostArray


class RankingSumsStruct(NamedTuple):
    positives: HostArray
    negatives: HostArray
    twice_u_statistic: HostArray
    precision_sum: HostArray
    break_even_tp: HostArray
    ks_numerator: HostArray


class OperatingPointStruct(NamedTuple):
    tp: HostArray
    fp: HostArray
    positives: HostArray
    negatives: HostArray
    key: HostArray
    objective: HostArray


# The size of `ScoreInfluence`, which only the kernels read.
SCORE_INFLUENCE_WORD_COUNT = 4

NULL_ARRAY = StridedArrayStruct(data=0, row_stride=0, column_stride=0)
_UNIT_WEIGHTS = WeightsStruct(NULL_ARRAY)
_NUMBER_KINDS = {"b": 0, "u": 0, "i": 1, "f": 2, "V": 3}


class StructLayout(NamedTuple):
    """The memory layout of a struct, with nested structs flattened to 64-bit words."""

    packer: struct.Struct
    dtype: np.dtype[np.void]
    field_offsets: tuple[int, ...]  # in bytes, of each top-level field
    nested_indices: tuple[int, ...]  # the word index of each nested struct, in preorder


@functools.cache
def compute_struct_layout(struct_type: type) -> StructLayout:
    """Return the layout that the annotations of `struct_type` define."""
    word_formats, field_offsets, nested_indices = "", [], []
    for field_type in get_type_hints(struct_type).values():
        word_index = len(word_formats)
        field_offsets.append(word_index * WORD_BYTES)
        if isinstance(field_type, type) and issubclass(field_type, tuple):
            nested = compute_struct_layout(field_type)
            nested_indices += [word_index + index for index in (0, *nested.nested_indices)]
            word_formats += nested.packer.format
        else:
            word_formats += "q" if field_type is int else "Q"
    # CuPy reads only the bytes, and a flat dtype is the cheapest to pass.
    dtype = np.dtype([("words", np.uint64, len(word_formats))])
    return StructLayout(
        struct.Struct(word_formats), dtype, tuple(field_offsets), tuple(nested_indices)
    )


def pack_struct(fields: tuple[Any, ...]) -> HostArray:
    """Return a struct of this module as a kernel argument, which CuPy passes by value."""
    packer, dtype, _, nested_indices = compute_struct_layout(type(fields))
    words = list(fields)
    for index in nested_indices:
        words[index : index + 1] = words[index]
    return np.frombuffer(packer.pack(*words), dtype)


def allocate_structs(struct_type: type, count: int) -> Array:
    """Return uninitialized device memory for `count` structs, as uint64 of shape (count, words)."""
    word_count = compute_struct_layout(struct_type).packer.size // WORD_BYTES
    return cupy.empty((count, word_count), np.uint64)


def get_address(array: Array | None) -> Address:
    return 0 if array is None else int(array.data.ptr)


def get_number_kind(dtype: np.dtype[Any]) -> int:
    """Return the `NumberKind` in float_bits.cuh."""
    return _NUMBER_KINDS[dtype.kind]


def get_ordered_bits_bias(dtype: np.dtype[Any]) -> int:
    """Return the offset from the host's signed ordered bits to the kernels' unsigned ones."""
    return 0 if dtype.kind in "bu" else get_sign_mask(dtype)


def get_count_dtype(*, weighted: bool) -> type[np.generic]:
    """Return the dtype of `CountT`."""
    return np.float64 if weighted else np.uint64


def get_resample_count(resamples: Resamples | None) -> int:
    return 1 if resamples is None else len(resamples.indices)


def describe_array(array: Array | None) -> StridedArrayStruct:
    """Return the address and strides of a 1-D or 2-D array. A single column is broadcast."""
    if array is None:
        return NULL_ARRAY
    strides = array.strides
    column_stride = strides[1] if array.size > len(array) else 0
    return StridedArrayStruct(array.data.ptr, strides[0], column_stride)


def describe_weights(weights: Array | None, resamples: Resamples | None) -> WeightsStruct:
    if resamples is None:
        return _UNIT_WEIGHTS if weights is None else WeightsStruct(describe_array(weights))
    return WeightsStruct(
        sample_weights=describe_array(weights),
        poisson_table=_upload_poisson_table(cupy.cuda.runtime.getDevice()).data.ptr,
        unit_codes=get_address(resamples.clusters),
        salt=resamples.salt,
        first_resample=resamples.indices.start,
        resample_count=len(resamples.indices),
    )


@functools.cache
def _upload_poisson_table(device_id: int) -> Array:
    """Return the table on the current device. `device_id` is only the cache key."""
    return cupy.asarray(get_poisson_table())


def pack_binary_scores(
    binary_scores: BinaryScores, resamples: Resamples | None = None
) -> HostArray:
    scores, labels, groups = binary_scores.scores, binary_scores.labels, binary_scores.groups
    row_count, column_count = scores.shape
    fields = BinaryScoresStruct(
        scores=describe_array(scores),
        labels=describe_array(labels),
        weights=describe_weights(binary_scores.weights, resamples),
        group_codes=get_address(groups and groups.codes),
        row_count=row_count,
        column_count=column_count,
        group_count=binary_scores.group_count,
        score_kind=get_number_kind(scores.dtype),
        label_bytes=labels.itemsize,
        positive_label=wrap_to_unsigned(binary_scores.positive_label, labels.dtype),
        positive_label_step=binary_scores.one_vs_rest,
    )
    return pack_struct(fields)


def pack_key_layout(layout: KeyLayout, column_step: int) -> HostArray:
    fields = KeyLayoutStruct(
        max_ordered_bits=layout.max_bits + get_ordered_bits_bias(layout.value_range.dtype),
        zero_gap=layout.zero_gap,
        unused_bit_count=layout.unused_bit_count,
        score_bit_count=layout.score_bit_count,
        column_step=column_step,
    )
    return pack_struct(fields)


class UnitInfluenceSums:
    """A packed `SamplingUnitsStruct`, and the device arrays that it points to."""

    def __init__(self, gradients: HostArray, units: SamplingUnits) -> None:
        metric_count = len(gradients)
        units.validate_metric_count(metric_count)
        by_segment = np.ascontiguousarray(gradients.transpose(1, 2, 3, 0, 4), np.float64)
        self._gradients = cupy.asarray(by_segment)
        self.totals = cupy.zeros((units.size, metric_count), np.float64)
        fields = SamplingUnitsStruct(
            codes=get_address(units.codes),
            leverage_corrections=get_address(units.leverage_corrections),
            unit_count=units.size,
            metric_count=metric_count,
            gradients=get_address(self._gradients),
            totals=get_address(self.totals),
        )
        self.argument = pack_struct(fields)
