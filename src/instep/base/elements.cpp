#include "instep/base/elements.h"

#include <algorithm>

#include "instep/base/octets.h"

namespace instep {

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
