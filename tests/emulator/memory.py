"""Device memory: host buffers whose addresses a kernel may access."""

import contextlib
import os
import random
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from . import devices

SEED = int(os.environ.get("EMULATOR_SEED", "0"))
POISON = random.Random(SEED).randrange(0x41, 0xFF)
ALIGNMENT = 512  # That of CuPy's pool.
MARGIN = 4096  # Keeps an overrun from landing in the next allocation.

_address_ranges: dict[int, tuple[int, int]] = {}
_devices: dict[int, int] = {}
_buffers: dict[int, weakref.ref[np.ndarray]] = {}
_thread = threading.local()


class MemoryPool:
    """Has unlimited capacity and caches nothing. A test patches `malloc` to make it fail."""

    def malloc(self, size: int) -> None:
        pass

    def free_bytes(self) -> int:
        return 0

    def free_all_blocks(self) -> None:
        pass


DEFAULT_POOL = MemoryPool()


def get_allocator() -> Callable[[int], object]:
    return getattr(_thread, "allocator", None) or DEFAULT_POOL.malloc


@contextlib.contextmanager
def using_allocator(allocator: Callable[[int], object]) -> Iterator[None]:
    """Call `allocator` before each allocation of this thread. Its return value is ignored."""
    previous_allocator, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = previous_allocator


def get_live_buffers() -> list[np.ndarray]:
    """Return references to all device allocations, which keep them valid for a queued launch."""
    buffers = (reference() for reference in _buffers.copy().values())
    return [buffer for buffer in buffers if buffer is not None]


def get_address_ranges(buffers: list[np.ndarray]) -> list[tuple[int, int]]:
    """Return the first and past-the-end address of each allocation in `buffers`, sorted."""
    return sorted(_address_ranges[id(buffer)] for buffer in buffers)


def get_address_device(address: int) -> int:
    spans = _address_ranges.copy().items()
    return next(_devices[key] for key, (begin, end) in spans if begin <= address <= end)


def get_array_device(values: np.ndarray) -> int:
    return _devices[id(_get_base_buffer(values))]


def _get_base_buffer(values: np.ndarray) -> np.ndarray:
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def is_device_memory(values: np.ndarray) -> bool:
    return id(_get_base_buffer(values)) in _address_ranges


def to_device(values: np.ndarray) -> np.ndarray:
    """Return a view of device memory as it is, and a device copy of anything else."""
    if is_device_memory(values):
        return values
    get_allocator()(values.nbytes)
    buffer = np.empty(values.nbytes + ALIGNMENT + MARGIN, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT
    begin = buffer.ctypes.data + offset
    _devices[id(buffer)] = devices.getDevice()
    _address_ranges[id(buffer)] = (begin, begin + values.nbytes)
    _buffers[id(buffer)] = weakref.ref(buffer)
    for registry in (_address_ranges, _buffers):
        weakref.finalize(buffer, registry.pop, id(buffer))
    order = "F" if values.flags.fnc else "C"
    copy = np.ndarray(values.shape, values.dtype, buffer, offset, order=order)
    copy[...] = values
    return copy
