"""The buffers of an `Evaluator`, which hold batches until they are validated or reduced."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.interop import get_library_name, get_supported_dtype_name
from gpumetrics.backends.protocol import Array, Backend, HostArray, RowBuffer, RowGroups, to_host
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch, concatenate_batches
from gpumetrics.inputs.columns import Column
from gpumetrics.inputs.conversion import is_bfloat16, to_array
from gpumetrics.inputs.grouping import GroupKeys
from gpumetrics.inputs.logits import LogitSummary
from gpumetrics.inputs.summary import TaskOptions
from gpumetrics.inputs.targets import RawInputs, broadcast_to_rows, summarize_logits

# Above this size, `update` validates and reduces the pending batches before it adds another.
MAX_PENDING_BYTES = 1 << 30
# The buffer's capacity in elements is this multiple of the distinct scores, within the limits.
ELEMENTS_PER_SCORE = 64
MIN_CAPACITY, MAX_CAPACITY, MAX_QUANTIZED_CAPACITY = 1 << 18, 1 << 24, 1 << 20
# Before the first reduction, the buffer may grow to this size if nearly all scores are distinct.
MAX_INITIAL_BYTES, _HIGH_DISTINCT_FRACTION = 1 << 28, 0.95
# On a GPU, it holds one element per this many free bytes, which leaves most memory for training.
DEVICE_BYTES_PER_ELEMENT, MAX_DEVICE_CAPACITY = 128, 1 << 29
# A fixed cost per batch, which bounds the number of tiny batches.
_BATCH_OVERHEAD_ELEMENTS = 256


class SharedList[Item]:
    """An immutable list with amortized O(1) append.

    Each instance is a prefix of a backing list, which it shares with the instances derived from it.
    """

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._shared = list(items)
        self._length = len(self._shared)

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[type[Self], tuple[list[Item]]]:
        """Pickle a snapshot, since another thread may append to the shared list."""
        return type(self), (self.items,)

    @property
    def items(self) -> list[Item]:
        return self._shared[: self._length]

    def with_items(self, *items: Item) -> "SharedList[Item]":
        """Return this list followed by `items`. No existing instance changes."""
        # Copy if a sibling has extended the backing list. An empty list may be a shared default.
        if not self._length or len(self._shared) > self._length:
            return SharedList([*self.items, *items])
        self._shared += items
        extended: SharedList[Item] = SharedList()
        extended._shared, extended._length = self._shared, len(self._shared)
        return extended


class QueryBatch(NamedTuple):
    """One batch in host memory, for metrics over queries. A query may span batches."""

    y_true: HostArray
    y_score: HostArray
    weights: HostArray
    # The queries are dictionary-encoded: the distinct IDs, and each row's index into them.
    query_ids: HostArray
    query_codes: HostArray

    @classmethod
    def from_batch(cls, batch: Batch, queries: tuple[GroupKeys, RowGroups]) -> Self:
        keys, groups = queries
        row_count = len(groups.codes)
        weights = (
            np.broadcast_to(True, row_count)
            if batch.weights is None
            else _get_host_values(batch.weights)
        )
        labels = _get_host_values(batch.grades or batch.true_labels)
        return cls(
            labels, _get_host_values(batch.scores), weights, keys.keys, to_host(groups.codes)
        )


def _get_host_values(column: Column) -> HostArray:
    # A threshold is rounded to the scores' own type, so bfloat16 is not widened.
    values = np.array(
        to_host(column.values if is_bfloat16(column.dtype) else column.to_native_dtype())
    )
    return values if column.dictionary is None else column.dictionary[values]


def concatenate_query_batches(
    batches: Sequence[QueryBatch],
) -> tuple[HostArray, HostArray, HostArray | None, HostArray]:
    """Return the labels, the scores, the weights and the query index of all rows."""
    y_true, y_score, weights, ids, codes = zip(*batches, strict=True)
    if len({array.dtype.kind in "biuf" for array in ids}) > 1:
        raise InputError(
            "mixed_query_types",
            "The queries of some batches are numbers, and those of others are not. "
            "Pass queries of one type in every batch.",
        )
    if {array.dtype.kind for array in ids} >= {"i", "u"}:  # NumPy would promote them to float64.
        ids = tuple(array.astype(object) for array in ids)
    global_indices = np.unique(np.concatenate(ids), return_inverse=True)[1]
    offsets = np.cumsum([0, *map(len, ids)])
    queries = [
        global_indices[offset:].take(array) for offset, array in zip(offsets, codes, strict=False)
    ]
    all_weights = None if all(array.dtype == bool for array in weights) else np.concatenate(weights)
    return np.concatenate(y_true), np.concatenate(y_score), all_weights, np.concatenate(queries)


def can_defer(inputs: RawInputs) -> bool:
    """Return whether these are arrays of supported dtypes that can be joined along axis 0."""
    values = [value for value in inputs[:3] if value is not None]
    are_arrays = all(
        (type(value) is np.ndarray or get_library_name(value) in ("torch", "cupy"))
        and get_supported_dtype_name(value.dtype) is not None
        for value in values
    )
    return (
        are_arrays
        and len({tuple(value.shape[:1]) for value in values}) == 1
        and all(len(value.shape) and math.prod(value.shape) for value in values)
    )


class PendingBatches(NamedTuple):
    """Consecutive unvalidated batches with the same device, dtypes and trailing shapes."""

    backend: Backend
    signature: Hashable
    batch_indices: list[int]
    row_ends: list[int]
    buffer: RowBuffer | None  # for the raw arrays
    logit_summaries: list[tuple[LogitSummary, Array | None]]  # with weights, if `buffer` is None

    def concatenate_inputs(self) -> RawInputs:
        if self.buffer is not None:
            return _to_raw_inputs([array[: self.row_ends[-1]] for array in self.buffer.arrays])
        summaries, weights = zip(*self.logit_summaries, strict=True)
        all_weights = None if weights[0] is None else self.backend.concatenate(weights)
        return RawInputs(None, LogitSummary.from_chunks(self.backend, summaries), all_weights)

    def iterate_batches(self) -> Iterator[tuple[int, RawInputs]]:
        """Yield the index and the inputs of each batch."""
        for position, batch_index in enumerate(self.batch_indices):
            if self.buffer is None:
                yield batch_index, RawInputs(None, *self.logit_summaries[position])
            else:
                rows = slice(
                    self.row_ends[position - 1] if position else 0, self.row_ends[position]
                )
                yield batch_index, _to_raw_inputs([array[rows] for array in self.buffer.arrays])


def _to_raw_inputs(arrays: list[Array]) -> RawInputs:
    return RawInputs(arrays[0], arrays[1], arrays[2] if arrays[2:] else None)


class PendingQueue:
    """The batches whose validation is deferred, so that adding one never waits for the GPU."""

    def __init__(self) -> None:
        self.entries: list[PendingBatches] = []
        self.byte_count = 0

    def append_batch(
        self, backend: Backend, inputs: RawInputs, options: TaskOptions, batch_index: int
    ) -> None:
        """Append a copy of `inputs`, or only the summary of its logits where that suffices."""
        names = "y_true", inputs.name, "sample_weight"
        arrays = [
            backend.to_backend_array(to_array(value, name, backend))
            for value, name in zip(inputs, names, strict=False)
            if value is not None
        ]
        device_id: Any = None if backend.xp is np else arrays[1].device.id
        if (summary := summarize_logits(backend, _to_raw_inputs(arrays), options)) is None:
            signature: Hashable = device_id, *((value.dtype, value.shape[1:]) for value in arrays)
            entry = self._get_open_entry(backend, signature, is_digest=False)
            assert entry.buffer is not None
            entry.buffer.append(*arrays)
            row_end, self.byte_count = (
                entry.buffer.row_count,
                self.byte_count + sum(value.nbytes for value in arrays),
            )
        else:
            weights = None
            if inputs.weights is not None:
                weights = broadcast_to_rows(backend.xp, arrays[2], arrays[0].shape, names[2]).copy()
            entry = self._get_open_entry(
                backend, (device_id, summary.class_count, len(arrays)), is_digest=True
            )
            entry.logit_summaries.append((summary, weights))
            row_end, self.byte_count = 0, self.byte_count + 64 * len(summary)
        entry.row_ends.append(row_end)
        entry.batch_indices.append(batch_index)

    def _get_open_entry(
        self, backend: Backend, signature: Hashable, *, is_digest: bool
    ) -> PendingBatches:
        """Return the last entry if it has `signature`, or else append and return a new one."""
        if not self.entries or self.entries[-1].signature != signature:
            buffer = None if is_digest else backend.create_row_buffer()
            self.entries.append(PendingBatches(backend, signature, [], [], buffer, []))
        return self.entries[-1]


class BatchBuffer(NamedTuple):
    """An immutable buffer of validated batches, which stay on their device to share one sort."""

    capacity: int
    batch_list: SharedList[Batch] = SharedList()
    element_count: int = 0

    @classmethod
    def create_empty(cls) -> "BatchBuffer":
        return cls(MIN_CAPACITY)

    def drop_batches(self) -> "BatchBuffer":
        return BatchBuffer(self.capacity)

    @property
    def batches(self) -> list[Batch]:
        return self.batch_list.items

    @property
    def is_full(self) -> bool:
        return self.element_count >= self.capacity

    def group_compatible_batches(self) -> list[list[Batch]]:
        """Return the batches in lists that can each be concatenated."""
        batches_by_signature: dict[Hashable, list[Batch]] = {}
        for batch in self.batches:
            batches_by_signature.setdefault(batch.concatenation_key, []).append(batch)
        return list(batches_by_signature.values())

    def with_batch(self, batch: Batch) -> "BatchBuffer":
        element_count = self.element_count + batch.element_count + _BATCH_OVERHEAD_ELEMENTS
        return BatchBuffer(self.capacity, self.batch_list.with_items(batch), element_count)

    def adjust_capacity(
        self, stored_score_count: int, *, needs_ranking: bool, is_quantized: bool
    ) -> "BatchBuffer":
        """Return the buffer with a capacity that grows with the number of distinct scores.

        While nearly every score is new, a reduction saves no memory.
        """
        max_capacity, distinct_count = (
            MAX_QUANTIZED_CAPACITY if is_quantized else MAX_CAPACITY,
            stored_score_count,
        )
        if (
            needs_ranking
            and not is_quantized
            and (device_capacity := self._get_device_capacity()) > self.capacity
        ):
            return self._replace(capacity=device_capacity)
        if needs_ranking and not stored_score_count and self.capacity == MIN_CAPACITY:
            distinct_fraction, item_bytes = self._estimate_distinct_fraction()
            if distinct_fraction >= _HIGH_DISTINCT_FRACTION and not is_quantized:
                return self._replace(capacity=MAX_INITIAL_BYTES // max(item_bytes, 4))
            distinct_count = int(distinct_fraction * MIN_CAPACITY)
        elif not stored_score_count:
            return self
        return self._replace(
            capacity=min(max(ELEMENTS_PER_SCORE * distinct_count, MIN_CAPACITY), max_capacity)
        )

    def _get_device_capacity(self) -> int:
        """Return the capacity that free GPU memory allows, or 0 on the CPU.

        A large buffer pays off, since merging on the host is far slower than sorting on the GPU.
        """
        backend: Any = self.batches[0].backend
        if backend.xp is np:
            return 0
        with backend:
            return min(int(backend.free_bytes()) // DEVICE_BYTES_PER_ELEMENT, MAX_DEVICE_CAPACITY)

    def move_to_host(self) -> "BatchBuffer":
        return self._replace(
            batch_list=SharedList(batch.to_backend(CpuBackend()) for batch in self.batches)
        )

    def concatenate_batches(self, max_rows: int) -> Iterator[Batch]:
        """Yield concatenations of compatible batches, of up to about `max_rows` rows each."""
        for batches in self.group_compatible_batches():
            start = row_count = 0
            for end, batch in enumerate(batches, start=1):
                row_count += len(batch.true_labels.values)
                if row_count >= max_rows or end == len(batches):
                    with batch.backend:
                        concatenated = concatenate_batches(batches[start:end])
                    yield concatenated
                    start, row_count = end, 0

    def _estimate_distinct_fraction(self) -> tuple[float, int]:
        """Return the fraction of distinct scores in a prefix of column 0, and their item size."""
        batches = self.group_compatible_batches()[0]
        with batches[0].backend as backend:
            columns = [
                batch.scores.values.reshape(len(batch.true_labels.values), -1)[:MIN_CAPACITY, 0]
                for batch in batches
            ]
            scores = backend.concatenate(columns)
            return len(backend.xp.unique(backend.to_float64(scores))) / len(scores), scores.itemsize
