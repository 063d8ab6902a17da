#pragma once

// The float32 kernels in this folder are written for AVX2 with FMA, and know nothing of PyTorch.

#include <cstdint>
#include <immintrin.h>
#include <initializer_list>
#include <limits>
#include <numbers>

// An attribute, not a flag, so that no inline function that other files share is built with it.
#define INSTEP_AVX2 [[gnu::target("avx2,fma")]]

namespace instep::cpu::avx2 {

using Floats = __m256;
constexpr int64_t kLanes = 8;
constexpr int64_t kLineFloats = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

INSTEP_AVX2 inline Floats load(const float* from) { return _mm256_loadu_ps(from); }
INSTEP_AVX2 inline void store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
INSTEP_AVX2 inline Floats splat(float x) { return _mm256_set1_ps(x); }
// a * b + c
INSTEP_AVX2 inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Selects the first `count` lanes.
INSTEP_AVX2 inline __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count < kLanes ? count : kLanes)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// The first `count` lanes of `x`, and `rest` in the others.
INSTEP_AVX2 inline Floats keep_first(Floats x, int64_t count, float rest) {
  if (count >= kLanes) return x;
  return _mm256_blendv_ps(splat(rest), x, _mm256_castsi256_ps(first_lanes(count)));
}

// These touch no more than `count` floats.
INSTEP_AVX2 inline Floats load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
INSTEP_AVX2 inline void store(float* to, Floats x, int64_t count) {
  count >= kLanes ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);
}

INSTEP_AVX2 inline float sum_of(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4E);
  return x[0] + x[1];
}

INSTEP_AVX2 inline float max_of(Floats x) {
  x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
  x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4E));
  return x[0] > x[1] ? x[0] : x[1];
}

// to[rows[i] + j] = from[columns[j] + i], for eight by eight floats.
INSTEP_AVX2 inline void transpose_block(const float* from, const int64_t* columns, float* to,
                                        const int64_t* rows) {
#pragma GCC unroll 2
  for (int64_t half = 0; half < kLanes; half += 4) {
    Floats x[4];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the type's attributes.
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) {
      x[i] = _mm256_loadu2_m128(from + columns[4 + i] + half, from + columns[i] + half);
    }
    const Floats low01 = _mm256_unpacklo_ps(x[0], x[1]);
    const Floats low23 = _mm256_unpacklo_ps(x[2], x[3]);
    const Floats high01 = _mm256_unpackhi_ps(x[0], x[1]);
    const Floats high23 = _mm256_unpackhi_ps(x[2], x[3]);
    store(to + rows[half], _mm256_shuffle_ps(low01, low23, 0x44));
    store(to + rows[half + 1], _mm256_shuffle_ps(low01, low23, 0xEE));
    store(to + rows[half + 2], _mm256_shuffle_ps(high01, high23, 0x44));
    store(to + rows[half + 3], _mm256_shuffle_ps(high01, high23, 0xEE));
  }
}

// For x below 88. Good to a unit in the last place; results below the normal range are zero.
INSTEP_AVX2 inline Floats exp(Floats x) {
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
  const Floats power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(biased), 23));
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-87.3F), _CMP_LT_OQ), series * power);
}

}  // namespace instep::cpu::avx2
