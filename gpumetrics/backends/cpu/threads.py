"""Host resources: cache-sized blocks, the thread pool that processes them, and the memory limit.

NumPy releases the GIL inside each operation. Block boundaries are independent of the thread count
and results are returned in order, so float sums are independent of it too.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpumetrics.backends.protocol import HostArray

# Large enough to amortize GIL handoffs, and small enough for the L2 and L3 caches.
BLOCK_SIZE = 1 << 17
# add.at and cumsum add floats sequentially. Over this many terms, the error stays below 1e-12.
WEIGHTED_BLOCK_SIZE = 24_000
# Additional threads would mostly wait for the GIL.
MAX_THREADS = 8


_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class _WorkerState(threading.local):
    is_single_threaded = False


_thread_state = _WorkerState()

# glibc returns freed memory to the system, so each block's temporaries would page-fault again,
# which costs more than the arithmetic. Freeing one large allocation raises the mmap threshold.
np.empty(16 << 20, np.uint8)


@functools.cache
def get_thread_count() -> int:
    """Return GPUMETRICS_THREADS, OMP_NUM_THREADS, or the usable cores up to `MAX_THREADS`."""
    for name in ("GPUMETRICS_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "")
        if setting.isdecimal() and int(setting) > 0:
            return int(setting)
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(core_count or 1, MAX_THREADS)


def get_available_thread_count() -> int:
    """Return the number of threads that `parallel_map` would use from the calling thread."""
    return 1 if _thread_state.is_single_threaded else get_thread_count()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each item, in order. Nested calls run on their own thread."""
    if len(items) == 1:
        return [function(items[0])]
    if (worker_count := min(len(items), get_available_thread_count())) <= 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    pending_indices = list(reversed(range(len(items))))

    def run_worker() -> None:
        try:
            with single_threaded():
                for index in iter(pop_index, None):
                    results[index] = function(items[index])
        finally:
            pending_indices.clear()  # After an error or Ctrl-C, the other threads stop too.

    def pop_index() -> int | None:
        try:
            return pending_indices.pop()
        except IndexError:
            return None

    futures = [_get_thread_pool().submit(run_worker) for _ in range(worker_count - 1)]
    run_worker()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(items))]


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Make `parallel_map` sequential on this thread, for work that is already parallel."""
    previous, _thread_state.is_single_threaded = _thread_state.is_single_threaded, True
    try:
        yield
    finally:
        _thread_state.is_single_threaded = previous


def split_into_blocks(length: int, size: int = BLOCK_SIZE) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def split_into_tiles(
    matrix: HostArray, size: int = BLOCK_SIZE, min_rows: int = 1
) -> list[tuple[slice, slice]]:
    """Return (rows, columns) slices of about `size` elements that follow the memory order."""
    row_count, column_count = matrix.shape
    if row_count * column_count <= size:
        return [(slice(0, row_count), slice(0, column_count))]
    is_row_major = abs(matrix.strides[1]) < abs(matrix.strides[0])
    width = min(
        column_count, max(size // row_count, min(256, size // min_rows) if is_row_major else 1)
    )
    return [
        (r, c)
        for c in split_into_blocks(column_count, width)
        for r in split_into_blocks(row_count, size // width)
    ]


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count(), thread_name_prefix="gpumetrics")


if sys.platform != "win32":
    # A forked child has the pool, but none of its threads.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


@functools.cache
def get_host_memory_limit() -> float:
    """Return the lowest of the machine's memory, its container's limit and the `ulimit`.

    Linux overcommits past the first two, and then kills the process.
    """
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int(Path(path).read_text()))
    if sys.platform != "win32":
        import resource

        soft_limits = (resource.getrlimit(r)[0] for r in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return min(limits)
