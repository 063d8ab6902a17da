#include <ATen/ops/max_pool2d_with_indices_cpu_dispatch.h>

#include "instep/cpu/kernel.h"

namespace instep::cpu {
namespace {

void max_pool2d(const Kernel& kernel) {
  const at::Tensor& x = kernel.inputs[0];
  kernel.call.parallel_for(
      x.size(0), kElementsForAThread * x.size(0) / x.numel() + 1, [&](int64_t begin, int64_t end) {
        at::Tensor values = kernel.outputs[0].slice(0, begin, end);
        at::Tensor places = kernel.outputs[1].slice(0, begin, end);
        at::cpu::max_pool2d_with_indices_out(values, places, x.slice(0, begin, end),
                                             kernel.list("size"), kernel.list("stride"),
                                             kernel.list("padding"), kernel.list("dilation"),
                                             kernel.call.attribute<int64_t>("rounds_up") != 0);
      });
}

// Adds each gradient at its place. Those outside the image are skipped, as a scatter does.
void max_pool2d_backward(const Kernel& kernel) {
  const at::Tensor& out = kernel.outputs[0];
  const at::MemoryFormat format = out.suggest_memory_format();
  const at::Tensor grad = kernel.inputs[0].contiguous(format);
  const at::Tensor places = kernel.inputs[1].contiguous(format);
  // Each image is [points, lanes]: one channel, or all of them if they are last.
  const int64_t lanes = format == at::MemoryFormat::ChannelsLast ? out.size(1) : 1;
  const int64_t points = out.size(2) * out.size(3);
  const int64_t windows = grad.size(2) * grad.size(3);
  kernel.call.parallel_for(out.numel() / points / lanes, kElementsForAThread / (points * lanes) + 1,
                           [&](int64_t begin, int64_t end) {
                             const float* share = floats(grad) + begin * windows * lanes;
                             const int64_t* place =
                                 places.const_data_ptr<int64_t>() + begin * windows * lanes;
                             for (int64_t index = begin; index < end; ++index) {
                               float* const image = floats(out) + index * points * lanes;
                               std::fill_n(image, points * lanes, 0.F);
                               for (int64_t window = 0; window < windows; ++window) {
                                 for (int64_t lane = 0; lane < lanes; ++lane, ++share, ++place) {
                                   if (*place >= 0 && *place < points)
                                     image[*place * lanes + lane] += *share;
                                 }
                               }
                             }
                           });
}

INSTEP_CPU_HANDLER("max_pool2d", max_pool2d);
INSTEP_CPU_HANDLER("max_pool2d_backward", max_pool2d_backward);

}  // namespace
}  // namespace instep::cpu
