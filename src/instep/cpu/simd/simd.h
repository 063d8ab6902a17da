#pragma once

// This folder is compiled once for each instruction set, in a namespace of that name. The headers
// of the sets define the same few operations, which avx2.h describes.

#include <initializer_list>
#include <limits>
#include <numbers>

#ifdef INSTEP_AVX512
#include "instep/cpu/simd/avx512.h"
#define INSTEP_INSTRUCTION_SET avx512
#else
#include "instep/cpu/simd/avx2.h"
#define INSTEP_INSTRUCTION_SET avx2
#endif

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

using Bits [[gnu::vector_size(sizeof(Floats))]] = uint32_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// For x below 88. Good to a unit in the last place; results below the normal range are zero.
INSTEP_SIMD inline Floats exp(Floats x) {
  // Adding this leaves round(x / ln 2) + 127, the result's exponent field, in the lowest bits.
  constexpr float kRounder = (3 << 22) + 127;
  const Floats biased = fma(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Floats doublings = biased - kRounder;
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  constexpr auto kRestOfLn2 = static_cast<float>(std::numbers::ln2 - kLn2);
  const Floats rest = fma(doublings, splat(-kRestOfLn2), fma(doublings, splat(-kLn2), x));
  Floats series = splat(1.F / 5040);
#pragma GCC unroll 7
  for (const float factorial : {720.F, 120.F, 24.F, 6.F, 2.F, 1.F, 1.F}) {
    series = fma(series, rest, splat(1 / factorial));
  }
  const auto power = reinterpret_cast<Floats>(reinterpret_cast<Bits>(biased) << 23);
  return x < -87.3F ? splat(0) : series * power;
}

INSTEP_SIMD inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The largest of `count` floats that is not NaN.
INSTEP_SIMD inline float peak_of(const float* x, int64_t count) {
  Floats first = splat(-kInfinity);
  Floats second = first;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    first = larger(load(x + i), first);
    second = larger(load(x + i + kLanes), second);
  }
  for (; i < count; i += kLanes)
    first = larger(keep_first(load(x + i, count - i), count - i, -kInfinity), first);
  return max_of(larger(first, second));
}

INSTEP_SIMD inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    sums = fma(load(a + i, count - i), load(b + i, count - i), sums);
  }
  return sum_of(sums);
}

INSTEP_SIMD inline void rescale(float* x, float factor, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(x + i, load(x + i, count - i) * factor, count - i);
  }
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
