#pragma once

#include <cstdint>
#include <type_traits>

#include "instep/base/vectorized.h"

namespace instep::interpreter {

// The loops of primitives. `kOp` is a lambda without captures.

template <class From, class To, auto kOp>
INSTEP_VECTORIZED void map_one(const void* const* operands, void* result, int64_t count) {
  const auto* x = static_cast<const From*>(operands[0]);
  auto* y = static_cast<To*>(result);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    y[i] = static_cast<To>(kOp(x[i]));  // NOLINT(bugprone-signed-char-misuse): it is a number.
  }
}

template <class From, class To, auto kOp>
INSTEP_VECTORIZED void map_two(const void* const* operands, void* result, int64_t count) {
  const auto* a = static_cast<const From*>(operands[0]);
  const auto* b = static_cast<const From*>(operands[1]);
  auto* y = static_cast<To*>(result);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = static_cast<To>(kOp(a[i], b[i]));
}

// Calls `action` with an unsigned integer of that many bytes.
template <class Action>
decltype(auto) with_word(int64_t bytes, Action action) {
  if (bytes == 1) return action(uint8_t{});
  if (bytes == 2) return action(uint16_t{});
  if (bytes == 4) return action(uint32_t{});
  return action(uint64_t{});
}

}  // namespace instep::interpreter
