// Each of a convolution's image, filter and response from the other two.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "instep/cpu/kernel.h"

namespace instep::cpu {
namespace {

// libtorch's convolutions, for every dtype and window.
class Convolution {
 public:
  explicit Convolution(const Kernel& kernel)
      : stride_(list(kernel, "stride")),
        padding_(list(kernel, "padding")),
        dilation_(list(kernel, "dilation")),
        output_padding_(list(kernel, "output_padding")),
        groups_(kernel.call.attribute<int64_t>("groups")),
        is_transposed_(kernel.call.attribute<int64_t>("is_transposed") != 0) {}

  static at::IntArrayRef list(const Kernel& kernel, std::string_view name) {
    const auto values = kernel.call.array(name);
    return {values.data(), values.size()};
  }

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
  at::Tensor forward(const at::Tensor& x, const at::Tensor& filter, const at::Tensor& bias) const {
    return at::convolution(x, filter, bias, stride_, padding_, dilation_, is_transposed_,
                           output_padding_, groups_);
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(const at::Tensor& grad,
                                                          const at::Tensor& x,
                                                          const at::Tensor& filter,
                                                          std::array<bool, 3> wanted) const {
    return at::convolution_backward(grad, x, filter, std::nullopt, stride_, padding_, dilation_,
                                    is_transposed_, output_padding_, groups_, wanted);
  }

  at::IntArrayRef stride_;
  at::IntArrayRef padding_;
  at::IntArrayRef dilation_;
  at::IntArrayRef output_padding_;
  int64_t groups_;
  bool is_transposed_;
};

at::Tensor result(const Kernel& kernel) {
  return kernel.outputs[0].permute(Convolution::list(kernel, "order"));
}

template <auto kPart>
void for_each_sample(const Kernel& kernel) {
  const Convolution convolution(kernel);
  const at::Tensor out = result(kernel);
  kernel.call.parallel_for(out.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::Tensor part = out.slice(0, begin, end);
    part.copy_((convolution.*kPart)(kernel.inputs[0].slice(0, begin, end), kernel.inputs[1],
                                    kernel.inputs[2], part));
  });
}

constexpr auto response = for_each_sample<&Convolution::response>;
constexpr auto image = for_each_sample<&Convolution::image>;

void filter(const Kernel& kernel) {
  const at::Tensor out = result(kernel);
  out.copy_(Convolution(kernel).filter(kernel.inputs[0], kernel.inputs[1], out));
}

INSTEP_CPU_HANDLER("convolution_response", response);
INSTEP_CPU_HANDLER("convolution_image", image);
INSTEP_CPU_HANDLER("convolution_filter", filter);

}  // namespace
}  // namespace instep::cpu
