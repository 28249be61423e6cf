"""Thread and allocator settings for the tasks that run on Dask workers."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator

import dask

from gpumetrics.backends.cpu.threads import single_threaded

# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, the parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_DEFAULT_MMAP_BYTES = 128 << 10
# Larger arrays get huge pages, which are cheap to fault in.
_REUSED_ARRAY_BYTES, _KEPT_FREE_BYTES = 4 << 20, 32 << 20


@contextlib.contextmanager
def worker_task_context() -> Iterator[None]:
    """Run the block single-threaded, since Dask already runs one task per core."""
    with single_threaded(), _reuse_freed_memory():
        yield


@contextlib.contextmanager
def _reuse_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory during the block.

    Dask configures it to return each freed array to the OS, and the page faults of the next
    allocation cost three times the computation.
    """
    trim_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    is_dask_default = trim_bytes == "65536" and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if not (is_dask_default and _is_spawned_worker() and platform.libc_ver()[0] == "glibc"):
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _REUSED_ARRAY_BYTES)
    mallopt(_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, _DEFAULT_MMAP_BYTES)
        mallopt(_TRIM_THRESHOLD, int(trim_bytes))


def _is_spawned_worker() -> bool:
    """Return whether this task runs in a process that a Dask nanny spawned for a worker.

    Only there did glibc start with `MALLOC_TRIM_THRESHOLD_`, so that its settings can be restored.
    A nanny also sets the variable in the caller's process, where glibc does not read it again.
    """
    if (distributed := sys.modules.get("distributed")) is None:
        return False
    try:
        has_nanny = distributed.get_worker().nanny is not None
    except ValueError:  # The scheduler is a local one.
        return False
    return has_nanny and dask.config.get("distributed.worker.multiprocessing-method") == "spawn"
