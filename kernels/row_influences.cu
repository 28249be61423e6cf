// Influence values of metrics over confusion counts and losses: see backends.protocol.Backend.
// Specializations: BitsT, as wide as the scores.

#include "binary_scores.cuh"
#include "sampling_units.cuh"

// `threshold` is as in binary_confusion.cu. An `epsilon` of 0 means that no gradient uses log loss.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_row_influences(BinaryScores input, u64 threshold, double epsilon, SamplingUnits units) {
  Histogram<double> histogram(units.totals, units.get_shared_bin_count());
  GridStrideLoop loop(input.column_count);
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<BitsT> scores =
        load_items<BitsT>(input.scores, loop.column, first, input.row_count);
    ThreadItems<double> weights = input.weights.load<double>(0, first, input.row_count);
    ThreadItems<u32> groups = input.load_groups(first);
    u32 positive_mask = input.load_positive_mask(loop.column, first);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (weights.items[i] == 0) continue;
      bool is_positive = positive_mask >> i & 1;
      bool is_predicted_positive =
          to_ordered_bits(scores.items[i], input.get_score_kind()) >= (Word<BitsT>)threshold;
      ProbabilityLosses losses(number_to_double(scores.items[i], input.get_score_kind()),
                               is_positive);
      double derivatives[] = {1, (double)is_predicted_positive,
                              epsilon ? losses.compute_log_loss(epsilon) : 0, losses.squared_error,
                              losses.probability};
      units.add(histogram, loop.column * input.group_count + groups.items[i], is_positive,
                first + i, weights.items[i], derivatives);
    }
  }
  histogram.flush();
}
