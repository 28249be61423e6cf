"""The GPU context of one call: its device, its stream order and its allocator.

The allocators can use the memory in PyTorch's cache, without importing PyTorch.
"""

import contextlib
import sys
import threading
from typing import Any, Self

import cupy
import numpy as np

from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.cuda.transfer import (
    DeviceGuard,
    copy_from_peer_device,
    create_memory_pointer,
    get_cupy_stream,
    get_pytorch_stream,
    order_streams,
    upload_array,
    view_tensor,
)
from gpumetrics.backends.interop import get_library_name, get_supported_dtype_name, schedule_cleanup
from gpumetrics.backends.protocol import Array, to_host
from gpumetrics.exceptions import DeviceMemoryError, is_out_of_memory


def is_pytorch_cuda_initialized() -> bool:
    pytorch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return pytorch_cuda is not None and bool(pytorch_cuda.is_initialized())


def is_default_pool_active() -> bool:
    """Return whether the current allocator takes all its memory from CuPy's default pool."""
    return cupy.cuda.get_allocator() in (cupy.get_default_memory_pool().malloc, allocate_from_pool)


def allocate_from_pool(size: int) -> Any:
    """Allocate `size` bytes from CuPy's pool. If the GPU is full, empty PyTorch's cache first."""
    pool = cupy.get_default_memory_pool()
    try:
        return pool.malloc(size)
    except MemoryError:
        sys.modules["torch"].cuda.empty_cache()
    return pool.malloc(size)


def allocate_from_pytorch(size: int) -> Any:
    """Allocate `size` bytes, from PyTorch if large. PyTorch must be on CuPy's current stream.

    The memory then returns to PyTorch's cache. If the GPU is full, empty CuPy's pool first.
    """
    if size < tuning.MIN_PYTORCH_ALLOCATION_BYTES:
        return allocate_from_pool(size)
    try:
        return _allocate_tensor(size)
    except MemoryError:
        cupy.get_default_memory_pool().free_all_blocks()
    return _allocate_tensor(size)


def _allocate_tensor(size: int) -> Any:
    torch = sys.modules["torch"]
    try:
        tensor = torch.empty(size, dtype=torch.uint8, device=cupy.cuda.runtime.getDevice())
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(f"PyTorch could not allocate {size:,} bytes") from error
    return create_memory_pointer(tensor)


def get_usable_pytorch_cache_bytes(device_id: int) -> int:
    """Return how much of PyTorch's cache on `device_id` the current allocator can obtain."""
    allocator = cupy.cuda.get_allocator()
    if allocator not in (allocate_from_pool, allocate_from_pytorch):
        return 0
    pytorch_cuda = sys.modules["torch"].cuda
    if pytorch_cuda.get_allocator_backend() == "pluggable":  # It has no statistics.
        return 0
    statistics = pytorch_cuda.memory_stats_as_nested_dict(device_id)
    reserved_bytes, active_bytes, inactive_split_bytes = (
        int(statistics[key]["all"]["current"])
        for key in ("reserved_bytes", "active_bytes", "inactive_split_bytes")
    )
    # The free part of a partly used segment serves PyTorch, but `empty_cache` cannot release it.
    unusable_bytes = inactive_split_bytes if allocator is allocate_from_pool else 0
    # CUDA graphs keep private pools, which only recent versions of PyTorch report.
    for pool_statistics in statistics.get("reserved_bytes_by_private_pools", {}).values():
        unusable_bytes += pool_statistics["all"]["current"]
    return max(0, reserved_bytes - active_bytes - unusable_bytes)


class CudaSession:
    """A reentrant context manager that selects a device and an allocator, and moves arrays."""

    may_exceed_memory = False
    """Whether the entire input was uploaded, although some steps may exceed the free memory."""

    def __init__(self, device_id: int | None, library: str = "") -> None:
        """`library` holds the input on `device_id`, which is None for host input and results."""
        self._returns_host_arrays = device_id is None
        self._device_id: int = cupy.cuda.runtime.getDevice() if device_id is None else device_id
        self._library = library
        # Keyed by thread, since merged evaluators share the backends of their batches.
        self._exit_stacks: dict[int, list[contextlib.ExitStack]] = {}

    @property
    def _thread_exit_stacks(self) -> list[contextlib.ExitStack]:
        return self._exit_stacks.setdefault(threading.get_ident(), [])

    def __enter__(self) -> Self:
        self._thread_exit_stacks.append(stack := contextlib.ExitStack())
        try:
            stack.enter_context(DeviceGuard(self._device_id))
            if self._can_share_memory_with_pytorch():
                stack.enter_context(cupy.cuda.using_allocator(allocate_from_pytorch))
                return self
            if is_pytorch_cuda_initialized() and is_default_pool_active():
                stack.enter_context(cupy.cuda.using_allocator(allocate_from_pool))
            if self._library != "cupy":
                stack.callback(schedule_cleanup, _trim_pool, self._device_id)
        except (
            BaseException
        ) as error:  # Initializing CUDA on a full GPU can also run out of memory.
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread_exit_stacks.pop().close()
        error = exception[1]
        if isinstance(error, Exception) and is_out_of_memory(error):
            if isinstance(error, DeviceMemoryError):
                return
            memory_error = DeviceMemoryError(
                f"GPU {self._device_id} ran out of memory ({error}). Free some of it, use "
                "backend='cpu', or pass the rows in batches to an Evaluator."
            )
            memory_error.may_fit_in_chunks = self.may_exceed_memory
            raise memory_error from error

    def _can_share_memory_with_pytorch(self) -> bool:
        return (
            self._library == "torch"
            and is_default_pool_active()
            and get_pytorch_stream(self._device_id) == get_cupy_stream()
        )

    def describe_device(self) -> str:
        """Return the GPU's name, memory and architecture, and the CuPy and CUDA versions."""
        properties = cupy.cuda.runtime.getDeviceProperties(self._device_id)
        version = cupy.cuda.runtime.runtimeGetVersion()
        return (
            f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB, "
            f"sm_{properties['major']}{properties['minor']} (device {self._device_id} of "
            f"{cupy.cuda.runtime.getDeviceCount()}); CuPy {cupy.__version__}, "
            f"CUDA {version // 1000}.{version % 1000 // 10}"
        )

    def free_bytes(self) -> int:
        """Return the bytes that can be allocated inside this session, including cached ones."""
        return int(
            cupy.cuda.runtime.memGetInfo()[0]
            + cupy.get_default_memory_pool().free_bytes()
            + get_usable_pytorch_cache_bytes(self._device_id)
        )

    def from_foreign_array(self, value: Any, device_id: int) -> Array:
        is_tensor = get_library_name(value) == "torch"
        if is_tensor and get_supported_dtype_name(value.dtype) is None:
            return value.cpu()  # Validation of host input rejects it, and names the argument.
        if device_id != self._device_id:
            with DeviceGuard(device_id):
                return _import_device_array(value)
        if not is_tensor:
            return _import_device_array(value)
        if (pytorch_stream := get_pytorch_stream(device_id)) != (cupy_stream := get_cupy_stream()):
            order_streams(pytorch_stream, cupy_stream)
            # The caller may overwrite the tensor as soon as we return.
            self._thread_exit_stacks[-1].callback(order_streams, cupy_stream, pytorch_stream)
        return _import_device_array(value) if (view := view_tensor(value)) is None else view

    def to_backend_array(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return upload_array(array)
        return array if array.device.id == self._device_id else copy_from_peer_device(array)

    def to_output_array(self, array: Array) -> Array:
        return to_host(array) if self._returns_host_arrays else self.to_backend_array(array)


def _import_device_array(value: Any) -> Array:
    """Return a zero-copy view. Both protocols order the current stream after the producer's."""
    return cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)


def _trim_pool(device_id: int) -> None:
    """Empty CuPy's pool if it exceeds `MAX_CACHED_POOL_BYTES`, for the caller's library to use."""
    with DeviceGuard(device_id):
        if (pool := cupy.get_default_memory_pool()).free_bytes() > tuning.MAX_CACHED_POOL_BYTES:
            pool.free_all_blocks()
