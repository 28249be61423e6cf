// One pass of a stable LSD radix sort, which orders each column of keys by one digit.
// Specializations: KeyT; ValueT, the values of a key-value sort, or u8 for a keys-only sort.
//
// A block processes one chunk of a column. count_digits computes its digit histogram, and
// scatter_keys derives its output offsets from all the histograms. No block waits for another.

#include "common.cuh"

constexpr int RADIX = 1 << DIGIT_BITS;
constexpr int DIGITS_PER_THREAD = (RADIX + BLOCK_SIZE - 1) / BLOCK_SIZE;
constexpr int WARPS_PER_BLOCK = BLOCK_SIZE / WARP_SIZE;
constexpr bool HAS_VALUES = sizeof(ValueT) > 1;
constexpr int ITEM_BYTES = sizeof(KeyT) + HAS_VALUES * sizeof(ValueT);
constexpr int KEYS_PER_THREAD = ITEM_BYTES * MAX_KEYS_PER_THREAD < MAX_BYTES_PER_THREAD
                                    ? MAX_KEYS_PER_THREAD
                                    : MAX_BYTES_PER_THREAD / ITEM_BYTES;
constexpr int TILE_SIZE = BLOCK_SIZE * KEYS_PER_THREAD;

struct RadixPass {
  const KeyT* keys;
  KeyT* sorted_keys;
  const ValueT* values;  // null to use each key's index in its column as its value
  ValueT* sorted_values;
  ChunkGrid chunks;
  u32 (*chunk_counts)[RADIX];
  u32 (*group_counts)[RADIX];  // zeroed; the sums over each CHUNKS_PER_GROUP chunks
  i64 shift;  // earlier passes have sorted the bits below it
  u64 mask;

  __device__ __forceinline__ u32 get_digit(KeyT key) const {
    return (u32)(key >> (int)shift) & (u32)mask;
  }

  __device__ i64 get_group_count() const {
    return (chunks.chunks_per_column + CHUNKS_PER_GROUP - 1) / CHUNKS_PER_GROUP;
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
count_digits(RadixPass pass) {
  __shared__ u32 counts[RADIX];
  for (int digit = threadIdx.x; digit < RADIX; digit += BLOCK_SIZE) counts[digit] = 0;
  __syncthreads();

  const ChunkGrid& chunks = pass.chunks;
  const KeyT* keys = pass.keys + chunks.get_column() * chunks.row_count;
  i64 end = chunks.get_end();
#pragma unroll 2
  for (i64 first = chunks.get_begin() + threadIdx.x * ITEMS_PER_THREAD; first < end;
       first += BLOCK_SIZE * ITEMS_PER_THREAD) {
    ThreadItems<KeyT> loaded = load_items(keys, first, end);
    int valid_count = (int)min(end - first, (i64)ITEMS_PER_THREAD);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (i < valid_count) atomicAdd(&counts[pass.get_digit(loaded.items[i])], 1u);
    }
  }
  __syncthreads();

  u32* group_totals = pass.group_counts[chunks.get_column() * pass.get_group_count() +
                                        chunks.get_index() / CHUNKS_PER_GROUP];
  for (int digit = threadIdx.x; digit < RADIX; digit += BLOCK_SIZE) {
    pass.chunk_counts[blockIdx.x][digit] = counts[digit];
    if (counts[digit]) atomicAdd(&group_totals[digit], counts[digit]);
  }
}

// Calls visit(i, digit) for each digit that is assigned to this thread.
template <class Visit> __device__ __forceinline__ void for_each_thread_digit(Visit visit) {
#pragma unroll
  for (int i = 0; i < DIGITS_PER_THREAD; ++i) {
    if (int digit = threadIdx.x * DIGITS_PER_THREAD + i; digit < RADIX) visit(i, digit);
  }
}

// Replaces the counts of this thread's digits by their exclusive prefix sums over all digits.
__device__ __forceinline__ void scan_digit_counts(u32 (&counts)[DIGITS_PER_THREAD]) {
  u32 thread_sum = 0, total;
#pragma unroll
  for (u32 count : counts) thread_sum += count;
  u32 prefix = block_exclusive_sum(thread_sum, total);
#pragma unroll
  for (u32& count : counts) prefix += count, count = prefix - count;
}

// Computes, for each of this thread's digits, the output index in the column of the chunk's first
// key with that digit.
__device__ __forceinline__ void compute_output_offsets(const RadixPass& pass,
                                                       u32 (&output_offsets)[DIGITS_PER_THREAD]) {
  int group_count = pass.get_group_count(),
      chunk_group = pass.chunks.get_index() / CHUNKS_PER_GROUP;
  int index_in_group = pass.chunks.get_index() % CHUNKS_PER_GROUP;
  auto group_counts = pass.group_counts + pass.chunks.get_column() * group_count;
  u32 preceding[DIGITS_PER_THREAD] = {};
#pragma unroll 4
  for (int group = 0; group < group_count; ++group) {
    for_each_thread_digit([&](int i, int digit) {
      output_offsets[i] += group_counts[group][digit];
      if (group < chunk_group) preceding[i] += group_counts[group][digit];
    });
  }
#pragma unroll 4
  for (int distance = 1; distance <= index_in_group; ++distance) {
    for_each_thread_digit(
        [&](int i, int digit) { preceding[i] += pass.chunk_counts[blockIdx.x - distance][digit]; });
  }
  scan_digit_counts(output_offsets);
  for_each_thread_digit([&](int i, int) { output_offsets[i] += preceding[i]; });
}

// Counts each lane's digit, and returns its stable rank among the warp's keys with that digit.
__device__ __forceinline__ u32 rank_digit_in_warp(u32* counts, u32 digit) {
  u32 peer_mask = ALL_LANES, lane = threadIdx.x % WARP_SIZE;
#pragma unroll
  for (int bit = 0; bit < DIGIT_BITS; ++bit) {
    bool is_set = digit & 1 << bit;
    u32 votes = __ballot_sync(ALL_LANES, is_set);
    peer_mask &= is_set ? votes : ~votes;
  }
  u32 leader_lane = 31 - __clz(peer_mask), preceding = __popc(peer_mask & ((1u << lane) - 1)),
      previous_count = 0;
  if (lane == leader_lane) previous_count = atomicAdd(&counts[digit], preceding + 1);
  return __shfl_sync(ALL_LANES, previous_count, leader_lane) + preceding;
}

// A tile's digit counts and its sorted items are never live at the same time.
union SharedStorage {
  u32 counts[WARPS_PER_BLOCK][RADIX];
  struct {
    KeyT keys[TILE_SIZE];
    ValueT values[HAS_VALUES ? TILE_SIZE : 1];
  } sorted_tile;
};

// Sorts one tile at a time in shared memory, so that the stores of each digit's keys coalesce.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_SORT_BLOCKS - (ITEM_BYTES > 4))
scatter_keys(RadixPass pass) {
  __shared__ SharedStorage storage;
  __shared__ u32 scatter_offsets[RADIX];  // from a rank in the sorted tile to a column index
  auto& counts = storage.counts;
  auto& sorted_tile = storage.sorted_tile;

  u32 output_offsets[DIGITS_PER_THREAD] = {};
  compute_output_offsets(pass, output_offsets);
  i64 column_offset = pass.chunks.get_column() * pass.chunks.row_count;
  u32 end = (u32)pass.chunks.get_end();  // A 64-bit value would spill on sm_90.
  u32* warp_counts = counts[threadIdx.x / WARP_SIZE];
  int first = threadIdx.x / WARP_SIZE * WARP_SIZE * KEYS_PER_THREAD + threadIdx.x % WARP_SIZE;

  for (i64 begin = pass.chunks.get_begin(); begin < end; begin += TILE_SIZE) {
    const KeyT* tile = pass.keys + column_offset + begin;
    int size = (int)min(end - begin, (i64)TILE_SIZE), remaining_count = size - first;
    KeyT keys[KEYS_PER_THREAD];
    // A partial tile is padded with maximal keys, which sort last.
#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      keys[i] = i * WARP_SIZE < remaining_count ? (tile + first)[i * WARP_SIZE] : ~KeyT(0);
    }
    // Without values, keys that agree in all bits sorted so far need no stable rank, which is
    // costly.
    KeyT sorted_bits = (KeyT(1) << (int)pass.shift) - 1;
    bool allows_unstable_rank =
        !HAS_VALUES && size == TILE_SIZE && !((tile[0] ^ tile[TILE_SIZE - 1]) & sorted_bits);
    __syncthreads();
#pragma unroll
    for (int digit = 0; digit < RADIX; digit += WARP_SIZE) {
      warp_counts[digit + threadIdx.x % WARP_SIZE] = 0;
    }
    __syncwarp();

    // The upper 16 bits of a rank hold the key's digit, since register use limits occupancy.
    u32 ranks[KEYS_PER_THREAD];
    if (allows_unstable_rank) {
#pragma unroll
      for (int i = 0; i < KEYS_PER_THREAD; ++i) {
        u32 digit = pass.get_digit(keys[i]);
        ranks[i] = (digit << 16) + atomicAdd(&warp_counts[digit], 1u);
      }
    } else {
#pragma unroll
      for (int i = 0; i < KEYS_PER_THREAD; ++i) {
        u32 digit = pass.get_digit(keys[i]);
        ranks[i] = (digit << 16) + rank_digit_in_warp(warp_counts, digit);
      }
    }
    __syncthreads();

    u32 digit_offsets[DIGITS_PER_THREAD] = {};
    for_each_thread_digit([&](int i, int digit) {
#pragma unroll
      for (int warp = 0; warp < WARPS_PER_BLOCK; ++warp) digit_offsets[i] += counts[warp][digit];
    });
    scan_digit_counts(digit_offsets);
    for_each_thread_digit([&](int i, int digit) {
      u32 rank = digit_offsets[i];
#pragma unroll
      for (int warp = 0; warp < WARPS_PER_BLOCK; ++warp) {
        u32 count = counts[warp][digit];
        counts[warp][digit] = rank;
        rank += count;
      }
      scatter_offsets[digit] = output_offsets[i] - digit_offsets[i];
      output_offsets[i] += rank - digit_offsets[i];
    });
    __syncthreads();

#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      ranks[i] = (ranks[i] & 0xffff) + warp_counts[ranks[i] >> 16];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) sorted_tile.keys[ranks[i]] = keys[i];
    if constexpr (HAS_VALUES) {
      const ValueT* thread_values = pass.values + column_offset + begin + first;
      int loadable_count = pass.values ? remaining_count : 0;
      u32 first_index = (u32)begin + first;
      ValueT values[KEYS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < KEYS_PER_THREAD; ++i) {
        values[i] = i * WARP_SIZE < loadable_count ? thread_values[i * WARP_SIZE]
                                                   : first_index + i * WARP_SIZE;
      }
#pragma unroll
      for (int i = 0; i < KEYS_PER_THREAD; ++i) sorted_tile.values[ranks[i]] = values[i];
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      int rank = i * BLOCK_SIZE + threadIdx.x;
      if (rank >= size) break;
      KeyT key = sorted_tile.keys[rank];
      i64 target = column_offset + (scatter_offsets[pass.get_digit(key)] + rank);
      pass.sorted_keys[target] = key;
      if constexpr (HAS_VALUES) pass.sorted_values[target] = sorted_tile.values[rank];
    }
  }
}
