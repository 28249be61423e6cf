// Passes over sorted keys: each segment's ranking sums, and the class counts of each distinct
// score.
// Specializations: KeyT; CountT.
//
// reduce_tile_states and scan_tile_prefixes run first. They give each tile its exclusive prefix
// within its segment.

#include "segmented_scan.cuh"

// One warp per tile.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
reduce_tile_states(SortedKeys sorted, ScanState<CountT>* tile_states) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  ScanState<CountT> state =
      scan_ties(sorted, sorted.get_tile(index), {}, [](const ScanState<CountT>&, KeyT) {});
  if (threadIdx.x % WARP_SIZE == 0) tile_states[index] = state;
}

// One warp per segment. Replaces the tiles' states by their exclusive scan.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
scan_tile_prefixes(SortedKeys sorted, ScanState<CountT>* tile_states, ScanState<CountT>* totals) {
  i64 segment = get_warp_index(), lane = threadIdx.x % WARP_SIZE;
  if (segment >= sorted.get_segment_count()) return;
  i64 end = sorted.get_first_tile(segment + 1);
  ScanState<CountT> prefix = {};
  for (i64 start = sorted.get_first_tile(segment); start < end;
       start += WARP_SIZE * ITEMS_PER_THREAD) {
    i64 first = start + lane * ITEMS_PER_THREAD;
    ScanState<CountT> loaded_states[ITEMS_PER_THREAD], sum = {}, aggregate;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      loaded_states[i] = first + i < end ? tile_states[first + i] : ScanState<CountT>{};
      sum = sum.combine_states(loaded_states[i]);
    }
    sum = prefix.combine_states(warp_exclusive_scan(sum, aggregate));
    prefix = prefix.combine_states(aggregate);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (first + i < end) tile_states[first + i] = sum;
      sum = sum.combine_states(loaded_states[i]);
    }
  }
  if (lane == 0) totals[segment] = prefix;
}

// The device side of backends.protocol.RankingSums.
struct RankingSums {
  CountT positives;
  CountT negatives;
  CountT twice_u_statistic;
  double precision_sum;
  double break_even_tp;
  double ks_numerator;

  __device__ void add(const RankingSums& other) {
    twice_u_statistic += other.twice_u_statistic;
    precision_sum += other.precision_sum;
    break_even_tp += other.break_even_tp;
    ks_numerator = fmax(ks_numerator, other.ks_numerator);
  }

  __device__ __forceinline__ void add(const ScanState<CountT>& tie) {
    twice_u_statistic += tie.open_negatives * (2 * tie.positives - tie.open_positives);
    double tp = tie.positives, fp = tie.negatives;
    ks_numerator = fmax(ks_numerator, fabs(tp * negatives - fp * positives));
    if (tie.open_positives == 0) return;
    double tie_positives = tie.open_positives, tie_size = tie_positives + tie.open_negatives;
    precision_sum += tie_positives * (tp / (tp + fp));
    double remaining_count = positives - (tp + fp - tie_size);
    if (remaining_count >= tie_size) {
      break_even_tp += tie_positives;
    } else if (remaining_count > 0) {
      break_even_tp += tie_positives * (remaining_count / tie_size);
    }
  }

  // Reduces over the warp, and stores the result.
  __device__ void store(RankingSums& destination) const {
    RankingSums sum = {positives,
                       negatives,
                       warp_sum(twice_u_statistic),
                       warp_sum(precision_sum),
                       warp_sum(break_even_tp),
                       warp_max(ks_numerator)};
    if (threadIdx.x % WARP_SIZE == 0) destination = sum;
  }
};

// The downsampled ROC curve in RankingSums. Nothing is written if step_count is 0.
struct CurveSamples {
  double (*points)[5];  // tp and fp before the tie, tp and fp after it, and its key's bits
  i64 step_count;

  __device__ __forceinline__ void add(const ScanState<CountT>& tie, KeyT key,
                                      const RankingSums& totals, i64 segment, double scale,
                                      double offset) const {
    auto compute_step = [&](double tp, double fp) {
      return (int)((tp * totals.negatives + fp * totals.positives) * scale + offset);
    };
    double tp = tie.positives, tp_before = tp - tie.open_positives;
    double fp = tie.negatives, fp_before = fp - tie.open_negatives;
    int step = compute_step(tp, fp);
    if (step == compute_step(tp_before, fp_before)) return;
    double* point = points[segment * (step_count + 1) + step];
    point[0] = tp_before, point[1] = fp_before, point[2] = tp, point[3] = fp;
    point[4] = __longlong_as_double(key);
  }
};

// One warp per tile.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_ranking_tiles(SortedKeys sorted, const ScanState<CountT>* tile_states,
                  const ScanState<CountT>* totals, RankingSums* tile_sums, CurveSamples samples,
                  double step_offset) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  RankingSums tile_sum = {totals[tile.segment].positives, totals[tile.segment].negatives};
  double pair_count = (double)tile_sum.positives * tile_sum.negatives;
  double step_scale = pair_count > 1e-290 ? samples.step_count / (2 * pair_count) : 0;
  scan_ties(sorted, tile, tile_states[index], [&](const ScanState<CountT>& tie, KeyT key) {
    tile_sum.add(tie);
    if (samples.step_count) samples.add(tie, key, tile_sum, tile.segment, step_scale, step_offset);
  });
  tile_sum.store(tile_sums[index]);
}

// One warp per segment. Unlike with atomics, the order of summation is deterministic.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
sum_ranking_segments(SortedKeys sorted, const RankingSums* tile_sums, RankingSums* segment_sums) {
  i64 segment = get_warp_index();
  if (segment >= sorted.get_segment_count()) return;
  i64 begin = sorted.get_first_tile(segment), end = sorted.get_first_tile(segment + 1);
  RankingSums sum = {tile_sums[begin].positives, tile_sums[begin].negatives};
#pragma unroll 8
  for (i64 index = begin + threadIdx.x % WARP_SIZE; index < end; index += WARP_SIZE) {
    sum.add(tile_sums[index]);
  }
  sum.store(segment_sums[segment]);
}

// One warp per tile. Writes each tie's key and class counts, from tie_offsets[segment] on.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
write_score_counts(SortedKeys sorted, const ScanState<CountT>* tile_states, const i64* tie_offsets,
                   KeyT* keys, CountT* positives, CountT* negatives) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  i64 first = tie_offsets[tile.segment];
  scan_ties(sorted, tile, tile_states[index], [=](const ScanState<CountT>& tie, KeyT key) {
    keys[first + tie.tie_count] = key;
    positives[first + tie.tie_count] = tie.open_positives;
    negatives[first + tie.tie_count] = tie.open_negatives;
  });
}
