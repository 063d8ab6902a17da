#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include "instep/cpu/kernel.h"

namespace instep::cpu {
namespace {

constexpr int64_t kProductsForAThread = 1 << 20;

void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (out.dim() == 2) {
    bias.defined() ? at::cpu::addmm_out(out, bias, a, b) : at::cpu::mm_out(out, a, b);
  } else {
    bias.defined() ? at::cpu::baddbmm_out(out, bias, a, b) : at::cpu::bmm_out(out, a, b);
  }
}

void matmul(const Kernel& kernel) {
  const at::Tensor& a = kernel.inputs[0];
  const at::Tensor& b = kernel.inputs[1];
  const at::Tensor& bias = kernel.inputs[2];
  const at::Tensor& out = kernel.outputs[0];
  // Each thread packs the operand that is not split, so split the larger.
  const bool is_batch = out.dim() == 3 && out.size(0) > 1;
  const int64_t last = out.dim() - 1;
  const int64_t dim = is_batch ? 0 : out.size(-2) >= out.size(-1) ? last - 1 : last;
  const int64_t products = out.numel() / out.size(dim) * a.size(-1);
  kernel.call.parallel_for(
      out.size(dim), kProductsForAThread / products + 1, [&](int64_t begin, int64_t end) {
        if (end - begin == out.size(dim)) return multiply(out, a, b, bias);
        const auto part = [&](const at::Tensor& x) { return x.slice(dim, begin, end); };
        multiply(part(out), dim == last ? a : part(a), dim == last - 1 ? b : part(b),
                 bias.defined() ? part(bias.expand(out.sizes())) : bias);
      });
}

INSTEP_CPU_HANDLER("matmul", matmul);

}  // namespace
}  // namespace instep::cpu
