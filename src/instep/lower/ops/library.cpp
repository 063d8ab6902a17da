// Ops that have no formula here, and whose results' shapes do not depend on the data: spectral
// factorizations and the rarer special functions, for the most part. On the CPU platform, the
// program calls PyTorch's own kernel, so the step goes on. Elsewhere they fall back.

#include "instep/lower/ops/library.h"

#include <algorithm>
#include <array>

#include <ATen/ops/ones.h>

#include "instep/lower/kernel.h"
#include "instep/lower/library_call.h"
#include "instep/lower/view.h"

namespace instep::lower {
namespace {

// Running the op on harmless tensors checks its arguments as eager does, and shows its results.
torch::jit::Stack run_on_samples(const Arguments& arguments) {
  torch::jit::Stack stack(arguments.values.begin(), arguments.values.end());
  for (c10::IValue& value : stack) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    require(value.toTensor().is_xla(), "a tensor on the CPU");
    const at::Tensor sample = at::ones(value.toTensor().sizes(), value.toTensor().scalar_type());
    if (sample.dim() >= 2 && sample.is_floating_point()) sample.diagonal(0, -2, -1).fill_(2);
    value = sample;
  }
  try {
    call_on_cpu(arguments.schema.name(), arguments.schema.overload_name(), stack);
  } catch (const c10::Error& error) {
    throw RuleError(error.msg());
  }
  return stack;
}

Values call_kernel(Context& context, std::vector<Type> types, std::string_view rule = "") {
  const Arguments& arguments = context.arguments();
  Values operands;
  for (size_t i = 0; i < arguments.values.size(); ++i) {
    if (arguments.values[i].isTensor()) operands.push_back(context.tensor(i));
  }
  // An error inside a program would cost the step all its results, so it comes out as a flag.
  types.push_back({.dtype = DType::kBool});
  Values results = call_cpu_kernel("library", rule, operands, types,
                                   {{"op", arguments.schema.name()},
                                    {"overload", arguments.schema.overload_name()},
                                    {"arguments", encode_arguments(arguments.values)}});
  context.check_values(results.back(),
                       "it cannot take these values. Run it on CPU tensors to see why.");
  results.pop_back();
  return results;
}

}  // namespace

Values call_library(Context& context) {
  require(context.target().has_kernels, "no kernels on this platform");
  const torch::jit::Stack samples = run_on_samples(context.arguments());
  std::vector<Type> types;
  std::vector<Dims> orders;
  for (const c10::IValue& sample : samples) {
    if (!sample.toTensor().defined()) continue;
    const at::Tensor& tensor = sample.toTensor();
    types.push_back(type_of(tensor));
    orders.push_back(memory_order(tensor.sizes(), tensor.strides()));
  }
  const Values results = call_kernel(context, types);
  Values outputs;
  for (size_t next = 0; const c10::IValue& sample : samples) {
    if (!sample.toTensor().defined()) {
      outputs.emplace_back();
      continue;
    }
    outputs.push_back(context.stored_in_order(results[next], orders[next]));
    ++next;
  }
  return outputs;
}

Values by_library(const Values& lowered, std::string_view rule) {
  return call_kernel(context(), types_of(lowered), rule);
}

Lowering off_the_cpu(Lowering formula) {
  formula.build = [build = std::move(formula.build)](Context& context) {
    return context.target().has_whole_kernels() ? call_library(context) : build(context);
  };
  return formula;
}

namespace {

// clang-format off
constexpr std::array kOps{
    "_linalg_eigh", "_linalg_svd", "linalg_ldl_factor_ex", "linalg_ldl_solve", "linalg_matrix_exp",

    // XLA has polygamma and zeta, but they are wrong below about -8.
    "polygamma", "special_zeta", "igamma", "igammac", "special_airy_ai", "special_bessel_j0",
    "special_bessel_j1", "special_bessel_y0", "special_bessel_y1", "special_modified_bessel_k0",
    "special_modified_bessel_k1", "special_ndtri", "special_scaled_modified_bessel_k0",
    "special_scaled_modified_bessel_k1",
};
// clang-format on

[[maybe_unused]] const bool kDeclared =
    std::ranges::all_of(kOps, [](const char* name) { return declare(name, {call_library}); });

}  // namespace
}  // namespace instep::lower
