// The exact conversion of floats to double, subnormals included.
// Specializations: BitsT, as wide as the floats.

#include "float_bits.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
convert_to_float64(StridedArray floats, i64 row_count, int kind, double* doubles) {
  GridStrideLoop loop(1);
  for (i64 first = loop.first; first < row_count; first += loop.step) {
    ThreadItems<BitsT> loaded = load_items<BitsT>(floats, 0, first, row_count);
    ThreadItems<double> converted;
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      converted.items[i] = number_to_double(loaded.items[i], NumberKind(kind));
    }
    store_items(doubles, first, row_count, converted);
  }
}
