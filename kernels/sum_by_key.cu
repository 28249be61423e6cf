// Scatter-adds of long float vectors, or of their squared differences from an origin.
// Specializations: BitsT, as wide as the floats.

#include "histogram.cuh"
#include "float_bits.cuh"

// Adds term(value, origin) of each element to the bin of its code. Null `origins` or `codes` are
// all 0.
template <class Term>
__device__ __forceinline__ void sum_terms_by_key(StridedArray values, StridedArray origins,
                                                 const u32* codes, i64 length, u32 bin_count,
                                                 double* totals, Term term) {
  Histogram<double> histogram(totals, bin_count);
  MajorityBinCache<double> cache(histogram);
  GridStrideLoop loop(1);
  for (i64 first = loop.first; first < length; first += loop.step) {
    ThreadItems<BitsT> loaded_values = load_items<BitsT>(values, 0, first, length);
    ThreadItems<BitsT> loaded_origins =
        origins.data ? load_items<BitsT>(origins, 0, first, length) : ThreadItems<BitsT>{};
    ThreadItems<u32> loaded_codes = codes ? load_items(codes, first, length) : ThreadItems<u32>{};
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
      if (first + i >= length) continue;
      cache.add(loaded_codes.items[i], term(float_to_double(loaded_values.items[i], FLOAT),
                                            float_to_double(loaded_origins.items[i], FLOAT)));
    }
  }
  cache.flush();
  histogram.flush();
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_by_key(StridedArray values, const u32* codes, i64 length, u32 bin_count, double* totals) {
  sum_terms_by_key(values, {}, codes, length, bin_count, totals,
                   [](double x, double) { return x; });
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
sum_squares_by_key(StridedArray values, StridedArray origins, const u32* codes, i64 length,
                   u32 bin_count, double* totals) {
  sum_terms_by_key(values, origins, codes, length, bin_count, totals,
                   [](double x, double origin) { return (x - origin) * (x - origin); });
}
