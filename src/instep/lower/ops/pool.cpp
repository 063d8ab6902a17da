// Pooling over the last kRank dimensions. A place is an index into those, flattened.

#include "instep/hlo/window.h"
#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"
#include "instep/lower/ops/adaptive_windows.h"

namespace instep::lower {
namespace {

using Windows = std::vector<Window>;

// The first of the pooled dimensions.
int64_t first_pooled(Value x, int64_t rank) {
  require(x.rank() == rank + 1 || x.rank() == rank + 2, "a wrong rank");
  require(element_count(std::span(x.shape()).last(rank + 1)) > 0, "an empty image");
  return x.rank() - rank;
}

int64_t for_dim(const Shape& values, int64_t dim, int64_t rank) {
  require(std::ssize(values) == 1 || std::ssize(values) == rank, "a wrong number of sizes");
  return values[values.size() == 1 ? 0 : dim];
}

Windows windows_of(Value x, int64_t rank, const Shape& sizes, const Shape& strides,
                   const Shape& padding, const Shape& dilations, bool rounds_up) {
  const int64_t first = first_pooled(x, rank);
  Windows windows;
  for (int64_t i = 0; i < rank; ++i) {
    Window w{.size = for_dim(sizes, i, rank),
             .stride = for_dim(strides.empty() ? sizes : strides, i, rank),
             .dilation = for_dim(dilations, i, rank),
             .low = for_dim(padding, i, rank)};
    require(w.size > 0 && w.stride > 0 && w.dilation > 0 && w.low >= 0 && w.low <= w.size / 2,
            "a wrong window");
    const int64_t size = x.size(first + i);
    const int64_t room = size + 2 * w.low - w.span() + (rounds_up ? w.stride - 1 : 0);
    require(room >= 0, "the window is too large");
    int64_t last = room / w.stride;
    if (rounds_up && last * w.stride >= size + w.low) --last;
    w.high = std::max<int64_t>(last * w.stride + w.span() - size - w.low, 0);
    windows.push_back(w);
  }
  return windows;
}

Value pooled_places(Value x, int64_t rank) {
  const Shape image(x.shape().end() - rank, x.shape().end());
  return broadcast_to(reshape(places({element_count(image)}, 0), image), x.shape());
}

// Of two values with their places: the first of the largest, or the last NaN.
Values winner(const Values& x) {
  const Value is_later = x[3] > x[1];
  const Value is_better = select(is_nan(x[2]), is_later | ~is_nan(x[0]),
                                 (x[2] > x[0]) | (equal(x[2], x[0]) & ~is_later));
  return {select(is_better, x[2], x[0]), select(is_better, x[3], x[1])};
}

Values no_winner(Value x) {
  require(x.dtype() != DType::kBool, "a maximum of bools");
  return {lowest(context(), x.dtype()), highest(context(), DType::kI64)};
}

template <int kRank>
Values max_pool(Value x, const Shape& sizes, const Shape& strides, const Shape& padding,
                const Shape& dilations, bool rounds_up) {
  const Windows windows = windows_of(x, kRank, sizes, strides, padding, dilations, rounds_up);
  const Values best = reduce_windows({x, pooled_places(x, kRank)}, no_winner(x), windows, winner);
  if (kRank == 2 && x.rank() == 4 && suits_cpu_kernel({x})) {
    return call_cpu_kernel("max_pool2d", "nc*->nc*,nc*", {x}, types_of(best),
                           {{"size", sizes},
                            {"stride", strides.empty() ? sizes : strides},
                            {"padding", padding},
                            {"dilation", dilations},
                            {"rounds_up", int64_t{rounds_up}}},
                           format_of({x}));
  }
  return {in_format_of_inputs(best[0]), in_format_of_inputs(best[1])};
}

// Writes each of `values` at its place in an image of zeros.
Value at_places(Value values, Value place, const Shape& shape, int64_t rank,
                const Combine& combine) {
  require(values.shape() == place.shape() && place.dtype() == DType::kI64, "wrong places");
  const int64_t images = element_count(std::span(shape).first(shape.size() - rank));
  if (images == 0) return zeros(values.dtype(), shape);
  const Shape rows{images, values.count() / images};
  const Value empty = zeros(values.dtype(), {images, element_count(shape) / images});
  return in_format_of_inputs(
      reshape(put_along(empty, 1, reshape(place, rows), reshape(values, rows), combine), shape));
}

// Each of these ops has the places as its last argument.
template <int kRank>
Value max_pool_backward(Value grad, Value x) {
  const Value place = context().tensor(context().arguments().values.size() - 1);
  const Value plain = at_places(grad, place, x.shape(), kRank, add);
  if (kRank != 2 || x.rank() != 4 || !suits_float32_kernel({grad, x})) return plain;
  require(grad.rank() == 4 && grad.size(0) == x.size(0) && grad.size(1) == x.size(1),
          "the gradient does not match");
  return call_cpu_kernel("max_pool2d_backward", "nc*,nc*->nc*", {grad, place}, {x.type()}, {},
                         format_of({x}))[0];
}

template <int kRank>
Value max_unpool(Value x, Value place, const Shape& image) {
  require_float(x);
  require(std::ssize(image) == kRank, "a wrong size");
  if (kRank == 3) {
    const auto arguments = context().arguments().values;
    const Shape strides = arguments[3].toIntVector();
    require(strides.size() == 3 && std::ranges::min(strides) > 0 &&
                arguments[4].toListRef().size() == 3,
            "a wrong window");
  }
  Shape shape(x.shape().begin(), x.shape().begin() + first_pooled(x, kRank));
  shape.insert(shape.end(), image.begin(), image.end());
  checked(place, element_count(image));
  return at_places(x, place, shape, kRank, replace);
}

// What each window's sum is divided by.
Value divisors(Value x, const Windows& windows, bool counts_padding, std::optional<int64_t> given) {
  require(given != 0, "a divisor of zero");
  Value count = integer_constant(context(), DType::kI64, given.value_or(1));
  const int64_t rank = std::ssize(windows);
  for (int64_t i = 0; i < rank && !given; ++i) {
    const Window& w = windows[i];
    const int64_t size = x.size(i - rank);
    const int64_t margin = counts_padding ? w.low : 0;
    const Value start =
        places({(size + w.low + w.high - w.size) / w.stride + 1}, 0) * w.stride - w.low;
    const Value width = minimum(start + w.size, size + margin) - maximum(start, -margin);
    count = count * along_dim(width, i, rank);
  }
  return convert(count, arithmetic_dtype(x.dtype()));
}

template <int kRank>
Value average_pool(Value x, const Shape& sizes, const Shape& strides, const Shape& padding,
                   bool rounds_up, bool counts_padding, std::optional<int64_t> divisor) {
  require(x.dtype() == DType::kI64 || is_float(x.dtype()), "a wrong dtype");
  const Windows windows = windows_of(x, kRank, sizes, strides, padding, {1}, rounds_up);
  for (int i = 0; kRank == 3 && i < kRank; ++i) {
    require(x.size(i - kRank) >= windows[i].size, "the window is too large");
  }
  const Value sums = reduce_windows(widened(x), scalar_like(widened(x), 0), windows, add);
  const Value means = sums / divisors(x, windows, counts_padding, divisor);
  return in_format_of_inputs(convert(context().seal(means), x.dtype()));
}

// Spaces the shares out as the windows were, and sums those that cover each element.
template <int kRank>
Value average_pool_backward(Value grad, Value x, const Shape& sizes, const Shape& strides,
                            const Shape& padding, bool rounds_up, bool counts_padding,
                            std::optional<int64_t> divisor) {
  Windows windows = windows_of(x, kRank, sizes, strides, padding, {1}, rounds_up);
  const Value shares = widened(grad) / divisors(x, windows, counts_padding, divisor);
  Shape low(x.rank(), 0);
  Shape high(x.rank(), 0);
  Shape interior(x.rank(), 0);
  for (int64_t dim = x.rank() - kRank; Window& w : windows) {
    low[dim] = w.size - 1 - w.low;
    high[dim] = x.size(dim) + w.low - (shares.size(dim) - 1) * w.stride - 1;
    interior[dim++] = w.stride - 1;
    w = {.size = w.size};
  }
  const Value zero = scalar_like(shares, 0);
  const Value sums = reduce_windows(pad(shares, zero, low, high, interior), zero, windows, add);
  return in_format_of_inputs(convert(sums, x.dtype()));
}

template <int kRank>
Values adaptive_max_pool(Value x, const Shape& sizes) {
  require_float(x);
  require(std::ssize(sizes) == kRank, "a wrong size");
  const int64_t first = first_pooled(x, kRank);
  Values best{x, pooled_places(x, kRank)};
  for (int64_t dim = first; dim < x.rank(); ++dim) {
    // A short window repeats its last element, which changes no maximum.
    const AdaptiveWindows windows(x.size(dim), sizes[dim - first]);
    const Value index = minimum(windows.index, windows.end - 1);
    best = reduce({take(best[0], dim, index), take(best[1], dim, index)}, no_winner(x), {dim + 1},
                  winner);
  }
  return {in_format_of_inputs(best[0]), in_format_of_inputs(best[1])};
}

INSTEP_LOWER("max_pool2d_with_indices", max_pool<2>);
INSTEP_LOWER("max_pool3d_with_indices", max_pool<3>);
INSTEP_LOWER("max_pool2d_with_indices_backward", max_pool_backward<2>);
INSTEP_LOWER("max_pool3d_with_indices_backward", max_pool_backward<3>);
INSTEP_LOWER("adaptive_max_pool2d", adaptive_max_pool<2>);
INSTEP_LOWER("adaptive_max_pool3d", adaptive_max_pool<3>);
INSTEP_LOWER("adaptive_max_pool2d_backward", max_pool_backward<2>);
INSTEP_LOWER("adaptive_max_pool3d_backward", max_pool_backward<3>);
INSTEP_LOWER("max_unpool2d", max_unpool<2>);
INSTEP_LOWER("max_unpool3d", max_unpool<3>);
INSTEP_LOWER("avg_pool2d", average_pool<2>);
INSTEP_LOWER("avg_pool3d", average_pool<3>);
INSTEP_LOWER("avg_pool2d_backward", average_pool_backward<2>);
INSTEP_LOWER("avg_pool3d_backward", average_pool_backward<3>);

}  // namespace
}  // namespace instep::lower
