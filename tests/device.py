"""Finds out whether the tests have a GPU, and offers CuPy or the emulator's stand-in for it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

# In another process, because the stand-in cannot replace a CuPy that is already imported.
_PROBE = [sys.executable, "-c", "import cupy; assert cupy.cuda.runtime.getDeviceCount()"]
IS_REAL = subprocess.run(_PROBE, capture_output=True).returncode == 0
CAN_EMULATE = sys.platform == "linux" and shutil.which("g++") is not None

if IS_REAL:
    import cupy
else:
    from tests.emulator import cupy

    sys.modules["cupy"] = cupy

needs_gpu = pytest.mark.skipif(not IS_REAL, reason="needs a GPU")
needs_emulator = pytest.mark.skipif(IS_REAL or not CAN_EMULATE, reason="needs the emulator")


def skip_without_cuda():
    if not (IS_REAL or CAN_EMULATE):
        pytest.skip("needs a GPU, or Linux and g++ for the emulator")


def allocate_pinned_array(values):
    """Return a copy of the NumPy array `values` in pinned host memory."""
    buffer = np.frombuffer(cupy.cuda.alloc_pinned_memory(values.nbytes), np.uint8, values.nbytes)
    pinned = buffer.view(values.dtype).reshape(values.shape)
    pinned[...] = values
    return pinned


def describe_device():
    if IS_REAL:
        return f"GPU ({cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()})"
    return (
        "emulated" if CAN_EMULATE else "not tested (no GPU, and no emulator without Linux and g++)"
    )
