// Reductions over the class axis of scores, in any memory layout: see
// backends.protocol.RowReductions.
// Specializations: BitsT, as wide as the scores.

#include "float_bits.cuh"

constexpr int IGNORED_CLASS = -1, INVALID_CLASS = -2;
enum SumMode { NO_SUMS, SUM_SCORES, SUM_EXPONENTIALS };

// The rows form an (outer, inner) grid. The strides of `scores` and `labels` follow those two axes.
struct ClassScores {
  StridedArray scores;
  StridedArray labels;  // null where every row's class is 0
  i64 class_stride;
  i64 row_count;
  i64 inner_size;
  i64 class_count;
  i64 kind;
  i64 label_bytes;
  u64 label_limit;  // a label's bits are below this if it is a class
  i64 has_ignored_label;
  u64 ignored_label;
  i64 prefer_last_on_tie;  // whether a later class outranks the true class on an equal score
  i64 sum_mode;
  i64 lanes_per_row;  // a power of two, up to WARP_SIZE

  __device__ const char* get_row_address(const StridedArray& array, i64 row) const {
    i64 outer_index = inner_size == 1 ? row : (u32)row / (u32)inner_size;
    return array.data + outer_index * array.row_stride +
           (row - outer_index * inner_size) * array.column_stride;
  }

  __device__ int load_true_class(i64 row) const {
    if (!labels.data) return 0;
    const char* address = get_row_address(labels, row);
    u64 label = label_bytes == 1   ? *reinterpret_cast<const u8*>(address)
                : label_bytes == 2 ? *reinterpret_cast<const u16*>(address)
                : label_bytes == 4 ? *reinterpret_cast<const u32*>(address)
                                   : *reinterpret_cast<const u64*>(address);
    return has_ignored_label && label == ignored_label ? IGNORED_CLASS
           : label < label_limit                       ? (int)label
                                                       : INVALID_CLASS;
  }
};

// The reductions of a subset of a row's scores. Scores are to_ordered_bits() values.
struct RowReductions {
  Word<BitsT> maximum = 0;
  Word<BitsT> minimum = ~Word<BitsT>(0);
  int top_class = 0x7fffffff;
  int true_class_rank = 0;
  double shift = -0x1p1023;  // the running maximum that an online softmax subtracts
  double total = 0;
  double sum_of_squares = 0;

  __device__ __forceinline__ void rescale_sums(double new_shift) {
    double factor = compute_exp(fmin(shift - new_shift, 0.0));
    total *= factor, sum_of_squares *= factor * factor, shift = new_shift;
  }

  __device__ __forceinline__ void add(const ClassScores& input, const ThreadItems<BitsT>& loaded,
                                      int first, Word<BitsT> true_score, int true_class) {
    NumberKind kind = NumberKind(input.kind);
    int remaining_count = (int)input.class_count - first;
    ThreadItems<Word<BitsT>> ordered_scores;
    Word<BitsT> loaded_maximum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      Word<BitsT> ordered_score = ordered_scores.items[i] = to_ordered_bits(loaded.items[i], kind);
      loaded_maximum = max(loaded_maximum, ordered_score), minimum = min(minimum, ordered_score);
      bool wins_tie = input.prefer_last_on_tie ? first + i > true_class : first + i < true_class;
      true_class_rank += i < remaining_count &&
                         (ordered_score > true_score || (ordered_score == true_score && wins_tie));
    }
    if (loaded_maximum > maximum || top_class > first) {
      maximum = loaded_maximum;
#pragma unroll
      for (int i = ITEMS_PER_THREAD - 1; i >= 0; --i) {
        if (ordered_scores.items[i] == loaded_maximum) top_class = first + i;
      }
      if (input.sum_mode == SUM_EXPONENTIALS) {
        rescale_sums(to_double(from_ordered_bits<BitsT>(maximum, kind), kind));
      }
    }
    if (input.sum_mode == NO_SUMS) return;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      double term = to_double(loaded.items[i], kind);
      if (input.sum_mode == SUM_EXPONENTIALS) term = compute_exp(term - shift);
      if (i < remaining_count) total += term, sum_of_squares += term * term;
    }
  }

  // All-reduces over the lanes of a row.
  __device__ __forceinline__ void reduce_lanes(const ClassScores& input) {
    for (int distance = input.lanes_per_row / 2; distance > 0; distance /= 2) {
      auto shuffle = [=](auto field) { return __shfl_xor_sync(ALL_LANES, field, distance); };
      Word<BitsT> other_maximum = shuffle(maximum);
      int other_class = shuffle(top_class);
      if (other_maximum > maximum || (other_maximum == maximum && other_class < top_class)) {
        maximum = other_maximum, top_class = other_class;
      }
      minimum = min(minimum, shuffle(minimum)), true_class_rank += shuffle(true_class_rank);
      if (input.sum_mode == NO_SUMS) continue;
      if (input.sum_mode == SUM_EXPONENTIALS) rescale_sums(fmax(shift, shuffle(shift)));
      total += shuffle(total), sum_of_squares += shuffle(sum_of_squares);
    }
  }

  static __device__ __forceinline__ double to_double(BitsT bits, NumberKind kind) {
    return kind < FLOAT ? number_to_double(bits, kind) : float_to_double(bits, kind);
  }
};

// `integers` has shape (3, row_count), and `doubles` (5, row_count), or (3, row_count) without
// sums.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 3)
reduce_rows(ClassScores input, int* integers, double* doubles) {
  int lane = threadIdx.x & (input.lanes_per_row - 1);
  i64 row = ((i64)blockIdx.x * BLOCK_SIZE + threadIdx.x) >> __popc(input.lanes_per_row - 1),
      row_count = input.row_count;
  int true_class = row < row_count ? input.load_true_class(row) : IGNORED_CLASS;
  NumberKind kind = NumberKind(input.kind);
  RowReductions reductions;
  Word<BitsT> true_score = 0;
  if (true_class >= 0) {
    StridedArray scores = {input.get_row_address(input.scores, row), input.class_stride, 0};
    true_score = to_ordered_bits(
        *reinterpret_cast<const BitsT*>(scores.data + true_class * scores.row_stride), kind);
    for (int first = lane * ITEMS_PER_THREAD; first < input.class_count;
         first += input.lanes_per_row * ITEMS_PER_THREAD) {
      reductions.add(input, load_items<BitsT>(scores, 0, first, input.class_count), first,
                     true_score, true_class);
    }
  }
  reductions.reduce_lanes(input);
  if (row >= row_count || lane) return;

  auto decode_score = [&](Word<BitsT> ordered_score) {
    return true_class < 0 ? 0
                          : number_to_double(from_ordered_bits<BitsT>(ordered_score, kind), kind);
  };
  integers[row] = true_class;
  integers[row_count + row] = true_class < 0 ? true_class : reductions.top_class;
  integers[2 * row_count + row] = reductions.true_class_rank;
  doubles[row] = decode_score(true_score);
  doubles[row_count + row] = decode_score(reductions.maximum);
  doubles[2 * row_count + row] = decode_score(reductions.minimum);
  if (input.sum_mode == NO_SUMS) return;
  doubles[3 * row_count + row] = reductions.total;
  doubles[4 * row_count + row] = reductions.sum_of_squares;
}
