#pragma once

#include "instep/transport/call.h"

namespace instep::transport {

// Combines the sources in order, so the bits depend on nothing else. 16-bit floats accumulate in
// float32. The destination may be one of the sources.
void reduce(Reduce op, hlo::DType dtype, std::span<const std::byte* const> sources,
            std::byte* destination, int64_t count);

}  // namespace instep::transport
