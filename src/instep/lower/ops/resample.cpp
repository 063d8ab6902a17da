// Upsampling, adaptive averages and edge padding. Each makes its result one dimension at a time, as
// weighted sums of the input's slices, so its backward pass is the same table read the other way.

#include <cmath>
#include <numeric>

#include "instep/lower/arrays.h"
#include "instep/lower/ops/adaptive_windows.h"

namespace instep::lower {
namespace {

// Both have a row for each slice of the result. Without weights, `index` is a vector.
struct Taps {
  Value index;
  Value weight;
};

// One dimension of a call.
struct Axis {
  int64_t from;
  int64_t to;
  DType dtype;
  // What the user scaled by, which `to` has been rounded from. Zero if they gave a size.
  double factor = 0;
  bool aligns_corners = false;

  // From one slice of the result to the next, in slices of the input.
  double step() const {
    const auto ratio = [&](int64_t a, int64_t b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    if (aligns_corners) return to > 1 ? ratio(from - 1, to - 1) : 0;
    return factor > 0 ? 1 / factor : ratio(from, to);
  }

  Value slices() const { return iota(context(), {dtype, {to, 1}}, 0); }
  // Sealed, since the last bit decides which slice is nearest.
  Value centers() const { return context().seal((slices() + 0.5) * step()); }
  Value sources() const { return aligns_corners ? slices() * step() : centers() - 0.5; }
  Value inside(Value index) const { return clamp(convert(index, DType::kI64), 0, from - 1); }
};

Taps nearest(const Axis& axis) { return {flatten(axis.inside(axis.slices() * axis.step()))}; }
Taps nearest_exact(const Axis& axis) { return {flatten(axis.inside(axis.centers()))}; }

Value tent(Value distance) { return maximum(1 - abs(distance), 0); }

// Keys's kernel, with `a` as its slope at 1.
Value cubic_kernel(Value distance, double a) {
  const Value x = abs(distance);
  return select(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1,
                select(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0));
}

Taps linear(const Axis& axis) {
  if (axis.from == axis.to) return {places({axis.to}, 0)};
  const Value source = maximum(axis.sources(), 0);
  const Value index = floor(source) + iota(context(), {axis.dtype, {1, 2}}, 1);
  return {axis.inside(index), tent(index - source)};
}

Taps cubic(const Axis& axis) {
  const Value source = axis.sources();
  const Value index = floor(source) + iota(context(), {axis.dtype, {1, 4}}, 1) - 1;
  return {axis.inside(index), cubic_kernel(index - source, -0.75)};
}

// When shrinking, the kernel widens to cover every slice.
template <int kReach>
Taps antialiased(const Axis& axis) {
  if (axis.from == axis.to) return {places({axis.to}, 0)};
  const double stretch = std::max(axis.step(), 1.0);
  const double reach = kReach * stretch;
  const int64_t width = 2 * static_cast<int64_t>(std::ceil(reach)) + 1;
  const Value center = axis.centers();
  const Value index =
      maximum(floor(center - reach + 0.5), 0) + iota(context(), {axis.dtype, {1, width}}, 1);
  const Value distance = (index - center + 0.5) / stretch;
  const Value weight =
      select(index < axis.from, kReach == 1 ? tent(distance) : cubic_kernel(distance, -0.5), 0);
  const Value total = keep_dims(reduce_sum(weight, {1}), {1});
  return {axis.inside(index), weight / select(equal(total, 0), 1, total)};
}

Taps average(const Axis& axis) {
  const AdaptiveWindows windows(axis.from, axis.to);
  const Value share = 1 / convert(windows.end - windows.start, axis.dtype);
  return {axis.inside(windows.index), select(windows.index < windows.end, share, 0)};
}

Value weighted(Value slices, const Taps& taps, int64_t dim, const Shape& shape) {
  const Value weight = broadcast_in_dim(taps.weight, shape, {dim, dim + 1});
  return select(equal(weight, 0), 0, slices * weight);  // An unused infinity stays unused.
}

// The taps are those of the last dimensions.
Value resample(Value x, const std::vector<Taps>& all) {
  const DType dtype = x.dtype();
  for (int64_t dim = x.rank() - std::ssize(all); const Taps& taps : all) {
    x = take(widened(x), dim, taps.index);
    if (taps.weight) x = reduce_sum(weighted(x, taps, dim, x.shape()), {dim + 1});
    ++dim;
  }
  return in_format_of_inputs(convert(x, dtype));
}

Value resample_backward(Value grad, const Shape& shape, const std::vector<Taps>& all) {
  require_float(grad);
  require(grad.rank() == std::ssize(shape), "the gradient does not match");
  Value x = widened(grad);
  for (int64_t dim = x.rank() - std::ssize(all); const Taps& taps : all) {
    const Value empty = zeros(x.dtype(), with_size(x.shape(), dim, shape[dim]));
    if (taps.weight) {
      x = unsqueeze(x, dim + 1);
      x = weighted(x, taps, dim, with_size(x.shape(), dim + 1, taps.weight.size(1)));
    }
    x = put(empty, dim++, taps.index, x, add);
  }
  require(x.shape() == shape, "the gradient does not match");
  return in_format_of_inputs(convert(x, grad.dtype()));
}

using Filter = Taps (*)(const Axis&);

// The ops end with a factor for each dimension, and before those `align_corners` if they have it.
std::vector<Taps> upsampling(Filter filter, const Shape& input, const Shape& sizes, size_t rank,
                             DType dtype) {
  require(sizes.size() == rank && input.size() == rank + 2 && input[1] > 0, "a wrong rank");
  const auto tail = context().arguments().values.last(rank + 1);
  // Eager has a kernel of its own for these, which ignores the factor if a size stays or doubles.
  const bool has_shortcut =
      filter == nearest && rank > 1 &&
      (std::reduce(sizes.begin(), sizes.end()) <= 128 ||
       (input[1] > 3 && context().arguments().tensors[0]->suggest_memory_format() !=
                            c10::MemoryFormat::Contiguous));
  std::vector<Taps> all;
  for (size_t i = 0; i < rank; ++i) {
    require(input[i + 2] > 0 && sizes[i] > 0, "an empty image");
    const bool is_whole =
        has_shortcut && (sizes[i] == input[i + 2] || sizes[i] == 2 * input[i + 2]);
    all.push_back(filter({.from = input[i + 2],
                          .to = sizes[i],
                          .dtype = dtype == DType::kF64 ? dtype : DType::kF32,
                          .factor = is_whole ? 0 : tail[i + 1].toOptional<double>().value_or(0),
                          .aligns_corners = tail[0].isBool() && tail[0].toBool()}));
  }
  return all;
}

template <Filter kFilter, int kRank>
Value upsample(Value x, const Shape& sizes) {
  const bool only_copies = kFilter == nearest || kFilter == nearest_exact;
  require(is_float(x.dtype()) || (only_copies && x.dtype() == DType::kU8), "a wrong dtype");
  return resample(x, upsampling(kFilter, x.shape(), sizes, kRank, x.dtype()));
}

template <Filter kFilter, int kRank>
Value upsample_backward(Value grad, const Shape& sizes, const Shape& input) {
  return resample_backward(grad, input, upsampling(kFilter, input, sizes, kRank, grad.dtype()));
}

std::vector<Taps> averages(Value x, std::span<const int64_t> sizes, int64_t rank) {
  require_float(x);
  require(std::ssize(sizes) == rank && (x.rank() == rank + 1 || x.rank() == rank + 2), "a rank");
  std::vector<Taps> all;
  for (int64_t i = 0; i < rank; ++i) {
    all.push_back(average({x.size(i - rank), sizes[i], arithmetic_dtype(x.dtype())}));
  }
  return all;
}

template <int kRank>
Value adaptive_average(Value x, const Shape& sizes) {
  return resample(x, averages(x, sizes, kRank));
}

template <int kRank>
Value adaptive_average_backward(Value grad, Value x) {
  require(grad.rank() >= kRank, "the gradient does not match");
  return resample_backward(grad, x.shape(),
                           averages(x, std::span(grad.shape()).last(kRank), kRank));
}

std::vector<Taps> edges(Value x, const Shape& padding, int64_t rank, bool reflects) {
  require(std::ssize(padding) == 2 * rank && (x.rank() == rank + 1 || x.rank() == rank + 2) &&
              element_count(std::span(x.shape()).last(rank + 1)) > 0 && x.dtype() != DType::kBool,
          "a wrong shape");
  std::vector<Taps> all;
  for (int64_t i = rank - 1; i >= 0; --i) {
    const int64_t last = x.size(-1 - i) - 1;
    const int64_t low = padding[2 * i];
    const int64_t high = padding[2 * i + 1];
    require(last + low + high >= 0 && (!reflects || std::max(low, high) <= last), "bad padding");
    const Value index = places({last + 1 + low + high}, 0) - low;
    all.push_back({reflects ? last - abs(last - abs(index)) : clamp(index, 0, last)});
  }
  return all;
}

template <int kRank, bool kReflects>
Value pad_edges(Value x, const Shape& padding) {
  return resample(x, edges(x, padding, kRank, kReflects));
}

template <int kRank, bool kReflects>
Value pad_edges_backward(Value grad, Value x, const Shape& padding) {
  return resample_backward(grad, x.shape(), edges(x, padding, kRank, kReflects));
}

#define INSTEP_RESAMPLE(name, op, ...) \
  INSTEP_LOWER(name, op<__VA_ARGS__>); \
  INSTEP_LOWER(name "_backward", op##_backward<__VA_ARGS__>)

INSTEP_RESAMPLE("upsample_nearest1d", upsample, nearest, 1);
INSTEP_RESAMPLE("upsample_nearest2d", upsample, nearest, 2);
INSTEP_RESAMPLE("upsample_nearest3d", upsample, nearest, 3);
INSTEP_RESAMPLE("_upsample_nearest_exact1d", upsample, nearest_exact, 1);
INSTEP_RESAMPLE("_upsample_nearest_exact2d", upsample, nearest_exact, 2);
INSTEP_RESAMPLE("_upsample_nearest_exact3d", upsample, nearest_exact, 3);
INSTEP_RESAMPLE("upsample_linear1d", upsample, linear, 1);
INSTEP_RESAMPLE("upsample_bilinear2d", upsample, linear, 2);
INSTEP_RESAMPLE("upsample_trilinear3d", upsample, linear, 3);
INSTEP_RESAMPLE("upsample_bicubic2d", upsample, cubic, 2);
INSTEP_RESAMPLE("_upsample_bilinear2d_aa", upsample, antialiased<1>, 2);
INSTEP_RESAMPLE("_upsample_bicubic2d_aa", upsample, antialiased<2>, 2);
INSTEP_RESAMPLE("_adaptive_avg_pool2d", adaptive_average, 2);
INSTEP_RESAMPLE("_adaptive_avg_pool3d", adaptive_average, 3);
INSTEP_RESAMPLE("reflection_pad1d", pad_edges, 1, true);
INSTEP_RESAMPLE("reflection_pad2d", pad_edges, 2, true);
INSTEP_RESAMPLE("reflection_pad3d", pad_edges, 3, true);
INSTEP_RESAMPLE("replication_pad1d", pad_edges, 1, false);
INSTEP_RESAMPLE("replication_pad2d", pad_edges, 2, false);
INSTEP_RESAMPLE("replication_pad3d", pad_edges, 3, false);

}  // namespace
}  // namespace instep::lower
