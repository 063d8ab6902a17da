#include <ATen/ops/_log_softmax_backward_data_cpu_dispatch.h>
#include <ATen/ops/_log_softmax_cpu_dispatch.h>
#include <ATen/ops/_softmax_backward_data_cpu_dispatch.h>
#include <ATen/ops/_softmax_cpu_dispatch.h>

#include "instep/cpu/kernel.h"
#include "instep/cpu/staging.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

template <auto kOut, auto kRow>
void forward(const Kernel& kernel) {
  const at::Tensor x = as_rows(kernel.inputs[0]);
  const at::Tensor y = as_rows(kernel.outputs[0]);
  kernel.call.parallel_for(x.size(0), row_grain(x), [&](int64_t begin, int64_t end) {
    if (suits_tuned_kernels(x)) {
      const int64_t width = x.size(1);
      const Stage in(elements_of(x), width);
      const Stage out(elements_of(y), width);
      for (int64_t i = begin * width; i < end * width; i += width) {
        out.write(i, width,
                  [&](float* row) { (tuned::kernels().*kRow)(in.read(i, width), row, width); });
      }
      return;
    }
    at::Tensor part = y.slice(0, begin, end);
    kOut(part, x.slice(0, begin, end), 1, false);
  });
}

template <auto kOut, auto kRow>
void backward(const Kernel& kernel) {
  const at::Tensor grad = as_rows(kernel.inputs[0]);
  const at::Tensor y = as_rows(kernel.inputs[1]);
  const at::Tensor x_grad = as_rows(kernel.outputs[0]);
  kernel.call.parallel_for(y.size(0), row_grain(y), [&](int64_t begin, int64_t end) {
    if (suits_tuned_kernels(y)) {
      const int64_t width = y.size(1);
      const Stage in(elements_of(grad), width);
      const Stage saved(elements_of(y), width);
      const Stage out(elements_of(x_grad), width);
      for (int64_t i = begin * width; i < end * width; i += width) {
        out.write(i, width, [&](float* row) {
          (tuned::kernels().*kRow)(in.read(i, width), saved.read(i, width), row, width);
        });
      }
      return;
    }
    at::Tensor part = x_grad.slice(0, begin, end);
    kOut(part, grad.slice(0, begin, end), y.slice(0, begin, end), 1, y.scalar_type());
  });
}

constexpr auto softmax = forward<at::cpu::_softmax_out, &tuned::Kernels::softmax>;
constexpr auto log_softmax = forward<at::cpu::_log_softmax_out, &tuned::Kernels::log_softmax>;
constexpr auto softmax_backward =
    backward<at::cpu::_softmax_backward_data_out, &tuned::Kernels::softmax_backward>;
constexpr auto log_softmax_backward =
    backward<at::cpu::_log_softmax_backward_data_out, &tuned::Kernels::log_softmax_backward>;

INSTEP_CPU_HANDLER("softmax", softmax);
INSTEP_CPU_HANDLER("log_softmax", log_softmax);
INSTEP_CPU_HANDLER("softmax_backward", softmax_backward);
INSTEP_CPU_HANDLER("log_softmax_backward", log_softmax_backward);

}  // namespace
}  // namespace instep::cpu
