// Types, loads and warp-level primitives that every kernel shares.
//
// BLOCK_SIZE, ITEMS_PER_THREAD and the other constants come from backends/cuda/tuning.py, and the
// types of a specialization (BitsT, KeyT, CountT, ValueT) from the launch. Both are declared ahead
// of each source file.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

[[maybe_unused]] constexpr u32 ALL_LANES = 0xffffffffu;

template <bool CONDITION, class Then, class Else> struct Select { using type = Then; };
template <class Then, class Else> struct Select<false, Then, Else> { using type = Else; };

// The narrowest register that holds a T.
template <class T> using Word = typename Select<sizeof(T) == 8, u64, u32>::type;

// CountT is the type of a weighted count: u64 without weights, and double with them.
template <class T> constexpr bool IS_WEIGHTED = false;
template <> constexpr bool IS_WEIGHTED<double> = true;

// The weighted count of one block's rows, which are fewer than 2^32.
template <class T> using BlockCount = typename Select<IS_WEIGHTED<T>, double, u32>::type;

// A view of the caller's array, with strides in bytes. A column_stride of 0 broadcasts one column.
struct StridedArray {
  const char* data;
  i64 row_stride;
  i64 column_stride;
};

// The consecutive items that one thread loads at a time, aligned for vector loads.
template <class T>
struct alignas(sizeof(T) * ITEMS_PER_THREAD < 16 ? sizeof(T) * ITEMS_PER_THREAD : 16) ThreadItems {
  T items[ITEMS_PER_THREAD];
};

// Items at or past `end` repeat the last one, so that a minimum or maximum needs no mask.
template <class T>
__device__ __forceinline__ ThreadItems<T> load_items(const StridedArray& array, i64 column,
                                                     i64 first, i64 end) {
  const char* address = array.data + column * array.column_stride + first * array.row_stride;
  if (array.row_stride == sizeof(T) && first + ITEMS_PER_THREAD <= end &&
      (u64)address % alignof(ThreadItems<T>) == 0) {
    return *reinterpret_cast<const ThreadItems<T>*>(address);
  }
  ThreadItems<T> loaded;
#pragma unroll
  for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
    loaded.items[i] = *reinterpret_cast<const T*>(address);
    if (first + i + 1 < end) address += array.row_stride;
  }
  return loaded;
}

template <class T>
__device__ __forceinline__ ThreadItems<T> load_items(const T* values, i64 first, i64 end) {
  return load_items<T>(StridedArray{reinterpret_cast<const char*>(values), sizeof(T), 0}, 0, first,
                       end);
}

// Stores the items whose index is below `end`.
template <class T>
__device__ __forceinline__ void store_items(T* values, i64 first, i64 end,
                                            const ThreadItems<T>& loaded) {
  if (first + ITEMS_PER_THREAD <= end && (u64)(values + first) % alignof(ThreadItems<T>) == 0) {
    *reinterpret_cast<ThreadItems<T>*>(values + first) = loaded;
    return;
  }
#pragma unroll
  for (int i = 0; i < ITEMS_PER_THREAD; ++i) {
    if (first + i < end) values[first + i] = loaded.items[i];
  }
}

// The bounds of a grid-stride loop over an array's rows. The grid is a multiple of `column_count *
// resample_count` blocks, and a block stays in one column and one resample. Adjacent blocks read
// the same rows, so that the columns of a row-major matrix share L2 lines.
struct GridStrideLoop {
  u32 output_index;  // column * resample_count + resample
  u32 resample;
  i64 column;
  i64 first;
  i64 step;

  __device__ explicit GridStrideLoop(u32 column_count, u32 resample_count = 1,
                                     u32 block_index = blockIdx.x, u32 block_count = gridDim.x)
      : output_index(block_index % (column_count * resample_count)),
        resample(output_index % resample_count),
        column(output_index / resample_count),
        first(((i64)(block_index / (column_count * resample_count)) * BLOCK_SIZE + threadIdx.x) *
              ITEMS_PER_THREAD),
        step((i64)(block_count / (column_count * resample_count)) * BLOCK_SIZE * ITEMS_PER_THREAD) {
  }
};

// Partitions each column into chunks of consecutive rows, one chunk per block.
struct ChunkGrid {
  i64 row_count;  // per column
  i64 chunk_length;  // a column's last chunk may be shorter
  i64 chunks_per_column;

  __device__ i64 get_column() const { return blockIdx.x / (u32)chunks_per_column; }
  __device__ i64 get_index() const { return blockIdx.x % (u32)chunks_per_column; }
  __device__ i64 get_begin() const { return get_index() * chunk_length; }
  __device__ i64 get_end() const { return min(get_begin() + chunk_length, row_count); }
};

template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

template <class T> __device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T> __device__ __forceinline__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a < b ? b : a; });
}

// Returns the inclusive prefix sum over the warp's lanes.
template <class T> __device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    T preceding = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % WARP_SIZE >= distance) value += preceding;
  }
  return value;
}

// Returns the exclusive prefix sum over the block's threads, and stores the block's sum in `total`.
// It contains a barrier, and the caller needs another before the next call.
template <class T> __device__ __forceinline__ T block_exclusive_sum(T thread_value, T& total) {
  __shared__ T warp_sums[BLOCK_SIZE / WARP_SIZE];
  T inclusive_sum = warp_inclusive_sum(thread_value), exclusive_sum = inclusive_sum - thread_value;
  if (threadIdx.x % WARP_SIZE == WARP_SIZE - 1) warp_sums[threadIdx.x / WARP_SIZE] = inclusive_sum;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int warp = 0; warp < BLOCK_SIZE / WARP_SIZE; ++warp) {
    total += warp_sums[warp];
    if (warp < threadIdx.x / WARP_SIZE) exclusive_sum += warp_sums[warp];
  }
  return exclusive_sum;
}
