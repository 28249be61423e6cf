// Min/max reductions of up to three arrays in one launch, which can also copy the arrays.

#include "float_bits.cuh"

// Every field is encoded as a maximum, so that zeroed memory is the identity of the reduction.
enum RangeField {
  MAXIMUM,
  INVERTED_MINIMUM,
  NEGATED_MIN_MAGNITUDE,
  HAS_FRACTION,
  NEGATED_LOWEST_BIT,
  FIELD_COUNT
};

struct RangeInput {
  StridedArray values;
  i64 row_count;
  i64 column_count;
  i64 item_bytes;
  i64 kind;
  char* copy_destination;  // null, or a buffer for a single column
  u64* maxima;
  i64 block_count;  // 0 where there is no array
};

template <class BitsT, bool IS_FLOAT>
__device__ __forceinline__ void reduce_array(const RangeInput& array, const GridStrideLoop& loop,
                                             u64* maxima) {
  NumberKind kind = IS_FLOAT ? FLOAT : array.kind == SIGNED ? SIGNED : UNSIGNED;
  Word<BitsT> thread_maxima[FIELD_COUNT] = {}, used_bits = 0;
  for (i64 first = loop.first; first < array.row_count; first += loop.step) {
    ThreadItems<BitsT> loaded =
        load_items<BitsT>(array.values, loop.column, first, array.row_count);
    if (array.copy_destination) {
      store_items(reinterpret_cast<BitsT*>(array.copy_destination), first, array.row_count, loaded);
    }
#pragma unroll
    for (BitsT bits : loaded.items) {
      Word<BitsT> ordered_bits = to_ordered_bits(bits, kind);
      thread_maxima[MAXIMUM] = max(thread_maxima[MAXIMUM], ordered_bits);
      thread_maxima[INVERTED_MINIMUM] = max(thread_maxima[INVERTED_MINIMUM], ~ordered_bits);
      if (!IS_FLOAT) continue;
      // Negation wraps around, which excludes zero from the maximum.
      thread_maxima[NEGATED_MIN_MAGNITUDE] =
          max(thread_maxima[NEGATED_MIN_MAGNITUDE], 0 - get_magnitude(bits));
      used_bits |= get_magnitude(bits);
    }
    if (IS_FLOAT && !thread_maxima[HAS_FRACTION]) {
#pragma unroll
      for (BitsT bits : loaded.items) {
        double value = float_to_double(bits, NumberKind(array.kind));
        thread_maxima[HAS_FRACTION] |= floor(value) != value;
      }
    }
  }
  thread_maxima[NEGATED_LOWEST_BIT] = 0 - (used_bits & (0 - used_bits));
#pragma unroll
  for (int i = 0; i < FIELD_COUNT; ++i) {
    u64 value = warp_max(thread_maxima[i]);
    if (threadIdx.x % WARP_SIZE == 0) atomicMax(&maxima[i], value);
  }
}

// The grid has the blocks of `first`, then those of `second` and `third`.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 4)
reduce_value_ranges(RangeInput first, RangeInput second, RangeInput third) {
  __shared__ u64 maxima[FIELD_COUNT];
  if (threadIdx.x < FIELD_COUNT) maxima[threadIdx.x] = 0;
  __syncthreads();

  RangeInput array = first;
  u32 block_index = blockIdx.x;
  if (block_index >= array.block_count) block_index -= array.block_count, array = second;
  if (block_index >= array.block_count) block_index -= array.block_count, array = third;
  GridStrideLoop loop(array.column_count, 1, block_index, array.block_count);
  switch (array.kind < FLOAT ? array.item_bytes : -array.item_bytes) {
    case 1: reduce_array<u8, false>(array, loop, maxima); break;
    case 2: reduce_array<u16, false>(array, loop, maxima); break;
    case 4: reduce_array<u32, false>(array, loop, maxima); break;
    case 8: reduce_array<u64, false>(array, loop, maxima); break;
    case -2: reduce_array<u16, true>(array, loop, maxima); break;
    case -4: reduce_array<u32, true>(array, loop, maxima); break;
    default: reduce_array<u64, true>(array, loop, maxima);
  }
  __syncthreads();
  if (threadIdx.x < FIELD_COUNT) atomicMax(&array.maxima[threadIdx.x], maxima[threadIdx.x]);
}
