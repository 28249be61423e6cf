"""Overrides the tuning constants, so that short input takes the code paths of long input."""

import contextlib

from gpumetrics.backends.cpu import backend as cpu
from gpumetrics.backends.cuda import launch, tuning

LONG_INPUT_CONSTANTS = {
    "MAX_KEYS_PER_THREAD": 2,
    "DIGIT_BITS": 6,
    "CHUNKS_PER_MULTIPROCESSOR": 4,
    "CHUNKS_PER_GROUP": 2,
    "CUPY_PASSES_PER_BYTE": 99,
    "MIN_SEPARATE_SORT_ROWS": 100,
    "BASE_KEY_BINS": 0,
    "ROWS_PER_KEY_BIN": 10**9,
}


@contextlib.contextmanager
def override_tuning(**constants):
    """Override `constants` inside the block. Kernels are recompiled on entry and on exit."""
    defaults = {name: getattr(tuning, name) for name in constants}
    try:
        _set_constants(constants)
        yield
    finally:
        _set_constants(defaults)


def count_any_keys(monkeypatch):
    """Make both backends use a key histogram whenever its size is within the limit."""
    monkeypatch.setattr(tuning, "BASE_KEY_BINS", 10**9)
    monkeypatch.setattr(cpu, "_MIN_HISTOGRAM_ROWS", 0)
    monkeypatch.setattr(cpu, "_MIN_ROWS_PER_HISTOGRAM_BIN", 1e-9)


def _set_constants(constants):
    vars(tuning).update(constants)
    launch._compile_module.cache_clear()
    launch._load_kernel.cache_clear()
