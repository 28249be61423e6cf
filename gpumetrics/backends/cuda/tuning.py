"""Tuning constants of the kernels and their launches."""

from gpumetrics.backends import bootstrap

WARP_SIZE = 32
# Threads per block.
BLOCK_SIZE = 256
# Consecutive rows that a thread loads at a time: two 16-byte loads of float32.
ITEMS_PER_THREAD = 8
# A block's histogram: 100 x 100 counts, within the 48 KB limit on static shared memory.
HISTOGRAM_BYTES = 40_000
# A small histogram has up to 2**MAX_REPLICA_BITS replicas of each bin, to reduce atomic contention.
MAX_REPLICA_BITS = 8
# Blocks of a grid-stride loop per multiprocessor: enough loads in flight to saturate the bus.
BLOCKS_PER_MULTIPROCESSOR = 16
# Maximum tiles of sorted keys per multiprocessor. It is low, as one warp scans their states.
TILES_PER_MULTIPROCESSOR = 64

# Maximum key bits per pass of the radix sort.
DIGIT_BITS = 9
# Limits on the keys, and on the bytes of keys and values, that a thread holds in a pass.
MAX_KEYS_PER_THREAD = 16
MAX_BYTES_PER_THREAD = 144
# Resident blocks per multiprocessor in a keys-only pass over 32-bit keys. Others have one less.
MIN_SORT_BLOCKS = 4
# Chunks of a pass per multiprocessor, and the chunks whose digit counts are summed as one group.
CHUNKS_PER_MULTIPROCESSOR = 12
CHUNKS_PER_GROUP = 32
# CuPy's keys-only sort takes as long as this many radix passes per byte of a key.
CUPY_PASSES_PER_BYTE = 0.75
# From this row count on, a single column saturates the GPU in CuPy's sort.
MIN_CUPY_SORT_ROWS = 1 << 21
# Columns this long are sorted separately. Shorter ones share a sort, with the column in the key.
MIN_SEPARATE_SORT_ROWS = 1 << 13

# A histogram replaces the sort if it has at most BASE_KEY_BINS + scores // ROWS_PER_KEY_BIN bins.
BASE_KEY_BINS = 1 << 13
ROWS_PER_KEY_BIN = 256

# From this many rows of class scores per multiprocessor on, a lane makes several loads per row.
ROWS_PER_MULTIPROCESSOR = 256
LOADS_PER_LANE = 4

# Scores per sort: at most 4 GB of keys and sort buffers, without weights.
MAX_BATCH_ELEMENTS = 1 << 28
# A confusion matrix up to this size is copied to the host together with its invalid-label flag.
MAX_HOST_MATRIX_ELEMENTS = 1 << 16
# Elements per block of `map_row_blocks`, whose temporaries are float64.
MAP_BLOCK_ELEMENTS = 1 << 26

# From this size on, several threads fill the pinned staging buffers of an upload.
MIN_PARALLEL_UPLOAD_BYTES = 1 << 23
STAGING_BUFFER_BYTES = 1 << 22
# From this size on, temporary memory for a call on PyTorch's tensors comes from PyTorch.
MIN_PYTORCH_ALLOCATION_BYTES = 1 << 20
# Free memory that CuPy's pool may retain after a call on another library's input.
MAX_CACHED_POOL_BYTES = 1 << 27


def get_kernel_constants() -> dict[str, int]:
    """Return the constants that are declared ahead of every kernel source, by their CUDA names."""
    return {
        "WARP_SIZE": WARP_SIZE,
        "BLOCK_SIZE": BLOCK_SIZE,
        "ITEMS_PER_THREAD": ITEMS_PER_THREAD,
        "HISTOGRAM_BYTES": HISTOGRAM_BYTES,
        "MAX_REPLICA_BITS": MAX_REPLICA_BITS,
        "DIGIT_BITS": DIGIT_BITS,
        "MAX_KEYS_PER_THREAD": MAX_KEYS_PER_THREAD,
        "MAX_BYTES_PER_THREAD": MAX_BYTES_PER_THREAD,
        "MIN_SORT_BLOCKS": MIN_SORT_BLOCKS,
        "CHUNKS_PER_GROUP": CHUNKS_PER_GROUP,
        "POISSON_WINDOW": bootstrap.WINDOW_SIZE,
        "POISSON_TABLE_BITS": bootstrap.TABLE_BITS,
    }
