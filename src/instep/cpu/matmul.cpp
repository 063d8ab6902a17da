#include <deque>

#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include "instep/base/processor.h"
#include "instep/cpu/kernel.h"
#include "instep/cpu/tuned/product.h"

namespace instep::cpu {
namespace {

void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (out.dim() == 2) {
    bias.defined() ? at::cpu::addmm_out(out, bias, a, b) : at::cpu::mm_out(out, a, b);
  } else {
    bias.defined() ? at::cpu::baddbmm_out(out, bias, a, b) : at::cpu::bmm_out(out, a, b);
  }
}

void multiply_with_libtorch(const Invocation& call, const at::Tensor& out, const at::Tensor& a,
                            const at::Tensor& b, const at::Tensor& bias) {
  // Each thread packs the operand that is not split, so split the larger.
  const bool is_batch = out.dim() == 3 && out.size(0) > 1;
  const int64_t last = out.dim() - 1;
  const int64_t dim = is_batch ? 0 : out.size(-2) >= out.size(-1) ? last - 1 : last;
  const int64_t products = out.numel() / out.size(dim) * a.size(-1);
  call.parallel_for(
      out.size(dim), kMultiplicationsForAThread / products + 1, [&](int64_t begin, int64_t end) {
        if (end - begin == out.size(dim)) return multiply(out, a, b, bias);
        const auto part = [&](const at::Tensor& x) { return x.slice(dim, begin, end); };
        multiply(part(out), dim == last ? a : part(a), dim == last - 1 ? b : part(b),
                 bias.defined() ? part(bias.expand(out.sizes())) : bias);
      });
}

void multiply_tuned(const Invocation& call, const at::Tensor& out, const at::Tensor& a,
                    const at::Tensor& b, const at::Tensor& bias) {
  const bool is_row = bias.defined() && bias.dim() > 0 && bias.size(-1) == out.size(-1) &&
                      bias.numel() == out.size(-1);
  const bool accumulates = bias.defined() && !is_row;
  if (accumulates) out.copy_(bias);
  const at::Tensor row = is_row ? as_floats(bias) : at::Tensor();
  const Matrices left(a);
  const Matrices right(b);
  const Matrices results(out);
  c10::SmallVector<tuned::Product, 1> products;
  for (int64_t i = 0; i < (out.dim() == 3 ? out.size(0) : 1); ++i)
    products.push_back({left[i], right[i], results[i], floats(row), accumulates});
  tuned::multiply_all(products, call.threads());
}

void matmul(const Kernel& kernel) {
  const at::Tensor& out = kernel.outputs[0];
  const at::Tensor& a = kernel.inputs[0];
  const bool is_tuned = suits_tuned_kernels(out) &&
                        takes_product(format_of(out), out.size(-2), a.size(-1), out.size(-1));
  (is_tuned ? multiply_tuned : multiply_with_libtorch)(kernel.call, out, a, kernel.inputs[1],
                                                       kernel.inputs[2]);
}

// The groups divide the rows of `a` if `b` is a batch, the columns of `b` if `a` is one, and
// otherwise the terms. Rows or columns past the last group are zeros.
void grouped_matmul(const Kernel& kernel) {
  const at::Tensor& a = kernel.inputs[0];
  const at::Tensor& b = kernel.inputs[1];
  const at::Tensor& out = kernel.outputs[0];
  const bool is_tuned = suits_tuned_kernels(out) && leads_in_products(format_of(out));
  const int64_t divided = b.dim() == 3 ? 0 : 1;
  std::deque<Matrices> held;
  std::vector<tuned::Product> products;
  int64_t begin = 0;
  for (int64_t i = 0; i < kernel.inputs[2].numel(); ++i) {
    const int64_t end = std::max(kernel.inputs[2].const_data_ptr<int64_t>()[i], begin);
    const auto own = [&](const at::Tensor& x, int64_t dim) {
      return x.dim() == 3 ? x[i] : x.slice(dim, begin, end);
    };
    const at::Tensor left = own(a, divided);
    const at::Tensor right = own(b, a.dim() == 3 ? 1 : 0);
    const at::Tensor result = own(out, divided);
    if (end == begin) {
      result.zero_();
    } else if (is_tuned) {
      products.push_back(
          {held.emplace_back(left)[0], held.emplace_back(right)[0], held.emplace_back(result)[0]});
    } else {
      multiply_with_libtorch(kernel.call, result, left, right, {});
    }
    begin = end;
  }
  tuned::multiply_all(products, kernel.call.threads());
  if (out.dim() == 2) out.slice(divided, begin).zero_();
}

INSTEP_CPU_HANDLER("matmul", matmul);
INSTEP_CPU_HANDLER("grouped_matmul", grouped_matmul);

}  // namespace
}  // namespace instep::cpu
