#pragma once

namespace instep::device {

// From now on, autocast also computes in float32 the ops that torch_xla's does and the CPU's does
// not.
void autocast_as_torch_xla();

}  // namespace instep::device
