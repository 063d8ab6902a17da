// Each of a convolution's image, filter and response from the other two.

#include <algorithm>
#include <cmath>

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "instep/base/processor.h"
#include "instep/cpu/kernel.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

// libtorch's convolutions, for every dtype and window.
class Convolution {
 public:
  explicit Convolution(const Kernel& kernel)
      : stride_(kernel.list("stride")),
        padding_(kernel.list("padding")),
        dilation_(kernel.list("dilation")),
        output_padding_(kernel.list("output_padding")),
        groups_(kernel.call.attribute<int64_t>("groups")),
        is_transposed_(kernel.call.attribute<int64_t>("is_transposed") != 0) {}

  at::Tensor response(const at::Tensor& image, const at::Tensor& filter, const at::Tensor& bias,
                      const at::Tensor& like) const {
    if (is_transposed_) return std::get<0>(backward(image, like, filter, {true, false, false}));
    return forward(image, filter, bias);
  }

  at::Tensor image(const at::Tensor& response, const at::Tensor& filter, const at::Tensor& bias,
                   const at::Tensor& like) const {
    if (is_transposed_) return forward(response, filter, bias);
    return std::get<0>(backward(response, like, filter, {true, false, false}));
  }

  at::Tensor filter(const at::Tensor& image, const at::Tensor& response,
                    const at::Tensor& like) const {
    return std::get<1>(is_transposed_ ? backward(image, response, like, {false, true, false})
                                      : backward(response, image, like, {false, true, false}));
  }

 private:
  // Without instructions for 16-bit floats, libtorch also sums in 16 bits. With them, oneDNN gives
  // wrong results and overruns its memory for some strided windows.
  at::Tensor widened(const at::Tensor& x) const {
    const bool is_unsafe = !has_tuned_kernels() || std::ranges::max(stride_) > 1;
    return x.defined() && x.element_size() == 2 && is_unsafe ? x.to(at::kFloat) : x;
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& filter, const at::Tensor& bias) const {
    return at::convolution(widened(x), widened(filter), widened(bias), stride_, padding_, dilation_,
                           is_transposed_, output_padding_, groups_);
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(const at::Tensor& grad,
                                                          const at::Tensor& x,
                                                          const at::Tensor& filter,
                                                          std::array<bool, 3> wanted) const {
    return at::convolution_backward(widened(grad), widened(x), widened(filter), std::nullopt,
                                    stride_, padding_, dilation_, is_transposed_, output_padding_,
                                    groups_, wanted);
  }

  at::IntArrayRef stride_;
  at::IntArrayRef padding_;
  at::IntArrayRef dilation_;
  at::IntArrayRef output_padding_;
  int64_t groups_;
  bool is_transposed_;
};

tuned::Convolution tuned_convolution(const Kernel& kernel) {
  const Invocation& call = kernel.call;
  return {call.array("stride"), call.array("padding"), call.array("dilation"),
          call.attribute<int64_t>("groups"), call.threads()};
}

tuned::Array array_of(const at::Tensor& x) { return {elements_of(x), x.sizes(), x.strides()}; }

// Transforming the filter, the image and the response must cost less than it saves.
bool suits_winograd(const tuned::Convolution& c, const at::Tensor& filter,
                    const at::Tensor& response) {
  constexpr int64_t kFewestChannels = 32;
  constexpr int64_t kShortestSide = 6;
  constexpr int64_t kFewestPixels = 384;
  return c.groups == 1 && filter.sizes().slice(2).equals({3, 3}) &&
         std::ranges::max(c.stride) == 1 && std::ranges::max(c.dilation) == 1 &&
         std::ranges::max(c.padding) <= 2 &&
         std::min(filter.size(0), filter.size(1)) >= kFewestChannels &&
         std::min(response.size(2), response.size(3)) >= kShortestSide &&
         response.numel() / response.size(1) >= kFewestPixels;
}

// Null for libtorch's. `made` has the channels that a product would lay across its tiles.
const tuned::Convolution::Method* method_for(const tuned::Convolution& c, const at::Tensor& filter,
                                             const at::Tensor& response, const at::Tensor& made) {
  if (!suits_tuned_kernels(made)) return nullptr;
  constexpr int64_t kFewestChannels = 12;
  constexpr int64_t kFewestGroups = 4;
  const int64_t most = std::max(filter.size(0) / c.groups, filter.size(1));
  if (c.groups >= kFewestGroups && most < kFewestChannels) return &tuned::kernels().by_stencil;
  if (!leads_in_layers(format_of(made))) return nullptr;
  if (suits_winograd(c, filter, response)) return &tuned::kernels().by_winograd;
  // With few channels most of each tile is empty, which still beats libtorch on 16-bit floats.
  const bool fills_tiles = made.size(1) >= kFewestChannels * c.groups;
  return fills_tiles || made.scalar_type() != at::kFloat ? &tuned::kByProducts : nullptr;
}

// Returns whether a tuned kernel has filled `out`.
template <class Run>
bool run_tuned(const tuned::Convolution::Method* method, const at::Tensor& out, Run run) {
  if (!method) return false;
  run(*method);
  // Its differences turn an infinity into a NaN, which also reaches the rest of a tile.
  if (method == &tuned::kernels().by_winograd && std::isnan(out.sum().item<float>()))
    run(tuned::kByProducts);
  return true;
}

template <auto kTuned, auto kWithLibtorch>
void apply_filter(const Kernel& kernel) {
  const at::Tensor& out = kernel.outputs[0];
  const at::Tensor& x = kernel.inputs[0];
  const at::Tensor& filter = kernel.inputs[1];
  const at::Tensor& bias = kernel.inputs[2];
  const tuned::Convolution c = tuned_convolution(kernel);
  const at::Tensor& response = kTuned == &tuned::Convolution::Method::response ? out : x;
  const auto run = [&](const tuned::Convolution::Method& method) {
    (method.*kTuned)(c, array_of(x), array_of(filter), floats(as_floats(bias)), array_of(out));
  };
  if (run_tuned(method_for(c, filter, response, out), out, run)) return;
  const Convolution convolution(kernel);
  const at::Tensor row = bias.defined() ? bias.contiguous() : bias;
  kernel.call.parallel_for(out.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::Tensor part = out.slice(0, begin, end);
    part.copy_((convolution.*kWithLibtorch)(x.slice(0, begin, end), filter, row, part));
  });
}

constexpr auto response =
    apply_filter<&tuned::Convolution::Method::response, &Convolution::response>;
constexpr auto image = apply_filter<&tuned::Convolution::Method::image, &Convolution::image>;

void filter(const Kernel& kernel) {
  const at::Tensor& out = kernel.outputs[0];
  const at::Tensor& image = kernel.inputs[0];
  const at::Tensor& response = kernel.inputs[1];
  const tuned::Convolution c = tuned_convolution(kernel);
  const auto run = [&](const tuned::Convolution::Method& method) {
    method.filter(c, array_of(image), array_of(response), array_of(out));
  };
  if (run_tuned(method_for(c, out, response, response), out, run)) return;
  out.copy_(Convolution(kernel).filter(image, response, out));
}

INSTEP_CPU_HANDLER("convolution_response", response);
INSTEP_CPU_HANDLER("convolution_image", image);
INSTEP_CPU_HANDLER("convolution_filter", filter);

}  // namespace
}  // namespace instep::cpu
