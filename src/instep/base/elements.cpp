#include "instep/base/elements.h"

#include <algorithm>

#include "instep/base/octets.h"
#include "instep/base/vectorized.h"

namespace instep {
namespace {

// These two take the place of the template. The compiler can give them the widest vectors, which it
// cannot for float16.
INSTEP_VECTORIZED void convert_run(const BFloat16Bits* from, float* to, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = widened(from[i]);
}

INSTEP_VECTORIZED void convert_run(const float* from, BFloat16Bits* to, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) store_one(to + i, from[i]);
}

}  // namespace

const float* Elements::read(int64_t count, float* spare) const {
  if (!is_narrow()) return as<float>();
  with_pointer(*this, [&](const auto* from) { convert_run(from, spare, count); });
  return spare;
}

void Elements::write(const float* floats, int64_t count) const {
  if (is_narrow()) {
    with_pointer(*this, [&](auto* to) { convert_run(floats, to, count); });
  } else if (floats != as<float>()) {
    std::copy_n(floats, count, as<float>());
  }
}

}  // namespace instep
