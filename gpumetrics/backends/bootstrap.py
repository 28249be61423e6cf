"""Poisson bootstrap weights, which both backends derive identically and never store.

A sampling unit is a row or a cluster of rows. Its weights in 64 consecutive resamples are a window
into one shuffled table of Poisson(1) counts. A hash of the seed, the unit and the window index
gives the window's start, so one hash and one copy yield 64 weights. A *lane* is the index of a
resample within its window.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW_SIZE = 64
TABLE_BITS = 16
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Resamples(NamedTuple):
    """A range of bootstrap resamples, and the hash salt that determines their weights."""

    salt: int
    indices: range
    clusters: Any = None  # each row's unit as uint32; None if each row is a unit

    @classmethod
    def from_seed(cls, seed: int, resample_count: int) -> "Resamples":
        salt = np.random.SeedSequence(seed).generate_state(1, np.uint64).item()
        return cls(salt, range(resample_count))

    def list_windows(self) -> list[tuple[int, slice]]:
        """Return the index of each window, with the slice of its lanes that `indices` covers."""
        start, stop = self.indices.start, self.indices.stop
        return [
            (
                window_start // WINDOW_SIZE,
                slice(max(start - window_start, 0), min(stop - window_start, WINDOW_SIZE)),
            )
            for window_start in range(start - start % WINDOW_SIZE, stop, WINDOW_SIZE)
        ]

    def compute_window_starts(self, units: NDArray[Any], window: int) -> NDArray[np.int64]:
        """Return each unit's offset into the Poisson table. Must match kernels/weights.cuh."""
        hashes = hash_splitmix64(units.astype(np.uint64) | np.uint64(window << 32), self.salt)
        return (hashes >> (64 - TABLE_BITS)).view(np.int64)


@functools.cache
def get_poisson_table() -> NDArray[np.uint8]:
    """Return shuffled counts with Poisson(1) frequencies.

    The first window is repeated at the end, so that no window wraps around.
    """
    size = 1 << TABLE_BITS
    scaled_cdf = np.cumsum([size / math.e / math.factorial(count) for count in range(12)])
    counts = scaled_cdf.searchsorted(np.arange(size) + 0.5).astype(np.uint8)
    shuffled = counts[hash_splitmix64(np.arange(size, dtype=np.uint64), 0).argsort()]
    return np.concatenate([shuffled, shuffled[:WINDOW_SIZE]])


def hash_splitmix64(counters: NDArray[np.uint64], salt: int) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash without its final xorshift, which changes only low bits."""
    state = counters * _GOLDEN_GAMMA + np.uint64(salt)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed: NDArray[np.uint64] = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed
