"""The emulated `cupy.ndarray`: NumPy's operations, under CuPy's restrictions."""

import ctypes
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import activity, devices, memory
from . import stream as emulated_stream

DLPACK_CUDA = 2
# Each name maps to its allowed keywords, because CuPy accepts fewer than NumPy.
METHODS_LIKE_NUMPY = {
    **dict.fromkeys(["min", "max", "any", "all", "argmax"], "axis out keepdims"),
    **dict.fromkeys(["reshape", "ravel", "copy"], "order"),
    "astype": "dtype order copy",
    "cumsum": "axis dtype out",
    "fill": "value",
    "sum": "axis dtype out keepdims",
    "take": "axis out",
    "transpose": "",
    "view": "dtype",
}
BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
# These read no device memory when they return a view.
VIEW_FUNCTIONS = {
    *("asarray", "ascontiguousarray", "astype", "broadcast_to"),
    *("ravel", "reshape", "transpose", "view"),
}
OTHER_OPERATORS = "eq ne lt le gt ge neg abs invert"


class MemoryPointer:
    def __init__(self, values: np.ndarray) -> None:
        self.ptr = values.ctypes.data if values.size else 0
        self._values = values

    def copy_from_host_async(self, mem: int, size: int, stream: devices.Stream) -> None:
        destination = self._values.ravel("K").view(np.uint8)[:size]
        if not self._values.flags.forc or len(destination) != size:
            raise ValueError(f"the destination is not a contiguous array of at least {size} bytes")
        emulated_stream.copy_from_host(destination, mem)

    def copy_from_device_async(
        self, src: "MemoryPointer", size: int, stream: devices.Stream
    ) -> None:
        target, source = memory.get_address_device(self.ptr), memory.get_address_device(src.ptr)
        activity.record_peer_operation(f"GPU {target} copies from GPU {source}")
        emulated_stream.execute_operations()
        ctypes.memmove(self.ptr, src.ptr, size)


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None  # Makes a NumPy scalar on the left defer to the reflected operator.
    __hash__ = None

    def __init__(self, values: np.ndarray) -> None:
        if values.dtype.kind not in "biufcV":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        self._values = memory.to_device(values)

    @property
    def device(self) -> devices.Device:
        return devices.Device(memory.get_array_device(self._values))

    @property
    def data(self) -> MemoryPointer:
        return MemoryPointer(self._values)

    def get(self) -> np.ndarray:
        emulated_stream.synchronize(bytes_to_host=self.nbytes)
        return self._values.copy()

    def set(self, arr: np.ndarray) -> None:
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"set needs a NumPy array of {self.dtype}")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch: {arr.shape} into {self.shape}")
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        source = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        emulated_stream.copy_from_host(self._values, source.ctypes.data)

    def item(self) -> Any:
        return self.get().item()

    def sort(self) -> None:
        self._begin_sort()
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        self._values.sort()

    def argsort(self) -> "ndarray":
        self._begin_sort()
        return ndarray(self._values.argsort(kind="stable"))

    def _begin_sort(self) -> None:
        if self.ndim != 1 or self.dtype.kind not in "iu":
            raise TypeError("only 1-D integer arrays may be sorted, which CuPy does by radix")
        activity.record_sort()
        emulated_stream.execute_operations()

    def __getitem__(self, key: Any) -> "ndarray":
        index = _unwrap_index(key)
        if any(isinstance(component, np.ndarray | list) for component in index):
            emulated_stream.execute_operations()
        # With an ellipsis NumPy gives a 0-d view, as CuPy does, in place of a scalar.
        has_ellipsis = any(component is ... for component in index)
        return ndarray(self._values[index if has_ellipsis else (*index, ...)])

    def __setitem__(self, key: Any, value: Any) -> None:
        emulated_stream.execute_operations()
        self._values[_unwrap_index(key)] = _unwrap(value)

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __dlpack__(self, **options: Any) -> SimpleNamespace:
        # Not a real capsule, so only the emulated `from_dlpack` can open it.
        return SimpleNamespace(device_values=self._values)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.id

    def __repr__(self) -> str:
        return f"device {self._values!r}"


def wrap_numpy_function(
    function: Callable[..., Any], allowed_keywords: str = ""
) -> Callable[..., Any]:
    """Turn a NumPy function into one that takes and returns device arrays."""

    def call(*args: Any, **keywords: Any) -> Any:
        if unknown := keywords.keys() - allowed_keywords.split():
            raise TypeError(f"the emulated {function.__name__} does not take {sorted(unknown)}")
        result = _evaluate_in_stream_order(
            function, _unwrap(args), {k: _unwrap(v) for k, v in keywords.items()}
        )
        for argument in (*args, *keywords.values()):
            if isinstance(argument, ndarray) and argument._values is result:
                return argument
        return _wrap(result)

    call.keywords = allowed_keywords.split()
    return call


@np.errstate(all="ignore")  # A GPU gives no floating-point warnings.
def _evaluate_in_stream_order(
    function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Execute the queued operations first, unless `function` accesses no device memory."""
    if function.__name__ in VIEW_FUNCTIONS:
        result = function(*args, **keywords)
        if memory.is_device_memory(result):
            return result
    if function not in (np.arange, np.ones, np.zeros):
        emulated_stream.execute_operations()
    return function(*args, **keywords)


def _wrap(result: Any) -> Any:
    if result is None or result is NotImplemented:
        return result
    if isinstance(result, tuple):
        return tuple(map(_wrap, result))
    return ndarray(np.asarray(result))


def _unwrap(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, ndarray) else value


def _unwrap_index(key: Any) -> tuple[Any, ...]:
    """Unlike an operand, an index may be a NumPy array."""
    components = key if isinstance(key, tuple) else (key,)
    index = tuple(
        component._values if isinstance(component, ndarray) else component
        for component in components
    )
    if any(isinstance(component, np.ndarray) and component.dtype == bool for component in index):
        emulated_stream.synchronize()
    return index


def _forward_to_numpy() -> None:
    for name in ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes", "flags"):
        setattr(ndarray, name, property(operator.attrgetter(f"_values.{name}")))
    ndarray.T = property(wrap_numpy_function(np.transpose))
    binary = [form + name for name in BINARY_OPERATORS.split() for form in ("", "r", "i")]
    operators = [f"__{name}__" for name in binary + OTHER_OPERATORS.split()]
    for name, keywords in (METHODS_LIKE_NUMPY | dict.fromkeys(operators, "")).items():
        setattr(ndarray, name, wrap_numpy_function(getattr(np.ndarray, name), keywords))


_forward_to_numpy()
