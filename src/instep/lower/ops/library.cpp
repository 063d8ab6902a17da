// Ops that have no formula here, and whose results' shapes do not depend on the data: LAPACK's
// factorizations and the rarer special functions, for the most part. On the CPU platform, the
// program calls PyTorch's own kernel, so the step goes on. Elsewhere they fall back.

#include "instep/lower/ops/library.h"

#include <algorithm>
#include <array>

#include <ATen/ops/ones.h>
#include <torch/version.h>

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

Values call_kernel(Context& context, std::vector<Type> types) {
  const Arguments& arguments = context.arguments();
  Values operands;
  for (size_t i = 0; i < arguments.values.size(); ++i) {
    if (arguments.values[i].isTensor()) operands.push_back(context.tensor(i));
  }
  // An error inside a program would cost the step all its results, so it comes out as a flag.
  types.push_back({.dtype = DType::kBool});
  Values results = call_cpu_kernel("library", operands, types,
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

Values by_library(const Values& lowered) { return call_kernel(context(), types_of(lowered)); }

namespace {

// clang-format off
constexpr std::array kOps{
    "_cholesky_solve_helper", "_linalg_det", "_linalg_eigh", "_linalg_slogdet", "_linalg_solve_ex",
    "_linalg_svd", "cholesky_inverse", "geqrf", "linalg_cholesky_ex",
    "linalg_householder_product", "linalg_inv_ex", "linalg_ldl_factor_ex", "linalg_ldl_solve",
    "linalg_lu", "linalg_lu_factor_ex", "linalg_lu_solve", "linalg_matrix_exp", "linalg_qr",
    "linalg_solve_triangular", "lu_unpack", "ormqr", "triangular_solve",
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
    "cholesky",
#endif

    // XLA has polygamma and zeta, but they are wrong below about -8.
    "polygamma", "special_zeta", "i0", "igamma", "igammac", "special_airy_ai", "special_bessel_j0",
    "special_bessel_j1", "special_bessel_y0", "special_bessel_y1", "special_erfcx", "special_i0e",
    "special_log_ndtr", "special_modified_bessel_i0", "special_modified_bessel_i1",
    "special_modified_bessel_k0", "special_modified_bessel_k1", "special_ndtri",
    "special_scaled_modified_bessel_k0", "special_scaled_modified_bessel_k1",

    "grid_sampler_2d", "grid_sampler_2d_backward", "grid_sampler_3d", "grid_sampler_3d_backward",
    "_cdist_forward", "_cdist_backward", "_pdist_forward", "_pdist_backward",
};
// clang-format on

[[maybe_unused]] const bool kDeclared =
    std::ranges::all_of(kOps, [](const char* name) { return declare(name, {call_library}); });

}  // namespace
}  // namespace instep::lower
