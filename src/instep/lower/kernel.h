#pragma once

#include "instep/hlo/custom_call.h"
#include "instep/lower/lowering.h"

namespace instep::lower {

// Whether a tuned kernel in cpu/ can take these: the target has them, and they hold floats and are
// not empty. Null values pass.
bool suits_cpu_kernel(const Values& operands);

// Calls that kernel. Tensor arguments reach it with their strides, so a transpose or a slice costs
// no copy. Null operands reach it as undefined tensors. Results are contiguous.
Values call_cpu_kernel(const std::string& name, const Values& operands, std::vector<Type> results,
                       std::map<std::string, CustomCall::Attribute> attributes = {});

}  // namespace instep::lower
