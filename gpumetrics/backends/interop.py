"""Interoperation with other array libraries, without importing them.

Identifies a value's library and CUDA device, and defers memory cleanup until the end of a call.
"""

import functools
from collections.abc import Callable
from typing import Any

_HOST_LIBRARIES = ("pandas", "polars", "pyarrow", "scipy")
_KNOWN_LIBRARIES = ("torch", "cupy", *_HOST_LIBRARIES)
_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # device memory and managed memory
_SUPPORTED_DTYPE_NAMES = {
    "bool",
    *(f"{prefix}{bit_count}" for prefix in ("int", "uint") for bit_count in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
}


def get_library_name(value: Any) -> str:
    """Return the known library that defines the type of `value` or a base of it, or ""."""
    value_type: type = type(value)
    return _get_type_library_name(value_type)


@functools.lru_cache(maxsize=256)
def _get_type_library_name(value_type: type) -> str:
    libraries = (base.__module__.partition(".")[0] for base in value_type.__mro__)
    return next((library for library in libraries if library in _KNOWN_LIBRARIES), "")


@functools.lru_cache(maxsize=256)
def get_supported_dtype_name(dtype: Any) -> str | None:
    """Return the name of a NumPy or PyTorch `dtype`, or None if the backends cannot read it.

    The kind does not decide this: ml_dtypes registers its 8-bit floats as kinds "f" and "V".
    """
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    return name if name in _SUPPORTED_DTYPE_NAMES else None


def get_cuda_device_id(value: Any) -> int | None:
    """Return the ID of the CUDA device that holds `value`, or None for host data."""
    if (library := get_library_name(value)) == "torch":
        return int(value.get_device()) if getattr(value, "is_cuda", False) else None
    if library in _HOST_LIBRARIES or type(value) is list:
        return None
    try:
        device_type, device_id = value.__dlpack_device__()
    # The value does not support DLPack.
    except (AttributeError, BufferError, TypeError, ValueError):
        return (
            _get_interface_device_id(value.__cuda_array_interface__)
            if has_cuda_interface(value)
            else None
        )
    return int(device_id) if device_type in _DLPACK_CUDA_DEVICE_TYPES else None


def has_cuda_interface(value: Any) -> bool:
    """Return whether `value` has `__cuda_array_interface__`.

    Numba and cuDF implement it instead of DLPack. cuDF raises for string columns.
    """
    try:
        return hasattr(value, "__cuda_array_interface__")
    except (NotImplementedError, TypeError):
        return False


def _get_interface_device_id(interface: dict[str, Any]) -> int | None:
    try:
        import cupy
    except ImportError:
        return None
    if not (pointer := interface["data"][0]):  # An empty array has a null pointer.
        return int(cupy.cuda.runtime.getDevice())
    return int(cupy.cuda.runtime.pointerGetAttributes(pointer).device)


pending_cleanups: set[tuple[Callable[[int], None], int]] = set()


def schedule_cleanup(cleanup: Callable[[int], None], device_id: int) -> None:
    """Schedule `cleanup(device_id)` for the end of the call, when its arrays have been freed."""
    pending_cleanups.add((cleanup, device_id))


def run_pending_cleanups() -> None:
    for cleanup, device_id in pending_cleanups.copy():
        pending_cleanups.discard((cleanup, device_id))
        cleanup(device_id)
