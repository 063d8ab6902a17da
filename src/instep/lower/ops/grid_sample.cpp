// Samples an image at the points of a grid. Along each axis a point has a few taps, and its value
// is the sum over all their combinations.

#include "instep/lower/arrays.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

enum class Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum class Beyond : uint8_t { kZeros, kBorder, kReflection };

// A number for each point, and its derivative by the point's coordinate.
struct Sloped {
  Value value;
  Value slope;
};

struct Tap {
  Value index;
  Sloped weight;
};

struct GridAxis {
  Sloped to_pixels(Value coordinate) const {
    const double half = static_cast<double>(aligns_corners ? size - 1 : size) / 2;
    return {(coordinate + 1) * half - (aligns_corners ? 0 : 0.5), full_like(coordinate, half)};
  }

  Sloped brought_inside(Sloped x) const {
    if (beyond == Beyond::kZeros) return x;
    if (beyond == Beyond::kReflection && size > 1) {
      const double edge = aligns_corners ? 0 : -0.5;
      const int64_t span = aligns_corners ? size - 1 : size;
      const Value distance = abs(x.value - edge);
      const Value is_flipped = not_equal(floor(distance / span) % 2, 0);
      x = {select(is_flipped, span - distance % span, distance % span) + edge,
           select(is_flipped ^ (x.value < edge), -x.slope, x.slope)};
    }
    return {clamp(x.value, 0, size - 1), select((x.value > 0) & (x.value < size - 1), x.slope, 0)};
  }

  // Keys's kernel with a = -0.75, at a distance that grows or falls as `slope` says.
  static Sloped cubic_weight(Value d, Value slope, bool is_near) {
    constexpr double kA = -0.75;
    if (is_near)
      return {((kA + 2) * d - (kA + 3)) * d * d + 1, (3 * (kA + 2) * d - 2 * (kA + 3)) * d * slope};
    return {((d - 5) * d + 8) * d * kA - 4 * kA, ((3 * d - 10) * d + 8) * kA * slope};
  }

  std::vector<Tap> taps(Value coordinate) const {
    const Sloped raw = to_pixels(coordinate);
    const Sloped x = interpolation == Interpolation::kCubic ? raw : brought_inside(raw);
    if (interpolation == Interpolation::kNearest)
      return {{round_to_even(x.value), {full_like(x.value, 1), full_like(x.value, 0)}}};
    const Value left = floor(x.value);
    const Value t = x.value - left;
    if (interpolation == Interpolation::kLinear)
      return {{left, {1 - t, -x.slope}}, {left + 1, {t, x.slope}}};
    std::vector<Tap> all;
    for (const int step : {-1, 0, 1, 2}) {
      const bool is_before = step <= 0;
      all.push_back({brought_inside({left + step, x.slope}).value,
                     cubic_weight(is_before ? t - step : step - t, is_before ? x.slope : -x.slope,
                                  step == 0 || step == 1)});
    }
    return all;
  }

  int64_t size;
  Interpolation interpolation;
  Beyond beyond;
  bool aligns_corners;
};

// One tap of each axis.
struct Corner {
  // The sample's index, and then one for each axis.
  Values indices;
  Value is_inside;
  Value weight;
  // By each coordinate, in the grid's order, which is the last axis first.
  Values slopes;
};

template <int64_t kAxes>
std::vector<Corner> corners_of(Value image, Value grid, int64_t interpolation, int64_t beyond,
                               bool aligns) {
  require_float(image);
  require_same_dtype({image, grid});
  require(image.rank() == kAxes + 2 && grid.rank() == kAxes + 2 && grid.size(-1) == kAxes &&
              grid.size(0) == image.size(0) && interpolation >= 0 &&
              interpolation <= (kAxes == 2 ? 2 : 1) && beyond >= 0 && beyond <= 2,
          "unsuitable operands");
  const Shape points = pick(grid.shape(), dim_range(0, kAxes + 1));
  const Value ones = zeros(arithmetic_dtype(grid.dtype()), points) + 1;
  std::vector<Corner> corners{{{places(points, 0)}, ones > 0, ones, {}}};
  for (int64_t i = 0; i < kAxes; ++i) {
    const GridAxis axis{image.size(2 + i), static_cast<Interpolation>(interpolation),
                        static_cast<Beyond>(beyond), aligns};
    require(axis.size > 0, "an empty image");
    const Value coordinate =
        reshape(slice_dim(widened(grid), kAxes + 1, kAxes - 1 - i, kAxes - i), points);
    const std::vector<Corner> before = std::exchange(corners, {});
    for (const Tap& tap : axis.taps(coordinate)) {
      const Value is_inside = (tap.index >= 0) & (tap.index < axis.size);
      for (Corner corner : before) {
        corner.indices.push_back(convert(select(is_inside, tap.index, -1), DType::kI64));
        corner.is_inside = corner.is_inside & is_inside;
        for (Value& slope : corner.slopes) slope = slope * tap.weight.value;
        corner.slopes.insert(corner.slopes.begin(), corner.weight * tap.weight.slope);
        corner.weight = corner.weight * tap.weight.value;
        corners.push_back(std::move(corner));
      }
    }
  }
  return corners;
}

Value with_channels_last(Value x) { return move_dim(widened(x), 1, x.rank() - 1); }
Value for_each_channel(Value x) { return unsqueeze(x, x.rank()); }

Value pixels_at(Value image, const Corner& corner) {
  return select(for_each_channel(corner.is_inside), gather(image, coordinates(corner.indices)), 0);
}

template <int64_t kAxes>
Value sample_grid(Value image, Value grid, int64_t interpolation, int64_t beyond, bool aligns) {
  Value sum;
  for (const Corner& corner : corners_of<kAxes>(image, grid, interpolation, beyond, aligns)) {
    const Value term =
        pixels_at(with_channels_last(image), corner) * for_each_channel(corner.weight);
    sum = sum ? sum + term : term;
  }
  return convert(move_dim(sum, kAxes + 1, 1), image.dtype());
}

template <int64_t kAxes>
Values sample_grid_backward(Value grad, Value image, Value grid, int64_t interpolation,
                            int64_t beyond, bool aligns, const std::vector<bool>& wanted) {
  const std::vector<Corner> corners = corners_of<kAxes>(image, grid, interpolation, beyond, aligns);
  grad = with_channels_last(grad);
  const Value pixels = with_channels_last(image);
  Value image_grad = zeros(pixels.dtype(), pixels.shape());
  Value grid_grad = zeros(pixels.dtype(), grid.shape());
  for (const Corner& corner : corners) {
    image_grad = scatter(image_grad, coordinates(corner.indices),
                         grad * for_each_channel(corner.weight), add);
    const Value weight_grad = reduce_sum(pixels_at(pixels, corner) * grad, {kAxes + 1});
    grid_grad = grid_grad + for_each_channel(weight_grad) * coordinates(corner.slopes);
  }
  return {wanted[0] ? convert(move_dim(image_grad, kAxes + 1, 1), image.dtype()) : Value(),
          convert(grid_grad, grid.dtype())};
}

INSTEP_LOWER_OFF_CPU("grid_sampler_2d", &sample_grid<2>);
INSTEP_LOWER_OFF_CPU("grid_sampler_3d", &sample_grid<3>);
INSTEP_LOWER_OFF_CPU("grid_sampler_2d_backward", &sample_grid_backward<2>);
INSTEP_LOWER_OFF_CPU("grid_sampler_3d_backward", &sample_grid_backward<3>);

}  // namespace
}  // namespace instep::lower
