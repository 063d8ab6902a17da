#pragma once

#include "instep/collective/collective.h"

namespace instep::collective {

// Runs a collective, with no regard to autograd. Tensors on the device are recorded into the step.
// Tensors on the CPU are exchanged now, after what the step has pending.
//
// `device` says which, for an exchange that only receives.
Tensors run(Collective collective, const Tensors& inputs, std::optional<c10::Device> device = {});

// For tensors on the device, in dtypes that can travel, and a collective that has its line.
Tensors run_in_step(Collective collective, const Tensors& inputs, const Replica& replica,
                    bool stands_apart = false);

// The tensor in a dtype that can travel: complex numbers as pairs, 8-bit floats as bytes.
at::Tensor as_plain(const at::Tensor& x);

// Returns once every member has called it.
void barrier(const Group& group);

}  // namespace instep::collective
