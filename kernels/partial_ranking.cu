// Threshold queries, partial ROC areas and DCG over sorted keys: see backends.protocol.Ranking.
// Specializations: KeyT; CountT.
//
// find_tile_optima and sum_partial_areas run after scan_tile_prefixes in ranking_sums.cu.

#include "segmented_scan.cuh"

// A ratio of linear functions of tp and fp. It avoids fused multiply-add, to round as NumPy does.
struct CountRatio {
  double numerator_tp, numerator_fp, denominator_tp, denominator_fp, denominator_constant;

  __device__ __forceinline__ double evaluate(double true_positives, double false_positives) const {
    auto dot = [=](double a, double b) {
      return __dadd_rn(__dmul_rn(a, true_positives), __dmul_rn(b, false_positives));
    };
    return dot(numerator_tp, numerator_fp) /
           __dadd_rn(dot(denominator_tp, denominator_fp), denominator_constant);
  }
};

// A constrained argmax: the device side of backends.protocol.ThresholdQuery.
struct ThresholdQuery {
  CountRatio objective;
  CountRatio constraint;
  double min_constraint;
};

// The counts at one threshold, and its objective. A tp + fp of 0 means that no threshold qualifies.
struct OperatingPoint {
  double tp, fp, positives, negatives;
  u64 key;
  double objective;

  // On equal objectives the highest score, which has the lowest key, wins. Sums of weights round,
  // so they are compared with a relative tolerance.
  __device__ __forceinline__ void keep_better(const OperatingPoint& other) {
    bool is_equal =
        other.objective == objective ||
        (IS_WEIGHTED<CountT> && fabs(other.objective - objective) < 1e-12 * fabs(objective));
    bool is_better = is_equal ? other.key < key : other.objective > objective;
    if (other.tp + other.fp > 0 && (tp + fp == 0 || is_better)) *this = other;
  }

  // Reduces over the warp, and stores the optimum.
  __device__ void store(OperatingPoint& destination) {
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
      auto shuffle = [=](auto field) { return __shfl_xor_sync(ALL_LANES, field, distance); };
      keep_better({shuffle(tp), shuffle(fp), shuffle(positives), shuffle(negatives), shuffle(key),
                   shuffle(objective)});
    }
    if (threadIdx.x % WARP_SIZE == 0) destination = *this;
  }
};

// One warp per tile and query. Adjacent warps share a tile, and so its keys in the cache. Each
// segment has `query_count` queries, and with a `query_stride` of 0 all segments share them.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, IS_WEIGHTED<CountT> ? 1 : 2)
find_tile_optima(SortedKeys sorted, const ScanState<CountT>* tile_states,
                 const ThresholdQuery* queries, i64 query_count, i64 query_stride,
                 OperatingPoint* optima) {
  i64 index = get_warp_index() / query_count;
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  ThresholdQuery query = queries[tile.segment * query_stride + get_warp_index() % query_count];
  OperatingPoint best = {};
  scan_ties(sorted, tile, tile_states[index], [&](const ScanState<CountT>& tie, KeyT key) {
    double tp = tie.positives, fp = tie.negatives;
    if (tie.open_positives + tie.open_negatives == 0) return;
    if (!(query.constraint.evaluate(tp, fp) >= query.min_constraint)) return;
    double objective = query.objective.evaluate(tp, fp);
    if (objective != objective) return;
    best.keep_better(
        {tp, fp, (double)tie.open_positives, (double)tie.open_negatives, key, objective});
  });
  best.store(optima[get_warp_index()]);
}

// One warp per segment and query.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
find_segment_optima(SortedKeys sorted, const OperatingPoint* tile_optima, i64 query_count,
                    OperatingPoint* optima) {
  i64 segment = get_warp_index() / query_count, query = get_warp_index() % query_count;
  if (segment >= sorted.get_segment_count()) return;
  OperatingPoint best = {};
  i64 end = sorted.get_first_tile(segment + 1);
#pragma unroll 4
  for (i64 index = sorted.get_first_tile(segment) + threadIdx.x % WARP_SIZE; index < end;
       index += WARP_SIZE) {
    best.keep_better(tile_optima[index * query_count + query]);
  }
  best.store(optima[get_warp_index()]);
}

// One warp per tile. Sums the area under tp against fp, up to `max_fpr` of the negatives.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_partial_areas(SortedKeys sorted, const ScanState<CountT>* tile_states,
                  const ScanState<CountT>* totals, double max_fpr, double* tile_sums) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  ScanState<CountT> prefix = tile_states[index];
  double limit = max_fpr * totals[tile.segment].negatives, area = 0;
  if (prefix.negatives - prefix.open_negatives < limit) {
    scan_ties(sorted, tile, prefix, [&](const ScanState<CountT>& tie, KeyT) {
      double width = tie.open_negatives, used_width = fmin(limit - (tie.negatives - width), width);
      if (used_width <= 0) return;
      area += used_width * (tie.positives - tie.open_positives * (1 - used_width / (2 * width)));
    });
  }
  area = warp_sum(area);
  if (threadIdx.x % WARP_SIZE == 0) tile_sums[index] = area;
}

// One warp per tile. `discounts` has the prefix sums, from 0, of the discounts of the first
// `discount_count` ranks. `gains` is indexed by row, or null where each positive has a gain of 1.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
sum_discounted_gains(SortedKeys sorted, const double* discounts, i64 discount_count,
                     const double* gains, const u32* row_indices, double* tile_sums) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  const KeyT* keys = sorted.keys;
  i64 begin = sorted.get_offset(tile.segment);
  KeyT last_counted = keys[min(begin + discount_count, tile.segment_end) - 1] | 1;
  KeyT cached_key = 0;  // No positive has an even key.
  double discount = 0, sum = 0;
  for (i64 key_index = tile.begin + threadIdx.x % WARP_SIZE;
       key_index < tile.end && keys[key_index] <= last_counted; key_index += WARP_SIZE) {
    KeyT key = keys[key_index];
    if (!(key & 1)) continue;
    if (key != cached_key) {
      i64 tie_begin = find_lower_bound(keys, key ^ 1, begin, key_index) - begin;
      i64 tie_end = find_upper_bound(keys, key, key_index, tile.segment_end) - begin;
      discount =
          (discounts[min(tie_end, discount_count)] - discounts[tie_begin]) / (tie_end - tie_begin);
      cached_key = key;
    }
    sum += gains ? discount * gains[row_indices[key_index]] : discount;
  }
  sum = warp_sum(sum);
  if (threadIdx.x % WARP_SIZE == 0) tile_sums[index] = sum;
}

// One warp per segment. Unlike with atomics, the order of summation is deterministic.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
reduce_tile_sums(SortedKeys sorted, const double* tile_sums, double* sums) {
  i64 segment = get_warp_index();
  if (segment >= sorted.get_segment_count()) return;
  double sum = 0;
  i64 end = sorted.get_first_tile(segment + 1);
#pragma unroll 8
  for (i64 index = sorted.get_first_tile(segment) + threadIdx.x % WARP_SIZE; index < end;
       index += WARP_SIZE) {
    sum += tile_sums[index];
  }
  sum = warp_sum(sum);
  if (threadIdx.x % WARP_SIZE == 0) sums[segment] = sum;
}
