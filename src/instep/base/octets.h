#pragma once

// Eight numbers of any format at a time, as floats.

#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

#include "instep/base/elements.h"

#ifdef __x86_64__
#include <immintrin.h>
#define INSTEP_OCTETS [[gnu::target("avx2,f16c")]]
#else
#define INSTEP_OCTETS
#endif

namespace instep {

constexpr int64_t kOctet = 8;
constexpr uint32_t kBFloat16Nan = 0x7FC0;

enum class BFloat16Bits : uint16_t {};
enum class HalfBits : uint16_t {};

// Calls `action` with a pointer of their own type.
template <class Action>
void with_pointer(Elements elements, Action action) {
  if (elements.format() == Format::kBFloat16) return action(elements.as<BFloat16Bits>());
  if (elements.format() == Format::kHalf) return action(elements.as<HalfBits>());
  action(elements.as<float>());
}

inline float widened(float x) { return x; }
inline float widened(BFloat16Bits x) {
  return std::bit_cast<float>(static_cast<uint32_t>(x) << 16);
}

inline void store_one(float* to, float x) { *to = x; }
inline void store_one(BFloat16Bits* to, float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  *to = static_cast<BFloat16Bits>(std::isnan(x) ? kBFloat16Nan
                                                : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#ifdef __x86_64__

INSTEP_OCTETS inline float widened(HalfBits x) { return _cvtsh_ss(static_cast<uint16_t>(x)); }
INSTEP_OCTETS inline void store_one(HalfBits* to, float x) {
  *to = static_cast<HalfBits>(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

inline float widened(HalfBits x) { return std::bit_cast<__fp16>(x); }
inline void store_one(HalfBits* to, float x) {
  *to = std::bit_cast<HalfBits>(static_cast<__fp16>(x));
}

#endif

template <class From, class To>
INSTEP_OCTETS inline void convert_one(const From* from, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    *to = *from;
  } else {
    store_one(to, widened(*from));
  }
}

#ifdef __x86_64__

INSTEP_OCTETS inline __m256 load_octet(const float* from) { return _mm256_loadu_ps(from); }
INSTEP_OCTETS inline __m256 load_octet(const HalfBits* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
INSTEP_OCTETS inline __m256 load_octet(const BFloat16Bits* from) {
  const __m256i bits =
      _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
}

INSTEP_OCTETS inline void store_octet(float* to, __m256 x) { _mm256_storeu_ps(to, x); }
INSTEP_OCTETS inline void store_octet(HalfBits* to, __m256 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INSTEP_OCTETS inline void store_octet(BFloat16Bits* to, __m256 x) {
  using Words [[gnu::vector_size(32)]] = uint32_t;
  const auto bits = reinterpret_cast<Words>(x);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  // NOLINTNEXTLINE(misc-redundant-expression): it is false for a NaN.
  const auto words = reinterpret_cast<__m256i>(x == x ? rounded : kBFloat16Nan);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

// The two do not overlap.
template <class From, class To>
INSTEP_OCTETS inline void convert_run(const From* from, To* to, int64_t count) {
  if (count < kOctet) {
    for (int64_t i = 0; i < count; ++i) convert_one(from + i, to + i);
    return;
  }
  const int64_t last = count - kOctet;
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += kOctet) store_octet(to + i, load_octet(from + i));
  store_octet(to + last, load_octet(from + last));
}

// to[rows[i] + j] = from[columns[j] + i], for a square of eight.
template <class From, class To>
INSTEP_OCTETS inline void transpose_octets(const From* from, const int64_t* columns, To* to,
                                           const int64_t* rows) {
#pragma GCC unroll 2
  for (int64_t half = 0; half < kOctet; half += 4) {
    __m256 x[4];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the type's attributes.
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) {
      const From* const low = from + columns[i] + half;
      const From* const high = from + columns[4 + i] + half;
      if constexpr (std::is_same_v<From, float>) {
        x[i] = _mm256_loadu2_m128(high, low);
      } else {
        const __m128i both =
            _mm_unpacklo_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(low)),
                               _mm_loadl_epi64(reinterpret_cast<const __m128i*>(high)));
        x[i] = load_octet(reinterpret_cast<const From*>(&both));
      }
    }
    const __m256 low01 = _mm256_unpacklo_ps(x[0], x[1]);
    const __m256 low23 = _mm256_unpacklo_ps(x[2], x[3]);
    const __m256 high01 = _mm256_unpackhi_ps(x[0], x[1]);
    const __m256 high23 = _mm256_unpackhi_ps(x[2], x[3]);
    store_octet(to + rows[half], _mm256_shuffle_ps(low01, low23, 0x44));
    store_octet(to + rows[half + 1], _mm256_shuffle_ps(low01, low23, 0xEE));
    store_octet(to + rows[half + 2], _mm256_shuffle_ps(high01, high23, 0x44));
    store_octet(to + rows[half + 3], _mm256_shuffle_ps(high01, high23, 0xEE));
  }
}

#else

template <class From, class To>
inline void convert_run(const From* from, To* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) convert_one(from + i, to + i);
}

template <class From, class To>
inline void transpose_octets(const From* from, const int64_t* columns, To* to,
                             const int64_t* rows) {
  for (int64_t i = 0; i < kOctet; ++i)
    for (int64_t j = 0; j < kOctet; ++j) convert_one(from + columns[j] + i, to + rows[i] + j);
}

#endif

}  // namespace instep
