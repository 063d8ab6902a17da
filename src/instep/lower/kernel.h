#pragma once

#include "instep/hlo/custom_call.h"
#include "instep/hlo/division.h"
#include "instep/lower/lowering.h"

namespace instep::lower {

using KernelAttributes = std::map<std::string, Attribute>;

// Whether a tuned kernel in cpu/ can take these: the target has them, and they hold floats and are
// not empty. Null values pass.
bool suits_cpu_kernel(const Values& operands);
// Likewise, for a kernel that takes only float32.
bool suits_float32_kernel(const Values& operands);

// Likewise, for one in cpu/simd, which takes 16-bit floats too, but no float64.
bool suits_tuned_kernel(const Values& operands);
// Likewise, for one that widens them where the processor has those kernels.
bool suits_widening_kernel(const Values& operands);

// Calls that kernel. Tensor arguments reach it with their strides, so a transpose or a slice costs
// no copy. Null operands reach it as undefined tensors. Results are contiguous, but those with the
// rank of `order` have their dimensions in that order in memory.
//
// `rule` says how SPMD may divide it, as in hlo/division.h, and has a word for null operands too. A
// word's letters are those of the last dimensions, or before a "*", of the first. Without a rule,
// every device gets the whole operands.
Values call_cpu_kernel(const std::string& name, std::string_view rule, const Values& operands,
                       const std::vector<Type>& results, KernelAttributes attributes = {},
                       const Dims& order = {});

// The rule of a kernel that works on each row of arrays with the rank of `x`.
std::string rule_for_rows(Value x, size_t operands, size_t results);

// Calls a pointwise kernel that overwrites the tensor arguments `written`. It gets those and `read`
// as buffers whose elements correspond, and then `settings`.
void update_in_cpu_kernel(const std::string& name, const Values& written, const Values& read,
                          Value settings, KernelAttributes attributes);

// The order in memory of a result: with its channels last if any of these tensors has them so.
Dims format_of(const Values& tensors);

// reduce_sum, by a kernel where XLA's is slow: across rows, as for a bias's gradient.
// It widens `x`.
Value sum_over(Value x, const Dims& dims);

// Lowers with `general` wherever `special` gives a null value.
Lowering prefer(Lowering special, Lowering general);

}  // namespace instep::lower
