// A privatized histogram: each block adds weighted counts in shared memory, then to a global array.

#include "common.cuh"

// If the bins fit in shared memory, each has a counter, or several replicas that reduce contention.
// Otherwise the counters are a direct-mapped cache without eviction: a counter is tagged with the
// first bin that hashes to it, and any other bin goes to global memory. Frequent bins tend to occur
// first, so they get a counter.
template <class CountT> class Histogram {
 public:
  using Counter = BlockCount<CountT>;

  // Every thread of the block must call this, and later flush().
  __device__ Histogram(CountT* totals, u32 bin_count) : totals(totals), bin_count(bin_count) {
    __shared__ Counter shared_counters[CAPACITY];
    counters = shared_counters;
    while (replica_bits < MAX_REPLICA_BITS && (u64)bin_count << (replica_bits + 1) <= CAPACITY) {
      ++replica_bits;
    }
    for (u32 counter = threadIdx.x; counter < get_counter_count(); counter += BLOCK_SIZE) {
      counters[counter] = 0;
      if (is_cache()) get_tags()[counter] = EMPTY_TAG;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add(u32 bin, Counter weighted_count) {
    if (!is_cache()) {
      atomicAdd(&counters[bin << replica_bits | (threadIdx.x & ((1 << replica_bits) - 1))],
                weighted_count);
      return;
    }
    u32 counter = __umulhi(bin * 0x9e3779b1u, CACHE_CAPACITY);
    u32 tag = static_cast<volatile u32*>(get_tags())[counter];
    if (tag == EMPTY_TAG) tag = atomicCAS(&get_tags()[counter], EMPTY_TAG, bin);
    if (tag == bin || tag == EMPTY_TAG) {
      atomicAdd(&counters[counter], weighted_count);
    } else {
      atomicAdd(&totals[bin], (CountT)weighted_count);
    }
  }

  __device__ void flush() {
    __syncthreads();
    u32 replica_count = 1 << replica_bits;
    for (u32 index = threadIdx.x; index < get_counter_count() >> replica_bits;
         index += BLOCK_SIZE) {
      Counter sum = 0;
      for (u32 replica = 0; replica < replica_count; ++replica) {
        sum += counters[index * replica_count + (index + replica) % replica_count];
      }
      if (sum != 0) atomicAdd(&totals[is_cache() ? get_tags()[index] : index], (CountT)sum);
    }
  }

 private:
  static constexpr u32 CAPACITY = HISTOGRAM_BYTES / sizeof(Counter);
  static constexpr u32 CACHE_CAPACITY = HISTOGRAM_BYTES / (sizeof(Counter) + sizeof(u32));
  static constexpr u32 EMPTY_TAG = 0xffffffffu;

  CountT* totals;
  u32 bin_count;
  Counter* counters;
  u32 replica_bits = 0;

  __device__ bool is_cache() const { return bin_count > CAPACITY; }
  __device__ u32 get_counter_count() const {
    return is_cache() ? CACHE_CAPACITY : bin_count << replica_bits;
  }
  __device__ u32* get_tags() const { return reinterpret_cast<u32*>(counters + CACHE_CAPACITY); }
};

// A per-thread cache in front of a histogram. It accumulates the candidate of a Boyer-Moore
// majority vote in a register, so rows that nearly all fall in one bin need almost no atomics.
template <class CountT> class MajorityBinCache {
 public:
  __device__ explicit MajorityBinCache(Histogram<CountT>& histogram) : histogram(histogram) {}

  __device__ __forceinline__ void add(u32 bin, BlockCount<CountT> weighted_count) {
    if (bin == majority_bin) {
      sum += weighted_count;
      ++votes;
      return;
    }
    if (--votes < 0) {
      swap(bin, majority_bin);
      swap(weighted_count, sum);
      votes = 0;
    }
    histogram.add(bin, weighted_count);
  }

  __device__ void flush() {
    if (sum != 0) histogram.add(majority_bin, sum);
  }

 private:
  Histogram<CountT>& histogram;
  u32 majority_bin = 0;
  int votes = 0;
  BlockCount<CountT> sum = 0;

  template <class T> static __device__ void swap(T& a, T& b) {
    T temporary = a;
    a = b;
    b = temporary;
  }
};
