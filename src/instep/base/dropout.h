#pragma once

// Attention drops a weight if mix(mix(query + low) + mix(key + high)) is below a threshold, where
// `low` and `high` are the halves of its head's seed. So any part can be found again, in any order.

#include <cstdint>

namespace instep {

// The finalizer of Appleby's MurmurHash3, for unsigned 32-bit numbers, or arrays of them.
template <class Words>
[[gnu::always_inline]] inline void mix(Words& x) {
  x = (x ^ (x >> 16U)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13U)) * 0xC2B2AE35U;
  x = x ^ (x >> 16U);
}

// The threshold is the chance, as a float, times this.
constexpr float kDropoutRange = 0x1p32F;
constexpr double kMostDropout = 0.9999;

}  // namespace instep
