// Row weights: the caller's sample weights, times the multiplicities of a Poisson bootstrap.

#include "common.cuh"

struct Weights {
  StridedArray sample_weights;  // doubles, or null
  const u8* poisson_table;  // the table in backends/bootstrap.py, or null without resamples
  const u32* unit_codes;  // null where each row is a sampling unit
  u64 salt;
  i64 first_resample;
  i64 resample_count;  // 1 without resamples

  // Rows at or past `end` have a weight of 0.
  template <class CountT>
  __device__ __forceinline__ ThreadItems<BlockCount<CountT>> load(u32 resample, i64 first,
                                                                  i64 end) const {
    ThreadItems<BlockCount<CountT>> loaded;
#pragma unroll
    for (auto& weight : loaded.items) weight = 1;
    if constexpr (IS_WEIGHTED<CountT>) {
      if (sample_weights.data) loaded = load_items<double>(sample_weights, 0, first, end);
      if (poisson_table) {
        ThreadItems<u32> loaded_codes =
            unit_codes ? load_items(unit_codes, first, end) : ThreadItems<u32>{};
#pragma unroll
        for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
          loaded.items[i] *= draw_poisson(unit_codes ? loaded_codes.items[i] : (u32)first + i,
                                          first_resample + resample);
        }
      }
    }
    int valid_count = (int)min(end - first, (i64)ITEMS_PER_THREAD);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (i >= valid_count) loaded.items[i] = 0;
    }
    return loaded;
  }

  __device__ __forceinline__ u32 draw_poisson(u32 unit, u32 resample) const {
    u64 state = ((u64)(resample / POISSON_WINDOW) << 32 | unit) * 0x9e3779b97f4a7c15ull + salt;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
    state = (state ^ state >> 27) * 0x94d049bb133111ebull;
    return poisson_table[(state >> (64 - POISSON_TABLE_BITS)) + resample % POISSON_WINDOW];
  }
};
