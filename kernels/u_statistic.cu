// The counts that give the Mann-Whitney U of an unweighted ROC AUC, in one pass over sorted keys.
// Specializations: KeyT. CountT is u64.
//
// A positive outranks the keys after it, minus the positives among them, and ties with the
// negatives of its score, which directly precede it. Neither count needs the prefix of a tile.

#include "segmented_scan.cuh"

enum CountField { POSITIVES, KEYS_AFTER_POSITIVES, TIED_PAIRS, FIELD_COUNT };

// Returns the number of negatives before a tile that tie with its first key.
__device__ __forceinline__ u32 count_preceding_negatives(const SortedKeys& sorted,
                                                         const Tile& tile) {
  i64 segment_begin = sorted.get_offset(tile.segment);
  KeyT positive_key = sorted.keys[tile.begin] | 1;
  return find_lower_bound(sorted.keys, positive_key, segment_begin, tile.begin) -
         find_lower_bound(sorted.keys, positive_key ^ 1, segment_begin, tile.begin);
}

// One warp per tile. The sums are integers, so the order of the atomics does not matter.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 4)
count_u_statistic(SortedKeys sorted, u64* counts) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  if (tile.begin == tile.end) return;
  u32 lane = threadIdx.x % WARP_SIZE, carried_negatives = count_preceding_negatives(sorted, tile);
  u64 lane_counts[FIELD_COUNT] = {};
  for (i64 start = tile.begin & -ITEMS_PER_THREAD; start < tile.end;
       start += WARP_SIZE * ITEMS_PER_THREAD) {
    i64 first = start + lane * ITEMS_PER_THREAD;
    LaneKeys lane_keys(sorted, tile, first);

    // A lane's incoming open negatives are those since the last lane in which a tie ended.
    u32 open_negatives = lane_keys.compute_state().open_negatives,
        inclusive_sum = warp_inclusive_sum(open_negatives);
    u32 tie_end_lanes = __ballot_sync(ALL_LANES, lane_keys.tie_ends) & ((1u << lane) - 1);
    u32 closed_negatives = __shfl_sync(ALL_LANES, inclusive_sum - open_negatives,
                                       tie_end_lanes ? 31 - __clz(tie_end_lanes) : 0);
    u32 negatives =
        inclusive_sum - open_negatives + (tie_end_lanes ? 0 - closed_negatives : carried_negatives);

    u32 index_sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      negatives += lane_keys.negatives >> i & 1;
      if (lane_keys.positives >> i & 1) lane_counts[TIED_PAIRS] += negatives, index_sum += i;
      if (lane_keys.tie_ends >> i & 1) negatives = 0;
    }
    carried_negatives = __shfl_sync(ALL_LANES, negatives, WARP_SIZE - 1);
    u32 positives = __popc(lane_keys.positives);
    lane_counts[POSITIVES] += positives;
    lane_counts[KEYS_AFTER_POSITIVES] +=
        (u64)positives * (tile.segment_end - 1 - first) - index_sum;
  }
#pragma unroll
  for (int i = 0; i < FIELD_COUNT; ++i) {
    u64 sum = warp_sum(lane_counts[i]);
    if (lane == 0) atomicAdd(&counts[tile.segment * FIELD_COUNT + i], sum);
  }
}
