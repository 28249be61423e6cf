"""Runs CUDA sources and CuPy launch code on the CPU, checking every memory access.

Install it with ``sys.modules["cupy"] = tests.emulator.cupy``. The environment variable
``EMULATOR_SEED`` seeds the order of blocks and threads, which differs at every launch, and picks
the byte that fills fresh memory.

Copies from pinned memory complete as late as stream order allows. It does not model speed,
the order between several streams, weak memory ordering or the real CuPy's behaviour.
"""

from .activity import record
from .kernel import KernelFault, seed_launch_order
from .stream import HostMemoryRaceError, synchronize
from .toolchain import CompileError

__all__ = [
    "CompileError",
    "HostMemoryRaceError",
    "KernelFault",
    "record",
    "seed_launch_order",
    "synchronize",
]
