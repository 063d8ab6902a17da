#pragma once

#include <cstdint>

namespace instep {

// The most that this process could still get: by the host's free memory and swap, and by the limits
// of its control groups and of its address space.
int64_t available_memory();

}  // namespace instep
