"""Backend selection, and the fallback for calls that run out of GPU memory."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from gpumetrics.backends import interop
from gpumetrics.backends.chunked import ChunkedBackend
from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.cpu.threads import get_thread_count
from gpumetrics.backends.interop import get_cuda_device_id, get_library_name
from gpumetrics.backends.protocol import Backend
from gpumetrics.exceptions import (
    BackendUnavailableError,
    DeviceMemoryError,
    InputError,
    emit_warning,
)

if TYPE_CHECKING:
    from gpumetrics.backends.cuda.backend import CudaBackend

type BackendName = Literal["auto", "cpu", "cuda"]

# From this many scores, uploading and sorting is faster than the CPU. For a single pass, the upload
# is never faster.
MIN_UPLOAD_ELEMENTS = 200_000
# The same limit before CuPy is imported, since importing it and initializing CUDA takes a second.
MIN_COLD_UPLOAD_ELEMENTS = 250_000_000
# Worst-case device memory per score: inputs, 64-bit keys, row indices and the threshold table.
DEVICE_BYTES_PER_ELEMENT = 128
# Smaller chunks would be impractically slow. If this size does not fit, the GPU is out of memory.
MIN_CHUNK_ELEMENTS = 1 << 12
# From this size, a chunk has far fewer distinct float32 scores than rows. With shorter chunks or
# 64-bit scores, merging the chunks takes longer than sorting everything on the CPU.
MIN_EFFICIENT_CHUNK_ELEMENTS = 1 << 28

_BACKEND_NAMES = get_args(BackendName.__value__)
_INSTALL_HINT = "Install the extra for your driver's CUDA version: gpumetrics[cuda12] or [cuda13]."
_CPU_BACKEND = CpuBackend()
_backend_override: ContextVar[str | None] = ContextVar("gpumetrics_backend", default=None)
_force_chunking = ContextVar("gpumetrics_in_chunks", default=False)


@contextlib.contextmanager
def use_backend(backend: BackendName) -> Iterator[None]:
    """Set the default backend for the current thread or task, inside a `with` block.

    Parameters
    ----------
    backend : {"auto", "cpu", "cuda"}
        The backend of calls that do not pass `backend`.

    Returns
    -------
    context manager
        Restores the previous default on exit.

    Examples
    --------
    >>> with use_backend("cpu"):
    ...     backend_info().default
    'cpu'
    """
    token = _backend_override.set(_validate_backend_name(backend, "backend"))
    try:
        yield
    finally:
        _backend_override.reset(token)


class BackendInfo(NamedTuple):
    """Which backends can run here. Printing it gives the text of `gpumetrics info`.

    Attributes
    ----------
    default : str
        The backend of calls that do not pass `backend`.
    cpu : str
        NumPy's version, and the number of threads.
    cuda : str
        The device description, or the reason that CUDA is unavailable and the remedy.
    cuda_available : bool
        Whether a test kernel ran.
    """

    default: str
    cpu: str
    cuda: str
    cuda_available: bool

    def __str__(self) -> str:
        cuda = self.cuda if self.cuda_available else f"unavailable. {self.cuda}"
        return f"default backend: {self.default}\ncpu:  {self.cpu}\ncuda: {cuda}"


def backend_info() -> BackendInfo:
    """Return which backends are available. If there is a GPU, this runs a test kernel.

    Returns
    -------
    BackendInfo
        A description of each backend, and the reason if CUDA is unavailable.

    Examples
    --------
    >>> backend_info().cpu.startswith("NumPy")
    True
    """
    cuda_error = _diagnose_cuda(None)
    cpu_description = f"NumPy {np.__version__}, threads: {get_thread_count()}"
    return BackendInfo(
        _get_default_backend_name(),
        cpu_description,
        cuda_error or _create_cuda_backend(None).describe_device(),
        cuda_error is None,
    )


def resolve_backend_name(requested: str | None) -> str:
    return (
        _get_default_backend_name()
        if requested is None
        else _validate_backend_name(requested, "backend")
    )


def retry_on_device_oom[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to be retried after a `DeviceMemoryError`.

    The first retry uses chunks, if the input may fit that way. With `backend="auto"`, the last
    retry uses the CPU.
    """

    def call_with_chunked_retry(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return function(*args, **options)
        except DeviceMemoryError as error:
            if not error.may_fit_in_chunks:
                raise
        token = _force_chunking.set(True)
        try:
            return function(*args, **options)
        finally:
            _force_chunking.reset(token)

    @functools.wraps(function)
    def call_with_cpu_fallback(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return call_with_chunked_retry(*args, **options)
        except DeviceMemoryError:
            requested: Any = options.get("backend")
            if resolve_backend_name(requested) != "auto":
                raise
        finally:
            if interop.pending_cleanups:
                interop.run_pending_cleanups()
        emit_warning("The GPU ran out of memory, so this call finishes on the CPU.", RuntimeWarning)
        options["backend"] = "cpu"
        return function(*args, **options)

    return call_with_cpu_fallback


def select_backend(requested: str | None, *inputs: Any, needs_sort: bool = False) -> Backend:
    """Return the backend for `inputs`. Pass the predictions first: their device has priority."""
    name = resolve_backend_name(requested)
    if name == "cpu":
        return _CPU_BACKEND
    device_id, library = None, ""
    for value in inputs:
        if device_id is None and value is not None and type(value) is not np.ndarray:
            device_id, library = get_cuda_device_id(value), get_library_name(value)
    if name == "auto" and device_id is None:
        min_elements = MIN_UPLOAD_ELEMENTS if "cupy" in sys.modules else MIN_COLD_UPLOAD_ELEMENTS
        should_upload = (
            needs_sort
            and _count_elements(inputs[0]) >= min_elements
            and _diagnose_cuda(None) is None
        )
        return (
            _select_for_host_input(inputs, only_if_faster=True) if should_upload else _CPU_BACKEND
        )
    cuda_error = _diagnose_cuda(device_id)
    if cuda_error is None:
        backend: Backend = (
            _select_for_host_input(inputs)
            if device_id is None
            else _create_cuda_backend(device_id, library)
        )
        return backend
    if name == "cuda":
        raise BackendUnavailableError(f"The CUDA backend is unavailable. {cuda_error}")
    _warn_once(f"Copying CUDA input to the host, as the CUDA backend is unavailable. {cuda_error}")
    return _CPU_BACKEND


def _count_elements(predictions: Any) -> int:
    if type(predictions) is list:
        return len(predictions)
    # The length of a Dask column is unknown, so its shape entry is not an int.
    return math.prod(n for n in getattr(predictions, "shape", ()) if isinstance(n, int))


def _select_for_host_input(inputs: tuple[Any, ...], *, only_if_faster: bool = False) -> Backend:
    """Return the CUDA backend if the host `inputs` fit the GPU, and otherwise a chunked one.

    With `only_if_faster`, return the CPU backend where chunking would be slower.
    """
    cuda_backend, predictions = _create_cuda_backend(None), inputs[0] if inputs else None
    backend: Backend = cuda_backend
    with backend:
        free_bytes = cuda_backend.free_bytes()
    capacity = max(free_bytes // DEVICE_BYTES_PER_ELEMENT, MIN_CHUNK_ELEMENTS)
    if _count_elements(predictions) <= capacity:
        return backend
    if _estimate_min_device_bytes(inputs) <= free_bytes and not _force_chunking.get():
        cuda_backend.may_exceed_memory = True
        return backend
    is_chunking_efficient = capacity >= MIN_EFFICIENT_CHUNK_ELEMENTS and "64" not in str(
        getattr(predictions, "dtype", 64)
    )
    return (
        ChunkedBackend(backend, capacity)
        if is_chunking_efficient or not only_if_faster
        else _CPU_BACKEND
    )


def _estimate_min_device_bytes(inputs: tuple[Any, ...]) -> int:
    """Return the device memory of an unweighted ROC AUC: the inputs and two keys per score."""
    item_sizes = [getattr(getattr(value, "dtype", None), "itemsize", 8) for value in inputs]
    input_bytes = sum(
        _count_elements(value) * item_size
        for value, item_size in zip(inputs, item_sizes, strict=True)
    )
    return int(input_bytes + _count_elements(inputs[0]) * 2 * max(item_sizes[0], 4))


def _get_default_backend_name() -> str:
    return _backend_override.get() or _validate_backend_name(
        os.environ.get("GPUMETRICS_BACKEND") or "auto", "GPUMETRICS_BACKEND"
    )


def _validate_backend_name(name: str, setting_name: str) -> str:
    if name not in _BACKEND_NAMES:
        raise InputError(
            "unknown_backend",
            "{argument} must be 'auto', 'cpu' or 'cuda', not {value}.",
            argument=setting_name,
            value=repr(name),
        )
    return name


def _create_cuda_backend(device_id: int | None, library: str = "") -> "CudaBackend":
    from gpumetrics.backends.cuda.backend import CudaBackend

    return CudaBackend(device_id, library)


@functools.cache
def _diagnose_cuda(device_id: int | None) -> str | None:
    """Return the reason that CUDA is unavailable, or None after running a test kernel."""
    try:
        import cupy
    except Exception as error:  # A broken installation can raise more than ImportError.
        return f"CuPy could not be imported ({_get_first_line(error)}). {_INSTALL_HINT}"
    if tuple(map(int, cupy.__version__.split(".")[:2])) < (14, 1):
        return f"CuPy {cupy.__version__} is older than 14.1. {_INSTALL_HINT}"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return (
            f"No GPU was found ({_get_first_line(error)}). CUDA needs an NVIDIA GPU and its driver."
        )
    try:
        with _create_cuda_backend(device_id) as backend:
            backend.compute_value_ranges(backend.to_backend_array(np.ones(1, np.float32)))
    except MemoryError:  # The GPU works, and may have free memory by the next call.
        return None
    except Exception as error:
        return f"A test kernel did not run ({_get_first_line(error)}). {_INSTALL_HINT}"
    return None


def _get_first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip("= ")]
    return lines[0] if lines else type(error).__name__


@functools.cache
def _warn_once(message: str) -> None:
    emit_warning(message, RuntimeWarning)


if sys.platform != "win32":
    # A forked child cannot use the CUDA context of its parent.
    os.register_at_fork(after_in_child=_diagnose_cuda.cache_clear)
