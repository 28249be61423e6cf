// Per-row losses of probabilities, summed over each segment.
// Specializations: BitsT, as wide as the probabilities, which are floats.

#include "histogram.cuh"
#include "binary_scores.cuh"

// A segment's output has each LossSum, then each CalibrationSum of each calibration bin.
enum LossSum { LOG_LOSS, SQUARED_ERROR, CLIPPED, SUM_COUNT };
enum CalibrationSum { NEGATIVES, POSITIVES, PROBABILITY, BIN_SUM_COUNT };

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_losses(BinaryScores input, double epsilon, int calibration_bin_count, double* totals) {
  GridStrideLoop loop(input.column_count, input.weights.resample_count);
  u32 bins_per_group = SUM_COUNT + BIN_SUM_COUNT * calibration_bin_count;
  u32 bin_count = bins_per_group * input.group_count;
  Histogram<double> histogram(totals + (i64)loop.output_index * bin_count, bin_count);
  MajorityBinCache<double> log_loss(histogram), squared_error(histogram), clipped(histogram);
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<BitsT> scores =
        load_items<BitsT>(input.scores, loop.column, first, input.row_count);
    ThreadItems<double> weights = input.weights.load<double>(loop.resample, first, input.row_count);
    ThreadItems<u32> groups = input.load_groups(first);
    u32 positive_mask = input.load_positive_mask(loop.column, first);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      double weight = weights.items[i];
      if (weight == 0) continue;
      bool is_positive = positive_mask >> i & 1;
      ProbabilityLosses losses(float_to_double(scores.items[i], input.get_score_kind()),
                               is_positive);
      u32 bin = bins_per_group * groups.items[i];
      log_loss.add(bin + LOG_LOSS, weight * losses.compute_log_loss(epsilon));
      squared_error.add(bin + SQUARED_ERROR, weight * losses.squared_error);
      if (losses.likelihood < epsilon) clipped.add(bin + CLIPPED, 1);
      if (calibration_bin_count == 0) continue;
      bin += SUM_COUNT + BIN_SUM_COUNT * min((int)(losses.probability * calibration_bin_count),
                                             calibration_bin_count - 1);
      histogram.add(bin + (is_positive ? POSITIVES : NEGATIVES), weight);
      histogram.add(bin + PROBABILITY, weight * losses.probability);
    }
  }
  log_loss.flush();
  squared_error.flush();
  clipped.flush();
  histogram.flush();
}
