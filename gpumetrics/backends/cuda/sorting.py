"""Sorts columns of keys on the device, by only the bits in use: an LSD radix sort, or CuPy's."""

from itertools import pairwise
from typing import NamedTuple

import cupy
import numpy as np

from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.cuda.launch import KernelSpecialization, get_multiprocessor_count
from gpumetrics.backends.cuda.structs import (
    ChunkGridStruct,
    RadixPassStruct,
    get_address,
    pack_struct,
)
from gpumetrics.backends.protocol import Array


class KeyColumns(NamedTuple):
    """Concatenated columns of equal length. A sort may overwrite `keys`, but never `values`."""

    keys: Array
    column_count: int
    values: Array | None = None  # 4 or 8 bytes per key, for a key-value sort

    @property
    def row_count(self) -> int:
        return len(self.keys) // self.column_count


def sort_key_columns(
    columns: KeyColumns, bit_count: int, *, return_indices: bool = False
) -> KeyColumns:
    """Return each column stably sorted by the low `bit_count` bits of its keys.

    With `return_indices`, its values are each key's original index in its column, as uint32.
    """
    keys, row_count = columns.keys, columns.row_count
    pass_count = -(-bit_count // tuning.DIGIT_BITS)
    is_keys_only = columns.values is None and not return_indices
    saturates_gpu = columns.column_count == 1 or row_count >= tuning.MIN_CUPY_SORT_ROWS
    if is_keys_only and saturates_gpu and pass_count >= tuning.CUPY_PASSES_PER_BYTE * keys.itemsize:
        for start in range(0, len(keys), row_count):
            keys[start : start + row_count].sort()
        return columns
    digit_bounds = [bit_count * index // pass_count for index in range(pass_count + 1)]
    return _run_radix_passes(columns, digit_bounds, return_indices)


def _run_radix_passes(
    source: KeyColumns, digit_bounds: list[int], return_indices: bool
) -> KeyColumns:
    """Return `source` sorted with one pass over the bits between each two `digit_bounds`."""
    kernels, chunks = _plan_radix_sort(source, return_indices)
    block_count = source.column_count * chunks.chunks_per_column
    group_count = source.column_count * -(-chunks.chunks_per_column // tuning.CHUNKS_PER_GROUP)
    radix = 1 << tuning.DIGIT_BITS
    chunk_counts = cupy.empty((block_count, radix), np.uint32)
    group_counts = cupy.zeros((len(digit_bounds) - 1, group_count, radix), np.uint32)
    spare = None
    for pass_index, (shift, end) in enumerate(pairwise(digit_bounds)):
        destination = spare or _allocate_like(source, return_indices)
        fields = RadixPassStruct(
            keys=get_address(source.keys),
            sorted_keys=get_address(destination.keys),
            values=get_address(source.values),
            sorted_values=get_address(destination.values),
            chunks=chunks,
            chunk_counts=get_address(chunk_counts),
            group_counts=get_address(group_counts) + pass_index * group_counts.strides[0],
            shift=shift,
            mask=(1 << (end - shift)) - 1,
        )
        argument = pack_struct(fields)
        kernels.launch("count_digits", block_count, argument)
        kernels.launch("scatter_keys", block_count, argument)
        # The first pass reads the caller's values, which must not become a destination.
        spare = source if pass_index else _allocate_like(destination, keys=source.keys)
        source = destination
    return source


def _plan_radix_sort(
    columns: KeyColumns, return_indices: bool
) -> tuple[KernelSpecialization, ChunkGridStruct]:
    """Return the kernels for `columns`, and chunks whose length is a multiple of the tile size."""
    key_size, row_count = columns.keys.itemsize, columns.row_count
    value_size = 4 if return_indices else 1 if columns.values is None else columns.values.itemsize
    item_size = key_size + (value_size if value_size > 1 else 0)
    keys_per_thread = min(tuning.MAX_KEYS_PER_THREAD, tuning.MAX_BYTES_PER_THREAD // item_size)
    tile_size = tuning.BLOCK_SIZE * keys_per_thread
    max_chunk_count = get_multiprocessor_count() * tuning.CHUNKS_PER_MULTIPROCESSOR
    max_chunks_per_column = max(1, max_chunk_count // columns.column_count)
    chunk_length = -(-row_count // (max_chunks_per_column * tile_size)) * tile_size
    return (
        KernelSpecialization("radix_sort.cu", key_size=key_size, value_size=value_size),
        ChunkGridStruct(row_count, chunk_length, chunks_per_column=-(-row_count // chunk_length)),
    )


def _allocate_like(
    columns: KeyColumns, return_indices: bool = False, keys: Array | None = None
) -> KeyColumns:
    """Return uninitialized buffers for a pass over `columns`, reusing `keys` if it is not None."""
    size, values = len(columns.keys), None
    if return_indices or columns.values is not None:
        values = cupy.empty(size, np.uint32 if columns.values is None else columns.values.dtype)
    if keys is None:
        keys = cupy.empty(size, columns.keys.dtype)
    return KeyColumns(keys, columns.column_count, values)
