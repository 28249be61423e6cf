// A segmented scan over sorted keys, in which ties are the inner segments. Needs KeyT and CountT.
//
// A tie is a maximal run of keys in one segment that differ at most in the label bit. The keys are
// split into tiles at each multiple of 2^tile_bits and at each segment's start, and one warp scans
// one tile. A tile may begin or end inside a tie: its initial ScanState carries the open tie.
//
// Each resample scans the same keys. Its segments and tiles are numbered after the previous one's.

#include "weights.cuh"

// The weighted counts of a range of keys. combine_states is the scan's associative operator.
template <class T> struct ScanState {
  T positives;
  T negatives;
  T open_positives;  // after the last tie that ended
  T open_negatives;
  Word<T> tie_count;  // of the ties that ended

  template <class U>
  __device__ __forceinline__ ScanState combine_states(const ScanState<U>& next) const {
    return {positives + next.positives, negatives + next.negatives,
            (next.tie_count ? T(0) : open_positives) + next.open_positives,
            (next.tie_count ? T(0) : open_negatives) + next.open_negatives,
            tie_count + next.tie_count};
  }

  template <class Shuffle> __device__ __forceinline__ ScanState map_fields(Shuffle shuffle) const {
    return {shuffle(positives), shuffle(negatives), shuffle(open_positives),
            shuffle(open_negatives), shuffle(tie_count)};
  }
};

// Returns the combined state of the preceding lanes, and stores that of the warp in `aggregate`.
template <class T>
__device__ __forceinline__ ScanState<T> warp_exclusive_scan(ScanState<T> state,
                                                            ScanState<T>& aggregate) {
  int lane = threadIdx.x % WARP_SIZE;
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    ScanState<T> preceding =
        state.map_fields([=](auto x) { return __shfl_up_sync(ALL_LANES, x, distance); });
    if (lane >= distance) state = preceding.combine_states(state);
  }
  aggregate = state.map_fields([](auto x) { return __shfl_sync(ALL_LANES, x, WARP_SIZE - 1); });
  ScanState<T> prefix = state.map_fields([](auto x) { return __shfl_up_sync(ALL_LANES, x, 1); });
  return lane ? prefix : ScanState<T>{};
}

struct Tile {
  i64 segment;
  i64 begin;
  i64 end;
  i64 segment_end;
  u32 resample;
};

struct SortedKeys {
  const KeyT* keys;
  Weights weights;  // in the order of the keys
  const i64* offsets;  // where each segment starts and the last one ends, or null
  i64 segment_length;  // of every segment, where there are no offsets
  i64 segments_per_resample;
  i64 tiles_per_resample;
  i64 tile_bits;  // log2 of the tile size

  __device__ i64 get_offset(i64 segment) const {
    return offsets ? offsets[segment] : segment * segment_length;
  }
  __device__ i64 get_segment_count() const {
    return segments_per_resample * weights.resample_count;
  }
  __device__ i64 get_tile_count() const { return tiles_per_resample * weights.resample_count; }

  __device__ i64 get_first_tile(i64 segment) const {
    return segment / segments_per_resample * tiles_per_resample +
           get_first_tile_in_resample(segment % segments_per_resample);
  }

  __device__ Tile get_tile(i64 index) const {
    i64 resample = index / tiles_per_resample, segment = 0;
    index -= resample * tiles_per_resample;
    for (i64 upper = segments_per_resample; upper - segment > 1;) {
      i64 middle = (segment + upper) / 2;
      (get_first_tile_in_resample(middle) <= index ? segment : upper) = middle;
    }
    i64 start = (index - segment) << tile_bits, segment_end = get_offset(segment + 1);
    return {resample * segments_per_resample + segment, max(start, get_offset(segment)),
            min(start + (1ll << tile_bits), segment_end), segment_end, (u32)resample};
  }

  __device__ i64 get_first_tile_in_resample(i64 segment) const {
    return segment + (get_offset(segment) >> tile_bits);
  }
};

__device__ __forceinline__ i64 get_warp_index() {
  return ((i64)blockIdx.x * BLOCK_SIZE + threadIdx.x) / WARP_SIZE;
}

// Returns the first index after `start_index` whose key exceeds `bound`. Most ties are short, so it
// uses exponential search.
__device__ __forceinline__ i64 find_upper_bound(const KeyT* keys, KeyT bound, i64 start_index,
                                                i64 end) {
  i64 step = 1;
  for (; start_index + step < end && keys[start_index + step] <= bound; step *= 2) {
    start_index += step;
  }
  for (step /= 2; step > 0; step /= 2) {
    if (start_index + step < end && keys[start_index + step] <= bound) start_index += step;
  }
  return start_index + 1;
}

// Returns the first index up to `start_index` from which all keys before `start_index` are at least
// `bound`, by backward exponential search.
__device__ __forceinline__ i64 find_lower_bound(const KeyT* keys, KeyT bound, i64 begin,
                                                i64 start_index) {
  i64 step = 1;
  auto is_in_range = [&] {
    return start_index - step >= begin && keys[start_index - step] >= bound;
  };
  for (; is_in_range(); step *= 2) start_index -= step;
  for (step /= 2; step > 0; step /= 2) {
    if (is_in_range()) start_index -= step;
  }
  return start_index;
}

// One lane's consecutive keys, masked to a tile.
struct LaneKeys {
  using LaneCount = BlockCount<CountT>;

  ThreadItems<KeyT> keys = {};
  ThreadItems<double> weights = {};
  u32 positives = 0;  // bit i describes key i, and is 0 for a key outside the tile
  u32 negatives = 0;
  u32 tie_ends = 0;

  __device__ __forceinline__ LaneKeys(const SortedKeys& sorted, const Tile& tile, i64 first) {
    if (first >= tile.end) return;
    keys = load_items(sorted.keys, first, tile.segment_end);
    KeyT next = sorted.keys[min(first + ITEMS_PER_THREAD, tile.segment_end - 1)];
    if constexpr (IS_WEIGHTED<CountT>) {
      weights = sorted.weights.load<double>(tile.resample, first, tile.end);
    }
#pragma unroll
    for (int i = ITEMS_PER_THREAD - 1; i >= 0; --i) {
      positives = positives << 1 | (u32)(keys.items[i] & 1);
      tie_ends = tie_ends << 1 | ((keys.items[i] ^ next) > 1);
      next = keys.items[i];
    }
    if (tile.segment_end - first <= ITEMS_PER_THREAD) {
      tie_ends |= 1u << (tile.segment_end - 1 - first);
    }
    u32 tile_mask =
        (1u << min(tile.end - first, (i64)ITEMS_PER_THREAD)) - (1u << max(tile.begin - first, 0ll));
    negatives = ~positives & tile_mask;
    positives &= tile_mask;
    tie_ends &= tile_mask;
  }

  // Returns the weighted count of the keys whose bits are set in `mask`.
  __device__ __forceinline__ LaneCount sum_weights(u32 mask) const {
    if constexpr (!IS_WEIGHTED<CountT>) return __popc(mask);
    LaneCount sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) sum += mask >> i & 1 ? weights.items[i] : 0;
    return sum;
  }

  __device__ __forceinline__ LaneCount get_weight(u32 mask, int i) const {
    if constexpr (IS_WEIGHTED<CountT>) return mask >> i & 1 ? weights.items[i] : 0;
    return mask >> i & 1;
  }

  __device__ __forceinline__ ScanState<LaneCount> compute_state() const {
    u32 open_mask = ~0u << (32 - __clz(tie_ends));
    return {sum_weights(positives), sum_weights(negatives), sum_weights(positives & open_mask),
            sum_weights(negatives & open_mask), (u32)__popc(tie_ends)};
  }
};

// Calls visit(state, key, key_index, ends_tie) for each key of the tile, in the lane that holds it.
// `state` is the inclusive scan, starting from `prefix`. Returns the state after the tile.
template <class Visit>
__device__ __forceinline__ ScanState<CountT> scan_keys(const SortedKeys& sorted, const Tile& tile,
                                                       ScanState<CountT> prefix, Visit visit) {
  if (tile.begin == tile.end) return prefix;
  for (i64 start = tile.begin & -ITEMS_PER_THREAD; start < tile.end;
       start += WARP_SIZE * ITEMS_PER_THREAD) {
    i64 first = start + threadIdx.x % WARP_SIZE * ITEMS_PER_THREAD;
    LaneKeys lane_keys(sorted, tile, first);
    ScanState<LaneKeys::LaneCount> aggregate;
    ScanState<CountT> state =
        prefix.combine_states(warp_exclusive_scan(lane_keys.compute_state(), aggregate));
    prefix = prefix.combine_states(aggregate);
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      CountT positive_weight = lane_keys.get_weight(lane_keys.positives, i);
      CountT negative_weight = lane_keys.get_weight(lane_keys.negatives, i);
      state = state.combine_states(
          ScanState<CountT>{positive_weight, negative_weight, positive_weight, negative_weight, 0});
      bool ends_tie = lane_keys.tie_ends >> i & 1;
      if ((lane_keys.positives | lane_keys.negatives) >> i & 1) {
        visit(state, lane_keys.keys.items[i], first + i, ends_tie);
      }
      if (ends_tie) state = state.combine_states(ScanState<CountT>{0, 0, 0, 0, 1});
    }
  }
  return prefix;
}

// Calls visit(state, key) at the last key of each tie, where the open counts are those of the tie.
template <class Visit>
__device__ __forceinline__ ScanState<CountT> scan_ties(const SortedKeys& sorted, const Tile& tile,
                                                       ScanState<CountT> prefix, Visit visit) {
  return scan_keys(sorted, tile, prefix,
                   [&](const ScanState<CountT>& state, KeyT key, i64, bool ends_tie) {
                     if (ends_tie) visit(state, key);
                   });
}
