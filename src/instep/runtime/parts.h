#pragma once

#include <cstddef>
#include <functional>

#include "instep/hlo/sharding.h"

namespace instep::runtime {

// Bytes that are neighbours both in a row-major array and in one device's part of it.
struct Stretch {
  size_t in_whole;
  size_t in_part;
  size_t size;
};

// Those that the part `tile` has of the bytes [begin, end) of the whole, in order.
void for_each_stretch(const hlo::Type& whole, const hlo::Type& part, const hlo::Shape& tile,
                      size_t begin, size_t end, const std::function<void(Stretch)>& visit);

}  // namespace instep::runtime
