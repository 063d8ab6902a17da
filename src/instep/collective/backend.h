#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "instep/collective/replica.h"

namespace instep::collective {

// torch.distributed's backend "xla" for one process group. It takes tensors on the device, whose
// collectives are recorded into the step, and on the CPU.
c10::intrusive_ptr<c10d::Backend> make_backend(const Group& group);

}  // namespace instep::collective
