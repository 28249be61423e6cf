// Packs each score and its label into one sort key, in the layout of backends/sort_keys.py.
// Specializations: BitsT, as wide as the scores; KeyT, u32 or u64; CountT.

#include "histogram.cuh"
#include "binary_scores.cuh"

struct KeyLayout {
  u64 max_ordered_bits;  // of the highest score
  u64 zero_gap;
  i64 unused_bit_count;
  i64 score_bit_count;
  i64 column_step;  // the segment in a key is column * column_step + group

  __device__ __forceinline__ ThreadItems<KeyT> pack_items(const BinaryScores& input, i64 column,
                                                          i64 first) const {
    ThreadItems<BitsT> scores = load_items<BitsT>(input.scores, column, first, input.row_count);
    ThreadItems<u32> groups = input.load_groups(first);
    u32 positive_mask = input.load_positive_mask(column, first);
    ThreadItems<KeyT> keys;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      KeyT segment = column * column_step + groups.items[i];
      KeyT descending_offset =
          ((Word<BitsT>)max_ordered_bits -
           to_ordered_bits(scores.items[i], input.get_score_kind(), zero_gap)) >>
          (int)unused_bit_count;
      keys.items[i] =
          (segment << (int)score_bit_count | descending_offset) << 1 | (positive_mask >> i & 1);
    }
    return keys;
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, sizeof(BitsT) == 8 ? 3 : 4)
pack_keys(BinaryScores input, KeyLayout layout, KeyT* keys) {
  GridStrideLoop loop(input.column_count);
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<KeyT> packed = layout.pack_items(input, loop.column, first);
    store_items(keys + loop.column * input.row_count, first, input.row_count, packed);
  }
}

// Computes a histogram of each column's keys, which replaces the sort if few keys are possible.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE,
                                             sizeof(KeyT) == 8 || IS_WEIGHTED<CountT> ? 2 : 3)
count_keys(BinaryScores input, KeyLayout layout, u32 bin_count, CountT* counts) {
  GridStrideLoop loop(input.column_count);
  Histogram<CountT> histogram(counts + loop.column * bin_count, bin_count);
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<KeyT> packed = layout.pack_items(input, loop.column, first);
    auto weighted_counts = input.weights.load<CountT>(0, first, input.row_count);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (weighted_counts.items[i] != 0) histogram.add(packed.items[i], weighted_counts.items[i]);
    }
  }
  histogram.flush();
}
