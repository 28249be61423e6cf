// Counts over pairs of true and predicted labels.
// Specializations: BitsT, as wide as the labels; CountT.

#include "histogram.cuh"
#include "weights.cuh"

struct LabelPairs {
  StridedArray true_labels;
  StridedArray predicted_labels;
  Weights weights;
  i64 row_count;
  u64 first_label;  // the bits of the label of class 0
  u64 class_count;
};

// Calls count_row(cache, true_class, predicted_class, weighted_count) for each row. A thread that
// reads a label outside the classes increments a flag after the last bin and stops, so a wrong
// guess at the class range is cheap.
template <class CountRow>
__device__ __forceinline__ void count_rows(const LabelPairs& input, CountT* totals, u32 bin_count,
                                           CountRow count_row) {
  GridStrideLoop loop(1, input.weights.resample_count);
  Histogram<CountT> histogram(totals + (i64)loop.output_index * bin_count, bin_count);
  MajorityBinCache<CountT> cache(histogram);
  bool has_invalid_label = false;
  for (i64 first = loop.first; first < input.row_count; first += loop.step) {
    ThreadItems<BitsT> true_classes =
        load_items<BitsT>(input.true_labels, 0, first, input.row_count);
    ThreadItems<BitsT> predicted_classes =
        load_items<BitsT>(input.predicted_labels, 0, first, input.row_count);
    auto weighted_counts = input.weights.load<CountT>(loop.resample, first, input.row_count);
    Word<BitsT> max_class = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      true_classes.items[i] -= (BitsT)input.first_label;
      predicted_classes.items[i] -= (BitsT)input.first_label;
      max_class = max(max_class, max((Word<BitsT>)true_classes.items[i],
                                     (Word<BitsT>)predicted_classes.items[i]));
    }
    has_invalid_label = max_class >= input.class_count;
    if (has_invalid_label) break;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      count_row(cache, true_classes.items[i], predicted_classes.items[i], weighted_counts.items[i]);
    }
  }
  if (__any_sync(ALL_LANES, has_invalid_label) && threadIdx.x % WARP_SIZE == 0) {
    atomicAdd(&totals[input.weights.resample_count * bin_count], CountT(1));
  }
  cache.flush();
  histogram.flush();
}

// Computes the confusion matrix, row-major.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
count_confusion_matrix(LabelPairs input, CountT* totals) {
  u32 class_count = input.class_count;
  count_rows(input, totals, class_count * class_count,
             [=](MajorityBinCache<CountT>& cache, u32 true_class, u32 predicted_class,
                 BlockCount<CountT> weighted_count) {
               cache.add(true_class * class_count + predicted_class, weighted_count);
             });
}

// Computes three rows of one bin per class: true positives, false negatives, false positives.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
count_class_outcomes(LabelPairs input, CountT* totals) {
  u32 class_count = input.class_count;
  count_rows(input, totals, 3 * class_count,
             [=](MajorityBinCache<CountT>& cache, u32 true_class, u32 predicted_class,
                 BlockCount<CountT> weighted_count) {
               cache.add(true_class == predicted_class ? true_class : class_count + true_class,
                         weighted_count);
               if (true_class != predicted_class) {
                 cache.add(2 * class_count + predicted_class, weighted_count);
               }
             });
}
