// Sums the rows' influence values by sampling unit and metric: see backends.protocol.SamplingUnits.

#include "histogram.cuh"

struct SamplingUnits {
  const u32* codes;  // null where each row is a unit
  const double* leverage_corrections;  // null where all are 1
  i64 unit_count;
  i64 metric_count;
  const double* gradients;  // by segment, class, metric and sum
  double* totals;  // by unit and metric, so that a row's atomics share a sector

  // `derivatives` has the derivative of each sum with respect to the row's weight.
  template <int SUM_COUNT>
  __device__ __forceinline__ void add(Histogram<double>& histogram, i64 segment, bool is_positive,
                                      u32 row, double weight,
                                      const double (&derivatives)[SUM_COUNT]) const {
    if (leverage_corrections) weight *= leverage_corrections[row];
    u32 first_bin = (codes ? codes[row] : row) * metric_count;
    const double* gradient = gradients + (2 * segment + is_positive) * metric_count * SUM_COUNT;
    for (int metric = 0; metric < metric_count; ++metric, gradient += SUM_COUNT) {
      double influence = 0;
#pragma unroll
      for (int sum_index = 0; sum_index < SUM_COUNT; ++sum_index) {
        influence += gradient[sum_index] * derivatives[sum_index];
      }
      if (influence == 0) continue;
      if (uses_shared_memory()) {
        histogram.add(first_bin + metric, weight * influence);
      } else {
        atomicAdd(&totals[first_bin + metric], weight * influence);
      }
    }
  }

  // With few units, atomics on global memory would contend for the same addresses.
  __device__ bool uses_shared_memory() const {
    return unit_count * metric_count <= HISTOGRAM_BYTES / sizeof(double);
  }
  __device__ u32 get_shared_bin_count() const {
    return uses_shared_memory() ? unit_count * metric_count : 1;
  }
};
