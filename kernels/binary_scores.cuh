// Columns of scores with binary labels: the device side of backends.protocol.BinaryScores.

#include "float_bits.cuh"
#include "weights.cuh"

struct BinaryScores {
  StridedArray scores;
  StridedArray labels;
  Weights weights;
  const u32* group_codes;  // null when all rows are one group
  i64 row_count;
  i64 column_count;
  i64 group_count;
  i64 score_kind;
  i64 label_bytes;
  u64 positive_label;  // the bits of the positive label of column 0
  u64 positive_label_step;  // the increment of positive_label per column

  __device__ NumberKind get_score_kind() const { return NumberKind(score_kind); }

  // Returns a mask in which bit i is set if row first + i is positive.
  __device__ __forceinline__ u32 load_positive_mask(i64 column, i64 first) const {
    switch (label_bytes) {
      case 1: return match_labels<u8>(column, first);
      case 2: return match_labels<u16>(column, first);
      case 4: return match_labels<u32>(column, first);
      default: return match_labels<u64>(column, first);
    }
  }

  __device__ __forceinline__ ThreadItems<u32> load_groups(i64 first) const {
    return group_codes ? load_items(group_codes, first, row_count) : ThreadItems<u32>{};
  }

  template <class Label> __device__ __forceinline__ u32 match_labels(i64 column, i64 first) const {
    ThreadItems<Label> loaded = load_items<Label>(labels, column, first, row_count);
    Word<Label> column_label = positive_label + column * positive_label_step;
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) mask |= (u32)(loaded.items[i] == column_label) << i;
    return mask;
  }
};

// One row's score, clamped to [0, 1], and its losses.
struct ProbabilityLosses {
  double probability;
  double likelihood;  // of the row's true class
  double squared_error;

  __device__ __forceinline__ ProbabilityLosses(double score, bool is_positive)
      : probability(fmin(fmax(score, 0.0), 1.0)),
        likelihood(is_positive ? probability : 1 - probability),
        squared_error((is_positive - probability) * (is_positive - probability)) {}

  __device__ __forceinline__ double compute_log_loss(double epsilon) const {
    return -compute_log(fmin(fmax(likelihood, epsilon), 1 - epsilon));
  }
};
