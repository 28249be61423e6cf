// Numbers as bit patterns. CuPy compiles with flush-to-zero, under which float32 arithmetic and
// comparisons treat subnormals as 0, so no kernel uses the type float.

#include "common.cuh"

enum NumberKind : int { UNSIGNED, SIGNED, FLOAT, BFLOAT };

template <class BitsT> constexpr Word<BitsT> SIGN_BIT = Word<BitsT>(1) << (8 * sizeof(BitsT) - 1);

template <class BitsT> __device__ __forceinline__ Word<BitsT> get_magnitude(BitsT bits) {
  return bits & (SIGN_BIT<BitsT> - 1);
}

// Returns an unsigned integer with the same order as the number. -0.0 and 0.0 map to the same one.
// Nonzero float magnitudes are reduced by `zero_gap`, which must be less than the smallest of them.
template <class BitsT>
__device__ __forceinline__ Word<BitsT> to_ordered_bits(BitsT bits, NumberKind kind,
                                                       Word<BitsT> zero_gap = 0) {
  if (kind < FLOAT) return kind == SIGNED ? bits ^ SIGN_BIT<BitsT> : bits;
  Word<BitsT> distance = max(get_magnitude(bits), zero_gap) - zero_gap;
  return bits & SIGN_BIT<BitsT> ? SIGN_BIT<BitsT> - distance : SIGN_BIT<BitsT> + distance;
}

// Inverts to_ordered_bits() for a zero_gap of 0.
template <class BitsT>
__device__ __forceinline__ BitsT from_ordered_bits(Word<BitsT> ordered_bits, NumberKind kind) {
  if (kind < FLOAT) return kind == SIGNED ? ordered_bits ^ SIGN_BIT<BitsT> : ordered_bits;
  return ordered_bits < SIGN_BIT<BitsT> ? SIGN_BIT<BitsT> | (SIGN_BIT<BitsT> - ordered_bits)
                                        : ordered_bits - SIGN_BIT<BitsT>;
}

// Converts every finite float exactly, subnormals included. Infinities and NaN become finite
// numbers outside the range of the source type.
template <class BitsT>
__device__ __forceinline__ double float_to_double(BitsT bits, NumberKind kind) {
  if constexpr (sizeof(BitsT) == 8) {
    return __longlong_as_double(bits);
  } else {
    // bfloat16 is the upper half of float32.
    bool is_half = sizeof(BitsT) == 2 && kind != BFLOAT;
    u32 word = (u32)bits << (32 - 8 * sizeof(BitsT));
    u32 high = (word & SIGN_BIT<u32>) | get_magnitude(word) >> (is_half ? 6 : 3);
    return __longlong_as_double((u64)high << 32 | word << 29) * (is_half ? 0x1p1008 : 0x1p896);
  }
}

// Returns the double nearest to a number of any kind. Preserves NaN and infinities.
template <class BitsT>
__device__ __forceinline__ double number_to_double(BitsT bits, NumberKind kind) {
  constexpr int SPARE_BITS = 64 - 8 * sizeof(BitsT);
  if (kind == UNSIGNED) return bits;
  if (kind == SIGNED) return (i64)((u64)bits << SPARE_BITS) >> SPARE_BITS;
  double value = float_to_double(bits, kind);
  double overflow_threshold = sizeof(BitsT) == 2 && kind != BFLOAT ? 0x1p16 : 0x1p128;
  if (sizeof(BitsT) == 8 || fabs(value) < overflow_threshold) return value;
  return __longlong_as_double(__double_as_longlong(value) | 0x7ffll << 52);
}

// Returns log(x) for a normal x > 0, to about 1 ulp. CUDA's log() has flush-to-zero instructions.
__device__ __forceinline__ double compute_log(double x) {
  constexpr double LN_2 = 0.693147180559945309;
  constexpr i64 SQRT_HALF_BITS = 0x3fe6a09e667f3bcd;
  i64 exponent = (__double_as_longlong(x) - SQRT_HALF_BITS) >> 52;
  double mantissa = __longlong_as_double(__double_as_longlong(x) - exponent * (1ll << 52));
  // log(mantissa) = 2 atanh(s), and |s| < 0.172.
  double s = (mantissa - 1) / (mantissa + 1), series = 0;
#pragma unroll
  for (int power = 21; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
  return (int)exponent * LN_2 + s * series;
}

// Returns exp(x) for x <= 0, with a relative error below 1e-14. NaN and x < -700 give exp(-700).
__device__ __forceinline__ double compute_exp(double x) {
  constexpr double LOG2_E = 1.44269504088896341, ROUNDER = 0x1.8p52;
  constexpr double LN_2_HIGH = 0x1.62e42fee00000p-1, LN_2_LOW = 0x1.a39ef35793c76p-33;
  x = fmax(x, -700.0);
  // exp(x) = 2^power exp(remainder), |remainder| < 0.347. The low bits of `shifted` hold `power`.
  double shifted = x * LOG2_E + ROUNDER, power = shifted - ROUNDER;
  double remainder = x - power * LN_2_HIGH - power * LN_2_LOW;
  double coefficient = 1 / 39916800.0, series = coefficient;
#pragma unroll
  for (int degree = 11; degree > 1; --degree) series = series * remainder + (coefficient *= degree);
  series = series * remainder + 1;
  return __longlong_as_double(__double_as_longlong(series) +
                              ((u64)__double_as_longlong(shifted) << 52));
}
