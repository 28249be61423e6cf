// Influence values of metrics over a ranking: see backends.protocol.Ranking.
// Specializations: KeyT; CountT.
//
// Both kernels run after scan_tile_prefixes in ranking_sums.cu, with one warp per tile. A segment's
// ties are numbered from the offset of its keys, so that sizing their tables needs no
// synchronization.

#include "sampling_units.cuh"
#include "segmented_scan.cuh"

// The terms of the influence values that all rows with one score share.
struct alignas(32) ScoreInfluence {
  double twice_u_statistic[2];  // of a negative, and of a positive
  double precision;
};

// Returns the mean of min(x, limit), for x uniform on [center - half_width, center + half_width].
__device__ __forceinline__ double compute_clipped_mean(double center, double half_width,
                                                       double limit) {
  double overlap = half_width - fabs(center - limit);
  return fmin(center, limit) - (overlap > 0 ? overlap * overlap / (4 * half_width) : 0);
}

// `curve_limits` has a tp and an fp for each segment, or is null. A row's weight enters the
// precision of its tie and of all later ones. `negative_terms` and `positive_terms` are zeroed, and
// receive what a negative subtracts from a tie's precision sum and what a positive adds to it.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
compute_score_influences(SortedKeys sorted, const ScanState<CountT>* tile_states,
                         const ScanState<CountT>* totals, const double* curve_limits,
                         ScoreInfluence* score_influences, double* negative_terms,
                         double* positive_terms) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  i64 first = sorted.get_offset(tile.segment);
  CountT negatives = totals[tile.segment].negatives;
  scan_ties(sorted, tile, tile_states[index], [=](const ScanState<CountT>& tie, KeyT) {
    double predicted_positives = tie.positives + tie.negatives,
           scale = predicted_positives > 1e-290 ? 1 / predicted_positives : 0;
    double precision = tie.positives * scale, positive_fraction = tie.open_positives * scale;
    double twice_positives_above = 2 * tie.positives - tie.open_positives;
    double twice_negatives_above = 2 * tie.negatives - tie.open_negatives;
    if (curve_limits) {
      twice_positives_above = compute_clipped_mean(twice_positives_above, tie.open_positives,
                                                   2 * curve_limits[2 * tile.segment]);
      twice_negatives_above = compute_clipped_mean(twice_negatives_above, tie.open_negatives,
                                                   2 * curve_limits[2 * tile.segment + 1]);
    }
    score_influences[first + tie.tie_count] = {
        {twice_positives_above, 2.0 * negatives - twice_negatives_above}, precision};
    if (!negative_terms) return;
    negative_terms[first + tie.tie_count] = positive_fraction * precision;
    positive_terms[first + tie.tie_count] = positive_fraction * (tie.negatives * scale);
  });
}

// `negative_terms` and `positive_terms` are now prefix sums, or null if no gradient depends on
// precision.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_rank_influences(SortedKeys sorted, const ScanState<CountT>* tile_states,
                    const ScoreInfluence* score_influences, const double* negative_terms,
                    const double* positive_terms, const u32* row_indices, SamplingUnits units) {
  Histogram<double> histogram(units.totals, units.get_shared_bin_count());
  if (i64 index = get_warp_index(); index < sorted.get_tile_count()) {
    Tile tile = sorted.get_tile(index);
    i64 first = sorted.get_offset(tile.segment);
    const double* weights = reinterpret_cast<const double*>(sorted.weights.sample_weights.data);
    scan_keys(sorted, tile, tile_states[index],
              [&](const ScanState<CountT>& state, KeyT key, i64 key_index, bool) {
                bool is_positive = key & 1;
                i64 tie = first + state.tie_count;
                double derivatives[] = {1, score_influences[tie].twice_u_statistic[is_positive], 0};
                if (negative_terms) {
                  const double* prefix_sums = is_positive ? positive_terms : negative_terms;
                  double suffix_sum =
                      prefix_sums[tile.segment_end - 1] - (tie ? prefix_sums[tie - 1] : 0);
                  derivatives[2] =
                      is_positive ? score_influences[tie].precision + suffix_sum : -suffix_sum;
                }
                units.add(histogram, tile.segment, is_positive, row_indices[key_index],
                          weights ? weights[key_index] : 1, derivatives);
              });
  }
  histogram.flush();
}
