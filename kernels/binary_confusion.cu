// The 2 x 2 confusion matrix of each segment at one threshold.
// Specializations: BitsT, as wide as the scores; CountT.

#include "histogram.cuh"
#include "binary_scores.cuh"

// `threshold` is the to_ordered_bits() value of the lowest score that is predicted positive.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
count_binary_confusion(BinaryScores input, u64 threshold, CountT* totals) {
  GridStrideLoop loop(input.column_count, input.weights.resample_count);
  u32 bin_count = 4 * input.group_count;
  Histogram<CountT> histogram(totals + (i64)loop.output_index * bin_count, bin_count);
  MajorityBinCache<CountT> cache(histogram);
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<BitsT> scores =
        load_items<BitsT>(input.scores, loop.column, first, input.row_count);
    auto weighted_counts = input.weights.load<CountT>(loop.resample, first, input.row_count);
    ThreadItems<u32> groups = input.load_groups(first);
    u32 positive_mask = input.load_positive_mask(loop.column, first);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      bool is_predicted_positive =
          to_ordered_bits(scores.items[i], input.get_score_kind()) >= (Word<BitsT>)threshold;
      cache.add(4 * groups.items[i] + 2 * (positive_mask >> i & 1) + is_predicted_positive,
                weighted_counts.items[i]);
    }
  }
  cache.flush();
  histogram.flush();
}
