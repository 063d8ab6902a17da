#pragma once

#include <cstdint>
#include <immintrin.h>

// An attribute, not a flag, so that no inline function that other files share is built with it.
#define INSTEP_SIMD [[gnu::target("avx2,fma,f16c")]]

namespace instep::cpu::tuned::avx2 {

using Floats = __m256;
constexpr int64_t kLanes = 8;
constexpr int64_t kRegisters = 16;

INSTEP_SIMD inline Floats load(const float* from) { return _mm256_loadu_ps(from); }
INSTEP_SIMD inline void store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
INSTEP_SIMD inline Floats splat(float x) { return _mm256_set1_ps(x); }
// a * b + c
INSTEP_SIMD inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Selects the first `count` lanes.
INSTEP_SIMD inline __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count < kLanes ? count : kLanes)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// The first `count` lanes of `x`, and `rest` in the others.
INSTEP_SIMD inline Floats keep_first(Floats x, int64_t count, float rest) {
  if (count >= kLanes) return x;
  return _mm256_blendv_ps(splat(rest), x, _mm256_castsi256_ps(first_lanes(count)));
}

// These touch no more than `count` floats.
INSTEP_SIMD inline Floats load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
INSTEP_SIMD inline void store(float* to, Floats x, int64_t count) {
  count >= kLanes ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);
}

INSTEP_SIMD inline float sum_of(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4E);
  return x[0] + x[1];
}

INSTEP_SIMD inline float max_of(Floats x) {
  x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
  x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4E));
  return x[0] > x[1] ? x[0] : x[1];
}

}  // namespace instep::cpu::tuned::avx2
