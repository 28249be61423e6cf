// Each row's placement: see backends.protocol.Ranking. Runs after scan_tile_prefixes.
// Specializations: KeyT. CountT is u64.

#include "segmented_scan.cuh"

// One warp per tile. `row_indices` has the row of each key, and a column has `row_count` keys.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
compute_placements(SortedKeys sorted, const ScanState<CountT>* tile_states, const u32* row_indices,
                   i64 row_count, u32* placements) {
  i64 index = get_warp_index();
  if (index >= sorted.get_tile_count()) return;
  Tile tile = sorted.get_tile(index);
  u32* column = placements + tile.begin / row_count * row_count;
  KeyT cached_key = 1;  // No negative has an odd key.
  u32 tied_positives = 0;
  scan_keys(
      sorted, tile, tile_states[index],
      [&](const ScanState<CountT>& state, KeyT key, i64 key_index, bool ends_tie) {
        // The negatives of a tie sort first, so only they need a forward search.
        if (key & 1) {
          column[row_indices[key_index]] = 2 * state.negatives - state.open_negatives;
          return;
        }
        if (!ends_tie && key != cached_key) {
          i64 first_positive = find_upper_bound(sorted.keys, key, key_index, tile.segment_end);
          tied_positives =
              find_upper_bound(sorted.keys, key | 1, first_positive - 1, tile.segment_end) -
              first_positive;
          cached_key = key;
        }
        column[row_indices[key_index]] = 2 * state.positives + (ends_tie ? 0 : tied_positives);
      });
}
