"""The emulated `cupy` module. Every public name here is checked against the real one."""

from types import SimpleNamespace as _Namespace

import numpy as _np

from . import activity as _activity
from . import array as _array
from . import devices as _devices
from . import memory as _memory
from . import pinned_memory as _pinned_memory
from . import stream as _stream
from .array import ndarray as ndarray
from .kernel import RawModule as RawModule

# To support another function that behaves as NumPy's does, add its name and keywords here.
_LIKE_NUMPY = {
    **dict.fromkeys(
        ["abs", "divide", "floor", "exp", "isfinite", "log", "log1p", "sqrt"], "out dtype"
    ),
    **dict.fromkeys(["add", "maximum", "minimum", "not_equal"], "out dtype"),
    **dict.fromkeys(["full", "ones", "zeros"], "shape dtype order"),
    **dict.fromkeys(["concatenate", "stack"], "axis out dtype"),
    "arange": "step dtype",
    "ascontiguousarray": "dtype",
    "broadcast_to": "shape",
    "count_nonzero": "axis",
    "cumsum": "axis dtype out",
    "diff": "n axis prepend append",
    "einsum": "",
    "packbits": "",
    "unpackbits": "",
    "searchsorted": "side",
    "take": "axis out",
}
for _name, _keywords in _LIKE_NUMPY.items():
    globals()[_name] = _array.wrap_numpy_function(getattr(_np, _name), _keywords)

__version__ = "14.1.0+emulated"

get_default_memory_pool = lambda: _memory.DEFAULT_POOL  # noqa: E731

cuda = _Namespace(
    Device=_devices.Device,
    alloc_pinned_memory=lambda size: _pinned_memory.PinnedMemoryPointer(size),
    get_allocator=_memory.get_allocator,
    using_allocator=_memory.using_allocator,
    get_current_stream=lambda: _devices.Stream(),
    runtime=_Namespace(
        getDevice=_devices.getDevice,
        setDevice=_devices.setDevice,
        getDeviceCount=lambda: _devices.COUNT,
        pointerGetAttributes=lambda ptr: _Namespace(device=_memory.get_address_device(ptr)),
        getDeviceProperties=lambda device: {
            "name": b"Emulated",
            "totalGlobalMem": 8 * 2**30,
            "major": 9,
            "minor": 0,
        },
        memGetInfo=lambda: (8 * 2**30, 8 * 2**30),
        runtimeGetVersion=lambda: 13000,
        streamPerThread=2,
    ),
)


def empty(shape, dtype=float, order="C"):
    values = _np.empty(shape, dtype, order)
    values.ravel("K").view(_np.uint8).fill(_memory.POISON)
    return ndarray(values)


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return _array.wrap_numpy_function(_np.asarray)(a, dtype, order)
    if hasattr(a, "__cuda_array_interface__"):
        return ndarray(a.__cuda_array_interface__["device_values"])
    values = _np.asarray(a, dtype, order)
    if values.flags.forc and _pinned_memory.find_pinned_range(values.ctypes.data, 0) is not None:
        # CuPy stages only pageable memory. It keeps a pinned source alive, but does not copy it.
        uploaded = empty(values.shape, values.dtype, "C" if values.flags.c_contiguous else "F")
        uploaded.set(values)
        _stream.retain_until_complete(values)
        return uploaded
    return ndarray(values.astype(values.dtype.newbyteorder("="), copy=False))


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else _np.asarray(a)


def from_dlpack(array, /):
    if array.__dlpack_device__()[0] != _array.DLPACK_CUDA:
        raise BufferError("from_dlpack needs an array in device memory")
    return ndarray(array.__dlpack__(stream=1).device_values.view())


def where(condition, x, y):
    selected = _array.wrap_numpy_function(_np.where)(condition, x, y)
    # CuPy's ufunc has no bfloat16 loop, so it uses the float32 loop.
    return selected.astype(_np.float32) if selected.dtype.name == "bfloat16" else selected


def flatnonzero(a):
    _stream.synchronize()
    return _array.wrap_numpy_function(_np.flatnonzero)(a)


def unique(ar, return_index=False, return_inverse=False, return_counts=False):
    _activity.record_sort()
    _stream.synchronize()
    return _array.wrap_numpy_function(_np.unique)(ar, return_index, return_inverse, return_counts)
