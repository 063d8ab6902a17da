// A convolution ties together an image, a filter and a response, and each of the three can be had
// from the other two. A transposed convolution only swaps the parts of the image and the response.

#include "instep/hlo/convolution.h"

#include <algorithm>

#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

Value swap_leading(Value x) { return move_dim(x, 0, 1); }

Shape for_each_of(int64_t spatial, const Shape& given, int64_t least) {
  require((given.size() == 1 || std::ssize(given) == spatial) && std::ranges::min(given) >= least,
          "an unsuitable window");
  return given.size() == 1 ? Shape(spatial, given[0]) : given;
}

class Convolution {
 public:
  Convolution(Value x, Value weight, const Shape& stride, const Shape& padding,
              const Shape& dilation, bool is_transposed, const Shape& output_padding,
              int64_t groups)
      : spatial_(x.rank() - 2),
        stride_(for_each_of(spatial_, stride, 1)),
        padding_(for_each_of(spatial_, padding, 0)),
        dilation_(for_each_of(spatial_, dilation, 1)),
        output_padding_(for_each_of(spatial_, output_padding, 0)),
        is_transposed_(is_transposed),
        groups_(groups),
        dtype_(x.dtype()),
        filter_(weight.shape()) {
    require_float(x);
    require_same_dtype({x, weight});
    require(spatial_ >= 1 && spatial_ <= 3 && weight.rank() == x.rank() && weight.count() > 0 &&
                groups > 0 && filter_[0] % groups == 0,
            "unsuitable operands");
    image_ = {x.size(0), filter_[1] * groups};
    response_ = {x.size(0), filter_[0]};
    for (int64_t i = 0; i < spatial_; ++i) {
      const int64_t size = x.size(2 + i);
      const int64_t margin = reach(i) - 2 * padding_[i];
      image_.push_back(is_transposed ? (size - 1) * stride_[i] + margin + output_padding_[i]
                                     : size);
      response_.push_back(is_transposed ? size : (size - margin) / stride_[i] + 1);
      require(size > 0 && image_.back() >= std::max<int64_t>(margin, 1) &&
                  output_padding_[i] < std::max(stride_[i], dilation_[i]),
              "the filter does not fit");
    }
    require(x.shape() == (is_transposed ? response_ : image_), "the channels do not match");
    order_ = format_of({x, weight});
  }

  const Shape& image_shape() const { return image_; }
  const Shape& response_shape() const { return response_; }

  // The bias may be null.
  Value response(Value image, Value filter, Value bias = {}) const {
    if (image.count() == 0) return zeros(response_);
    if (suits_cpu_kernel({image}))
      return call("response", "ni*,oi*,+o->no*", {image, filter, bias}, response_);
    const auto slides = each_slide([&](int64_t i) -> Slide {
      return {stride_[i], padding_[i], overhang(i), 1, dilation_[i]};
    });
    return finish(convolve(image, filter, slides, {.features = groups_}), bias);
  }

  Value image(Value response, Value filter, Value bias = {}) const {
    if (response.count() == 0) return zeros(image_);
    if (suits_cpu_kernel({response}))
      return call("image", "no*,oi*,+i->ni*", {response, filter, bias}, image_);
    Shape turned = filter_;
    turned[0] = image_[1];
    turned[1] = filter_[0] / groups_;
    filter =
        reshape(filter, {groups_, turned[1], filter_[1], filter.count() / filter_[0] / filter_[1]});
    filter = reverse(reshape(move_dim(filter, 1, 2), turned), dim_range(2, 2 + spatial_));
    const auto slides = each_slide([&](int64_t i) -> Slide {
      return {1, reach(i) - 1 - padding_[i], reach(i) - 1 - overhang(i), stride_[i], dilation_[i]};
    });
    return finish(convolve(response, filter, slides, {.features = groups_}), bias);
  }

  Value filter(Value image, Value response) const {
    if (image.count() == 0) return zeros(filter_);
    if (suits_cpu_kernel({image}))
      return call("filter", "ni*,no*->oi*", {image, response}, filter_);
    const auto slides = each_slide([&](int64_t i) -> Slide {
      return {dilation_[i], padding_[i], overhang(i), 1, stride_[i]};
    });
    return finish(swap_leading(
        convolve(swap_leading(image), swap_leading(response), slides, {.batch = groups_})));
  }

 private:
  // The length that the filter spans.
  int64_t reach(int64_t i) const { return (filter_[2 + i] - 1) * dilation_[i] + 1; }

  // How far the filter's last position ends past the image. Negative if it stops short.
  int64_t overhang(int64_t i) const {
    return (response_[2 + i] - 1) * stride_[i] + reach(i) - padding_[i] - image_[2 + i];
  }

  std::vector<Slide> each_slide(const std::function<Slide(int64_t)>& along) const {
    std::vector<Slide> slides;
    for (int64_t i = 0; i < spatial_; ++i) slides.push_back(along(i));
    return slides;
  }

  Value convolve(Value x, Value kernel, const std::vector<Slide>& slides,
                 ConvolutionGroups groups) const {
    return hlo::convolution(x, kernel, slides, groups, arithmetic_dtype(dtype_));
  }

  Value finish(Value sums, Value bias = {}) const {
    if (bias) sums = sums + broadcast_in_dim(widened(bias), sums.shape(), {1});
    return context().stored_in_order(convert(sums, dtype_), order_);
  }

  Value zeros(const Shape& shape) const {
    return finish(broadcast_to(constant(context(), dtype_, 0), shape));
  }

  Value call(const std::string& part, std::string rule, const Values& operands,
             const Shape& shape) const {
    // A range of channels would not be a range of groups.
    if (groups_ > 1)
      std::ranges::replace_if(rule, [](char c) { return c == 'i' || c == 'o'; }, '.');
    return call_cpu_kernel("convolution_" + part, rule, operands, {{dtype_, shape}},
                           {{"stride", stride_},
                            {"padding", padding_},
                            {"dilation", dilation_},
                            {"output_padding", output_padding_},
                            {"is_transposed", int64_t{is_transposed_ ? 1 : 0}},
                            {"groups", groups_}},
                           order_)[0];
  }

  int64_t spatial_;
  Shape stride_;
  Shape padding_;
  Shape dilation_;
  Shape output_padding_;
  bool is_transposed_;
  int64_t groups_;
  DType dtype_;
  Shape image_;
  Shape filter_;
  Shape response_;
  // Of the results' dimensions in memory.
  Dims order_;
};

Value convolution(Value x, Value weight, Value bias, const Shape& stride, const Shape& padding,
                  const Shape& dilation, bool is_transposed, const Shape& output_padding,
                  int64_t groups) {
  const Convolution call(x, weight, stride, padding, dilation, is_transposed, output_padding,
                         groups);
  const int64_t channels = (is_transposed ? call.image_shape() : call.response_shape())[1];
  require(!bias || bias.type() == Type{x.dtype(), {channels}}, "the bias does not match");
  return is_transposed ? call.image(x, weight, bias) : call.response(x, weight, bias);
}

Values convolution_backward(Value grad, Value x, Value weight,
                            const std::optional<Shape>& /*bias_shape*/, const Shape& stride,
                            const Shape& padding, const Shape& dilation, bool is_transposed,
                            const Shape& output_padding, int64_t groups,
                            const std::vector<bool>& wanted) {
  const Convolution call(x, weight, stride, padding, dilation, is_transposed, output_padding,
                         groups);
  require(
      grad.type() == Type{x.dtype(), is_transposed ? call.image_shape() : call.response_shape()},
      "the gradient does not match");
  Values grads(3);
  if (wanted[0]) grads[0] = is_transposed ? call.response(grad, weight) : call.image(grad, weight);
  if (wanted[1]) grads[1] = is_transposed ? call.filter(grad, x) : call.filter(x, grad);
  if (wanted[2]) {
    grads[2] = convert(sum_over(grad, other_dims(grad.rank(), {1})), x.dtype());
  }
  return grads;
}

INSTEP_LOWER("convolution", convolution);
INSTEP_LOWER("_convolution", convolution);
INSTEP_LOWER("convolution_backward", convolution_backward);

}  // namespace
}  // namespace instep::lower
