"""Stream order: one queue of asynchronous operations, shared by all emulated devices.

A copy from pinned memory, and each launch after it, executes only when the host synchronizes.
NumPy evaluates array operations eagerly, so one of those executes the queue early. A source that
is modified between then and the synchronization raises `HostMemoryRaceError`.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from . import activity, pinned_memory

MAX_ASYNC_PAGEABLE_BYTES = 64 * 1024  # Larger copies from pageable memory wait for the stream.

_lock = threading.RLock()
_operations: deque[tuple[int, Callable[[], None]]] = deque()
_executed_copies: deque[tuple[int, np.ndarray, bytes]] = deque()  # Not yet synchronized.
_retained_objects: deque[tuple[int, object]] = deque()
_submitted_count = 0
_synchronized_count = 0


class HostMemoryRaceError(RuntimeError):
    """The host modified or freed pinned memory that an asynchronous copy may still read."""


def get_submitted_count() -> int:
    return _submitted_count


def is_complete(operation_count: int) -> bool:
    """Return whether the host has synchronized with the first `operation_count` operations."""
    return operation_count <= _synchronized_count


def submit_operation(operation: Callable[[], None], *, is_delayed: bool = False) -> None:
    """Execute `operation` immediately, unless it is delayed or queued behind a delayed one."""
    global _submitted_count
    with _lock:
        _submitted_count += 1
        if is_delayed or _operations:
            _operations.append((_submitted_count, operation))
        else:
            operation()


def copy_from_host(destination: np.ndarray, source_address: int) -> None:
    """Emulate `cudaMemcpyAsync` of `destination.nbytes` bytes into contiguous device memory."""
    pinned_source = pinned_memory.find_pinned_range(source_address, destination.nbytes)
    if pinned_source is None:
        if destination.nbytes > MAX_ASYNC_PAGEABLE_BYTES:
            synchronize()
        data = ctypes.string_at(source_address, destination.nbytes)
        submit_operation(lambda: _write_bytes(destination, data))
        return

    def copy_pinned_source() -> None:
        data = pinned_source.tobytes()
        _write_bytes(destination, data)
        _executed_copies.append((sequence_number, pinned_source, data))

    with _lock:
        sequence_number = _submitted_count + 1
        submit_operation(copy_pinned_source, is_delayed=True)


def retain_until_complete(value: object) -> None:
    """Keep a reference to `value` until the operations submitted so far are synchronized."""
    with _lock:
        _retained_objects.append((_submitted_count, value))


def execute_operations(operation_count: int | None = None) -> None:
    """Execute the queue up to `operation_count`, or all of it, without synchronizing the host."""
    with _lock:
        limit = _submitted_count if operation_count is None else operation_count
        while _operations and _operations[0][0] <= limit:
            _operations.popleft()[1]()


def synchronize(operation_count: int | None = None, *, bytes_to_host: int = 0) -> None:
    """Block the host until the first `operation_count` operations, or all, are complete."""
    global _synchronized_count
    activity.record_synchronization(bytes_to_host)
    with _lock:
        limit = _submitted_count if operation_count is None else operation_count
        execute_operations(limit)
        _synchronized_count = max(_synchronized_count, limit)
        modified_sizes = []
        while _executed_copies and _executed_copies[0][0] <= limit:
            _, source, data = _executed_copies.popleft()
            if source.tobytes() != data:
                modified_sizes.append(len(data))
        while _retained_objects and _retained_objects[0][0] <= limit:
            _retained_objects.popleft()
    if modified_sizes:
        raise HostMemoryRaceError(
            f"{modified_sizes[0]} bytes of pinned memory were modified or freed before their "
            "asynchronous copy was synchronized"
        )


def _write_bytes(destination: np.ndarray, data: bytes) -> None:
    ctypes.memmove(destination.ctypes.data, data, len(data))
