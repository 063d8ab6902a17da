#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Uniform ui32 or ui64 from Philox. `state` is two ui64: the key and the counter.
Value random_bits(Value state, const Type& type);
// The same bits, each from its own index. The partitioner would make all of `random_bits` on every
// device.
Value random_elements(Value state, const Type& type);

}  // namespace instep::hlo
