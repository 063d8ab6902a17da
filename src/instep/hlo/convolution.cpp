#include "instep/hlo/convolution.h"

#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"
#include "instep/hlo/syntax.h"

namespace instep::hlo {
namespace {

int64_t dilated(int64_t size, int64_t dilation) { return (size - 1) * dilation + 1; }

std::string slide_attribute(const std::vector<Slide>& slides, int64_t Slide::* field) {
  Shape values;
  for (const Slide& slide : slides) values.push_back(slide.*field);
  return array_attribute(values);
}

}  // namespace

Value convolution(Value x, Value kernel, const std::vector<Slide>& slides, ConvolutionGroups groups,
                  DType result) {
  const int64_t spatial = std::ssize(slides);
  require(x.dtype() == kernel.dtype() && x.rank() == spatial + 2 && kernel.rank() == x.rank() &&
              x.size(1) == kernel.size(1) * groups.features && x.size(0) % groups.batch == 0 &&
              kernel.size(0) % (groups.features * groups.batch) == 0,
          "cannot convolve ", x.type(), " with ", kernel.type());
  Shape shape{x.size(0) / groups.batch, kernel.size(0)};
  Shape padding;
  for (int64_t i = 0; i < spatial; ++i) {
    const Slide& slide = slides[i];
    const int64_t room = slide.low + dilated(x.size(2 + i), slide.input_dilation) + slide.high -
                         dilated(kernel.size(2 + i), slide.kernel_dilation);
    require(room >= 0 && slide.stride > 0, kernel.type(), " cannot slide over ", x.type());
    shape.push_back(room / slide.stride + 1);
    padding.insert(padding.end(), {slide.low, slide.high});
  }
  if (x.count() == 0) return broadcast_to(constant(x.builder(), result, 0), shape);
  const std::string space = join(dim_range(0, spatial));
  const Value response = x.builder().emit(
      "stablehlo.convolution", {x, kernel}, {{result, shape}},
      verbatim(text(
          "dimension_numbers = #stablehlo.conv<[b, f, ", space, "]x[o, i, ", space, "]->[b, f, ",
          space, "]>, window_strides = ", slide_attribute(slides, &Slide::stride),
          ", padding = ", matrix_attribute(padding, 2),
          ", lhs_dilation = ", slide_attribute(slides, &Slide::input_dilation),
          ", rhs_dilation = ", slide_attribute(slides, &Slide::kernel_dilation),
          ", feature_group_count = ", i64_attribute(groups.features), ", batch_group_count = ",
          i64_attribute(groups.batch), x.builder().precision_attribute(x.dtype()))))[0];
  int64_t multiplications = response.count() * element_count(std::span(kernel.shape()).subspan(1));
  for (const Slide& slide : slides) multiplications /= slide.input_dilation;
  x.builder().weigh(multiplications);
  return response;
}

}  // namespace instep::hlo
