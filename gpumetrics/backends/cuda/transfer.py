"""Makes arrays available on the current GPU, with the device and stream handling that this needs.

Host arrays are uploaded, another GPU's are copied, and PyTorch's tensors are viewed in place. This
module does not import PyTorch.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from gpumetrics.backends.cpu.threads import parallel_map, single_threaded, split_into_blocks
from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.interop import get_supported_dtype_name
from gpumetrics.backends.protocol import Array, HostArray
from gpumetrics.backends.value_range import get_bfloat16_dtype


class DeviceGuard:
    """Makes a GPU current inside a `with` block, without ever initializing CUDA on another.

    Restoring a GPU that has no context would create one, which takes half a gigabyte. In that
    case `device_id` stays current, as it does after a call in PyTorch.
    """

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id

    def __enter__(self) -> None:
        self._previous_device_id = cupy.cuda.runtime.getDevice()
        if self._previous_device_id != self._device_id:
            cupy.cuda.runtime.setDevice(self._device_id)

    def __exit__(self, *exception: object) -> None:
        if self._previous_device_id != self._device_id and has_context(self._previous_device_id):
            cupy.cuda.runtime.setDevice(self._previous_device_id)


def has_context(device_id: int) -> bool:
    """Return whether the primary context is active. CuPy does not wrap this driver call."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    flags, is_active = ctypes.c_uint(), ctypes.c_int(1)
    driver.cuDevicePrimaryCtxGetState(device_id, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def get_cupy_stream() -> int:
    return int(cupy.cuda.get_current_stream().ptr)


def order_streams(producer: int, consumer: int) -> None:
    """Make future work on the `consumer` stream wait for the work now queued on `producer`."""
    event = cupy.cuda.Event(disable_timing=True)
    cupy.cuda.runtime.eventRecord(event.ptr, producer)
    cupy.cuda.runtime.streamWaitEvent(consumer, event.ptr)


def get_pytorch_stream(device_id: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device_id).cuda_stream)


def view_tensor(tensor: Any) -> Array | None:
    """Return a zero-copy view, far more cheaply than DLPack, or None for a `Tensor` subclass."""
    if type(tensor) is not sys.modules["torch"].Tensor:
        return None
    dtype = _convert_dtype(tensor.dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, create_memory_pointer(tensor), strides)


def create_memory_pointer(tensor: Any) -> Any:
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.get_device())
    return cupy.cuda.MemoryPointer(memory, 0)


@functools.cache
def _convert_dtype(tensor_dtype: Any) -> np.dtype[Any]:
    name = get_supported_dtype_name(tensor_dtype)
    assert name is not None
    return get_bfloat16_dtype() if name == "bfloat16" else np.dtype(name)


# CUDA copies up to this much pageable memory without waiting for the stream.
MAX_PAGEABLE_BYTES = 1 << 16
# An upload waits for earlier copies only if their staging buffers exceed this total.
MAX_IN_FLIGHT_BYTES = 1 << 27


class _InFlightBuffers:
    """Keeps each pinned staging buffer out of CuPy's pool until its copy is complete."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: deque[tuple[Any, HostArray]] = deque()  # An event and its buffer.
        self._byte_count = 0

    def add_buffer(self, buffer: HostArray, stream: Any) -> None:
        """Retain `buffer` until the work that is now queued on `stream` is complete."""
        with self._lock:
            self._entries.append((stream.record(), buffer))
            self._byte_count += buffer.nbytes
        self.release_buffers()

    def release_buffers(self) -> None:
        """Release the buffers of completed copies, and wait for any over `MAX_IN_FLIGHT_BYTES`."""
        with self._lock:
            while self._entries:
                event, buffer = self._entries[0]
                if not event.done:
                    if self._byte_count <= MAX_IN_FLIGHT_BYTES:
                        return
                    event.synchronize()
                self._byte_count -= buffer.nbytes
                self._entries.popleft()


_in_flight_buffers = _InFlightBuffers()


def upload_array(array: HostArray) -> Array:
    """Queue a copy of `array` on the current stream. The caller may then overwrite `array`.

    `ndarray.set` and `cupy.asarray` read pinned memory after they return, and `array` may be
    pinned, as a PyTorch DataLoader's batches are. So the device only ever reads a private copy.
    """
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return upload_array(array.T).T
    uploaded = cupy.empty(array.shape, array.dtype)
    if array.nbytes <= MAX_PAGEABLE_BYTES:
        uploaded.set(array.copy())
    else:
        _upload_through_staging_buffers(array, uploaded.reshape(-1))
    return uploaded


def _upload_through_staging_buffers(array: HostArray, destination: Array) -> None:
    """Copy `array` in chunks to the 1-D `destination`, with several threads if it is large.

    The driver stages pageable memory on one core, which is several times slower than the bus.
    """
    device_id, stream = destination.device.id, cupy.cuda.get_current_stream()

    def upload_chunk(offset_and_chunk: tuple[int, HostArray]) -> None:
        offset, chunk = offset_and_chunk
        with DeviceGuard(device_id):
            pinned_memory = cupy.cuda.alloc_pinned_memory(chunk.nbytes)
            buffer = np.frombuffer(pinned_memory, np.uint8, chunk.nbytes)
            np.copyto(buffer.view(chunk.dtype).reshape(chunk.shape), chunk)
            destination[offset:].data.copy_from_host_async(
                buffer.ctypes.data, buffer.nbytes, stream
            )
            _in_flight_buffers.add_buffer(buffer, stream)

    _in_flight_buffers.release_buffers()
    # In another thread, the handle of the per-thread default stream denotes another stream.
    is_parallel = (
        array.nbytes >= tuning.MIN_PARALLEL_UPLOAD_BYTES
        and stream.ptr != cupy.cuda.runtime.streamPerThread
    )
    with contextlib.nullcontext() if is_parallel else single_threaded():
        parallel_map(upload_chunk, list(_split_into_chunks(array, 0)))


def _split_into_chunks(array: HostArray, offset: int) -> Iterator[tuple[int, HostArray]]:
    """Yield views of at most `STAGING_BUFFER_BYTES`, each with its element offset in C order."""
    row_size = array.size // len(array)
    if rows_per_chunk := tuning.STAGING_BUFFER_BYTES // (row_size * array.itemsize):
        for rows in split_into_blocks(len(array), rows_per_chunk):
            yield offset + rows.start * row_size, array[rows]
    else:
        for index, row in enumerate(array):
            yield from _split_into_chunks(row, offset + index * row_size)


def copy_from_peer_device(array: Array) -> Array:
    """Return a copy of another GPU's `array`, made on a stream that waits for the source's."""
    with DeviceGuard(array.device.id):
        array = array if array.flags.c_contiguous else array.copy()
        write_event = cupy.cuda.get_current_stream().record()
    stream, destination = cupy.cuda.get_current_stream(), cupy.empty(array.shape, array.dtype)
    stream.wait_event(write_event)
    destination.data.copy_from_device_async(array.data, array.nbytes, stream)
    stream.synchronize()  # The source's pool may reuse its memory as soon as this returns.
    return destination
