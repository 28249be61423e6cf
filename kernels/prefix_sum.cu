// A monotonic inclusive prefix sum of non-negative doubles.
//
// A parallel scan rounds each prefix along a different path, so one can be less than its
// predecessor, and a curve would step backwards. Here each thread adds its items sequentially, and
// clamps the results to the prefix sums of the threads' totals, which the same two kernels compute
// recursively.

#include "common.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
sum_thread_items(const double* values, i64 size, double* sums) {
  GridStrideLoop loop(1);
  for (i64 first = loop.first; first < size; first += loop.step) {
    ThreadItems<double> loaded = load_items(values, first, size);
    double sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) sum += first + i < size ? loaded.items[i] : 0;
    sums[first / ITEMS_PER_THREAD] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
scan_thread_items(const double* values, i64 size, const double* thread_prefixes, double* totals) {
  GridStrideLoop loop(1);
  for (i64 first = loop.first; first < size; first += loop.step) {
    ThreadItems<double> loaded = load_items(values, first, size);
    double total = first ? thread_prefixes[first / ITEMS_PER_THREAD - 1] : 0,
           limit = thread_prefixes[first / ITEMS_PER_THREAD];
#pragma unroll
    for (double& items : loaded.items) items = total = fmin(total + items, limit);
    store_items(totals, first, size, loaded);
  }
}
