"""Pinned host memory, which asynchronous copies read after the call that started them."""

import weakref

import numpy as np

POISON = 0x7F

_pinned_buffers: dict[int, np.ndarray] = {}  # By address.


class PinnedMemoryPointer:
    """Freeing it poisons its memory, as the next user of CuPy's pinned pool would overwrite it."""

    def __init__(self, size: int) -> None:
        self._buffer = np.full(size, POISON, np.uint8)
        _pinned_buffers[self._buffer.ctypes.data] = self._buffer
        weakref.finalize(self, _free_pinned_buffer, self._buffer.ctypes.data)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._buffer)


def _free_pinned_buffer(address: int) -> None:
    _pinned_buffers.pop(address).fill(POISON)


def find_pinned_range(address: int, size: int) -> np.ndarray | None:
    """Return a view of `size` bytes at `address`, or None if that memory is pageable."""
    for start, buffer in _pinned_buffers.copy().items():
        if start <= address < start + len(buffer):
            return buffer[address - start :][:size]
    return None
