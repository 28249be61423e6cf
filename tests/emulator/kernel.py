"""The emulated `cupy.RawModule`: checks a launch against the kernel, then runs it."""

import ctypes
import operator
import random
import threading
from ctypes import POINTER, c_bool, c_char, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from . import activity, devices, memory, stream, toolchain
from .array import ndarray

MAX_THREADS = 1024
MAX_BLOCKS = 2**22  # The runtime numbers all threads of a grid in 32 bits.
MAX_SHARED_BYTES = 48 * 1024
PADDING_ALLOWANCE = 64  # The linker may pad the start of shared memory.

_runtime_load_lock = threading.Lock()
_launch_seeds = random.Random(memory.SEED)


def seed_launch_order(test_id: str) -> None:
    """Make the thread order of later launches depend only on `test_id` and `EMULATOR_SEED`."""
    _launch_seeds.seed(f"{memory.SEED} {test_id}")


class KernelFault(RuntimeError):
    """A kernel did something that is undefined on a GPU."""


class Parameter(ctypes.Structure):
    """Mirrors dialect.h."""

    _fields_ = (("is_pointer", c_bool), ("kind", c_char), ("size", c_uint))

    def pack(self, argument: Any) -> bytes | None:
        """Return the bytes that CuPy would pass, or None if the kernel would misread them."""
        if self.is_pointer:
            if argument is None:
                return bytes(c_void_p())
            if not isinstance(argument, ndarray) or not argument.flags.c_contiguous:
                return None
            if argument.device.id != devices.getDevice():
                return None
            is_compatible = self.kind == b"V" or self._matches(argument.dtype)
            return bytes(c_void_p(argument.data.ptr)) if is_compatible else None
        if type(argument) in (bool, int, float):
            argument = np.dtype(type(argument)).type(argument)
        is_struct = isinstance(argument, np.ndarray) and argument.size == 1 and self.kind == b"V"
        if (isinstance(argument, np.generic) or is_struct) and self._matches(argument.dtype):
            return argument.tobytes()
        return None

    def _matches(self, dtype: np.dtype) -> bool:
        kinds = {b"u": "ub", b"e": "iu"}.get(self.kind, self.kind.decode())
        return dtype.kind in kinds and dtype.itemsize == self.size

    def __str__(self) -> str:
        name = {b"V": "struct", b"e": "enum"}.get(self.kind)
        name = f"{self.size}-byte {name}" if name else np.dtype(f"{self.kind.decode()}{self.size}")
        return f"a contiguous device array of {name}" if self.is_pointer else f"a scalar {name}"


class KernelDescription(ctypes.Structure):
    """Mirrors `Kernel` in dialect.h."""

    _fields_ = (
        ("run", c_void_p),
        ("parameters", POINTER(Parameter)),
        *((name, c_uint) for name in ("parameter_count", "max_threads")),
        *((name, c_size_t) for name in ("image", "shared_begin", "shared_end")),
    )


class Launch(ctypes.Structure):
    """Mirrors runtime.cpp."""

    _fields_ = (
        *((name, c_void_p) for name in ("run", "arguments", "allocations")),
        *((name, c_size_t * 2) for name in ("constants", "shared")),
        *((name, c_uint) for name in ("allocation_count", "blocks", "threads", "seed", "poison")),
        ("fault_site", c_size_t),
        ("fault", c_char * 256),
    )


class RawKernel:
    def __init__(self, code: str, name: str, options: tuple[str, ...]) -> None:
        self.name = name
        with _runtime_load_lock:
            self._runtime = toolchain.load_runtime()
        self._path = toolchain.build_kernel(code, name, options)
        self._kernel = KernelDescription.in_dll(ctypes.CDLL(str(self._path)), "emulator_kernel")
        shared_bytes = self._kernel.shared_end - self._kernel.shared_begin
        if shared_bytes > MAX_SHARED_BYTES + PADDING_ALLOWANCE:
            raise toolchain.CompileError(f"{name} needs more than 48 KB of shared memory")

    def __call__(
        self, grid: tuple[int], block: tuple[int], args: tuple[Any, ...], *, shared_mem: int = 0
    ) -> None:
        if shared_mem:
            raise ValueError(f"{self.name}: dynamic shared memory is not supported")
        blocks = self._validate_dimension("grid", grid, MAX_BLOCKS)
        threads = self._validate_dimension("block", block, MAX_THREADS)
        if threads > (bound := self._kernel.max_threads):
            raise ValueError(f"{self.name}: {threads} threads exceed __launch_bounds__({bound})")
        buffers = self._pack(args)
        activity.record_launch(self.name)
        # The stream executes one operation at a time, which the runtime's global state requires.
        allocations = memory.get_live_buffers()
        stream.submit_operation(lambda: self._run(blocks, threads, buffers, allocations))

    def _validate_dimension(self, name: str, shape: tuple[int], limit: int) -> int:
        if not isinstance(shape, tuple) or len(shape) != 1 or not 1 <= shape[0] <= limit:
            raise ValueError(f"{self.name}: the {name} must be (1,) to ({limit},), not {shape}")
        return operator.index(shape[0])

    def _pack(self, args: tuple[Any, ...]) -> list[ctypes.Array]:
        parameters = self._kernel.parameters[: self._kernel.parameter_count]
        if len(args) != len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        buffers = []
        for index, (parameter, argument) in enumerate(zip(parameters, args, strict=True)):
            packed = parameter.pack(argument)
            if packed is None:
                raise TypeError(
                    f"{self.name}: args[{index}] must be {parameter}, "
                    f"not {_describe_type(argument)}"
                )
            buffers.append(ctypes.create_string_buffer(packed))
        return buffers

    def _run(
        self, blocks: int, threads: int, buffers: list[ctypes.Array], allocations: list[np.ndarray]
    ) -> None:
        kernel = self._kernel
        arguments = (c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        address_ranges = np.array(memory.get_address_ranges(allocations), np.uintp)
        launch = Launch(
            run=kernel.run,
            arguments=ctypes.addressof(arguments),
            allocations=address_ranges.ctypes.data,
            allocation_count=len(address_ranges),
            constants=(kernel.image, kernel.shared_begin),
            shared=(kernel.shared_begin, kernel.shared_end),
            blocks=blocks,
            threads=threads,
            seed=_launch_seeds.getrandbits(32),
            poison=memory.POISON,
        )
        self._runtime.emulator_launch(ctypes.byref(launch))
        if launch.fault:
            block, thread = (
                c_uint.in_dll(self._runtime, index).value for index in ("blockIdx", "threadIdx")
            )
            # The site is a return address: the call is the instruction before it.
            lines = toolchain.resolve_source_lines(self._path, launch.fault_site - 1 - kernel.image)
            raise KernelFault(
                f"{self.name}, block {block}, thread {thread}: {launch.fault.decode()} ({lines})"
            )


class RawModule:
    def __init__(self, *, code: str, options: tuple[str, ...] = ()) -> None:
        self.code = code
        self.options = options

    def get_function(self, name: str) -> RawKernel:
        return RawKernel(self.code, name, self.options)


def _describe_type(argument: Any) -> str:
    if isinstance(argument, ndarray):
        layout = "contiguous" if argument.flags.c_contiguous else "strided"
        return f"a {layout} device array of {argument.dtype}"
    if isinstance(argument, np.void):
        return f"a {argument.itemsize}-byte struct"
    return f"{type(argument).__module__}.{type(argument).__name__}"
