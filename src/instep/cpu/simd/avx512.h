#pragma once

#include <cstdint>
#include <immintrin.h>

// An attribute, not a flag, so that no inline function that other files share is built with it.
#define INSTEP_SIMD [[gnu::target("avx512f,avx512bw,avx512bf16,fma,f16c")]]

namespace instep::cpu::tuned::avx512 {

using Floats = __m512;
constexpr int64_t kLanes = 16;
constexpr int64_t kRegisters = 32;
constexpr __mmask16 kAllLanes = 0xFFFF;

INSTEP_SIMD inline Floats load(const float* from) { return _mm512_loadu_ps(from); }
INSTEP_SIMD inline void store(float* to, Floats x) { _mm512_storeu_ps(to, x); }
INSTEP_SIMD inline Floats splat(float x) { return _mm512_set1_ps(x); }
INSTEP_SIMD inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// Each lane of `a` and `b` is two bfloat16s. Only where multiplies_pairs() says so.
INSTEP_SIMD inline Floats fma_of_pairs(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}
// As bfloat16s: all of `a`, and then all of `b`.
INSTEP_SIMD inline Floats rounded_end_to_end(Floats a, Floats b) {
  return reinterpret_cast<Floats>(_mm512_cvtne2ps_pbh(b, a));
}
// Likewise, with one of each in every lane.
INSTEP_SIMD inline Floats rounded_in_pairs(Floats a, Floats b) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i places =
      _mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x10001)) | _mm512_set1_epi32(kLanes << 16);
  return reinterpret_cast<Floats>(
      _mm512_permutexvar_epi16(places, reinterpret_cast<__m512i>(rounded_end_to_end(a, b))));
}

inline __mmask16 first_lanes(int64_t count) {
  return count >= kLanes ? kAllLanes : count <= 0 ? 0 : (1U << count) - 1;
}

INSTEP_SIMD inline Floats keep_first(Floats x, int64_t count, float rest) {
  return count >= kLanes ? x : _mm512_mask_blend_ps(first_lanes(count), splat(rest), x);
}

INSTEP_SIMD inline Floats load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INSTEP_SIMD inline void store(float* to, Floats x, int64_t count) {
  count >= kLanes ? store(to, x) : _mm512_mask_storeu_ps(to, first_lanes(count), x);
}

// GCC 12 warns of its own reductions, and of the shuffles that take no mask.
INSTEP_SIMD inline float sum_of(Floats x) {
  x += _mm512_maskz_shuffle_f32x4(kAllLanes, x, x, 0x4E);
  x += _mm512_maskz_shuffle_f32x4(kAllLanes, x, x, 0xB1);
  x += _mm512_maskz_permute_ps(kAllLanes, x, 0x4E);
  return x[0] + x[1];
}

INSTEP_SIMD inline float max_of(Floats x) {
  x = _mm512_maskz_max_ps(kAllLanes, x, _mm512_maskz_shuffle_f32x4(kAllLanes, x, x, 0x4E));
  x = _mm512_maskz_max_ps(kAllLanes, x, _mm512_maskz_shuffle_f32x4(kAllLanes, x, x, 0xB1));
  x = _mm512_maskz_max_ps(kAllLanes, x, _mm512_maskz_permute_ps(kAllLanes, x, 0x4E));
  return x[0] > x[1] ? x[0] : x[1];
}

}  // namespace instep::cpu::tuned::avx512
