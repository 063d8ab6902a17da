#include "instep/cpu/tuned/convolution.h"

#include <algorithm>

#include "instep/cpu/tuned/product.h"

namespace instep::cpu::tuned {
namespace {

// The terms of one sum: each tap with each channel, in the order that suits the image's memory.
Table terms_of(Offsets taps, Offsets channels, const Bordered& image) {
  return image.stride(1) == 1 ? outer_sum(taps, channels) : outer_sum(channels, taps);
}

// Whether products can read the image whichever way it lies.
bool suits_any_layout(const Array& image, Offsets filter) {
  constexpr int64_t kShortestRun = 8;
  return std::ranges::max(filter.subspan(2)) == 1 ||
         (filter.back() >= kShortestRun && image.strides.back() == 1);
}

// A row for each point of the response, and a column for each term.
class Patches {
 public:
  Patches(const Convolution& c, const Array& image, const Array& filter, Offsets response)
      : image_(image, c.extents(filter.sizes, response), c.parallel_for,
               suits_any_layout(image, filter.sizes)),
        channels_(filter.sizes[1]),
        rows_(offsets_of({image.sizes[0], image_.stride(0)})),
        weights_{filter.data, terms_of(filter.points(), filter.along(1), image_), filter.along(0)} {
    Table taps{0};
    for (int64_t i = 0; i < image.spatial_rank(); ++i) {
      const int64_t step = image_.stride(2 + i);
      rows_ = outer_sum(rows_, offsets_of({response[2 + i], c.stride[i] * step}));
      for (int64_t& tap : taps) tap -= c.padding[i] * step;
      taps = outer_sum(taps, offsets_of({filter.sizes[2 + i], c.dilation[i] * step}));
    }
    columns_ = terms_of(taps, offsets_of({channels_, image_.stride(1)}), image_);
  }

  Matrix group(int64_t index) const {
    return {image_.data() + index * channels_ * image_.stride(1), rows_, columns_};
  }
  // The filter, with a row for each term, and a column for each output.
  const Unfolded& weights() const { return weights_; }
  bool has_channels_first() const { return image_.stride(1) != 1; }

 private:
  Bordered image_;
  int64_t channels_;
  Table rows_;
  Table columns_;
  Unfolded weights_;
};

// The points of an image whose positions leave the same remainders by the stride. They all meet the
// same taps of the filter, so they are one product.
struct Phase {
  Table image_points;
  Table response_points;
  Table response_taps{0};
  Table filter_taps{0};
};

template <class Make>
void multiply_groups(const Convolution& c, Make product_of) {
  std::vector<Product> products;
  for (int64_t group = 0; group < c.groups; ++group) products.push_back(product_of(group));
  multiply_all(products, c.parallel_for);
}

void find_response(const Convolution& c, const Array& image, const Array& filter, const float* bias,
                   const Array& out) {
  const Patches patches(c, image, filter, out.sizes);
  const Unfolded pixels = pixels_of(out);
  multiply_groups(c, [&](int64_t group) {
    const Product product{.left = patches.group(group),
                          .right = patches.weights().group(group, c.groups),
                          .out = pixels.group(group, c.groups),
                          .bias = bias ? bias + group * (out.sizes[1] / c.groups) : nullptr};
    return patches.has_channels_first() && filter.point_count() == 1 ? product.transposed()
                                                                     : product;
  });
}

void find_filter(const Convolution& c, const Array& image, const Array& response,
                 const Array& out) {
  const Patches patches(c, image, out, response.sizes);
  const Unfolded pixels = pixels_of(response);
  multiply_groups(c, [&](int64_t group) {
    return Product{.left = pixels.group(group, c.groups).transposed(),
                   .right = patches.group(group),
                   .out = patches.weights().group(group, c.groups).transposed()};
  });
}

std::vector<Phase> phases_of(const Convolution& c, const Bordered& response, const Array& filter,
                             const Array& image) {
  std::vector<Phase> phases{{image.along(0), offsets_of({image.sizes[0], response.stride(0)})}};
  for (int64_t i = 0; i < image.spatial_rank(); ++i) {
    const int64_t stride = c.stride[i];
    std::vector<Phase> finer;
    for (int64_t first = 0; first < std::min(stride, image.sizes[2 + i]); ++first) {
      const int64_t count = divide_up(image.sizes[2 + i] - first, stride);
      const Table image_points = outer_sum(Table{first * image.strides[2 + i]},
                                           offsets_of({count, stride * image.strides[2 + i]}));
      const Table response_points = offsets_of({count, response.stride(2 + i)});
      Table response_taps;
      Table filter_taps;
      for (int64_t tap = filter.sizes[2 + i] - 1; tap >= 0; --tap) {
        const int64_t shift = first + c.padding[i] - tap * c.dilation[i];
        if (shift % stride != 0) continue;
        response_taps.push_back(shift / stride * response.stride(2 + i));
        filter_taps.push_back(tap * filter.strides[2 + i]);
      }
      for (const Phase& phase : phases) {
        finer.push_back({outer_sum(phase.image_points, image_points),
                         outer_sum(phase.response_points, response_points),
                         outer_sum(phase.response_taps, response_taps),
                         outer_sum(phase.filter_taps, filter_taps)});
      }
    }
    phases = std::move(finer);
  }
  return phases;
}

void find_image(const Convolution& c, const Array& response, const Array& filter, const float* bias,
                const Array& out) {
  std::vector<Extent> extents;
  for (int64_t i = 0; i < out.spatial_rank(); ++i) {
    extents.push_back({(c.padding[i] - (filter.sizes[2 + i] - 1) * c.dilation[i]) / c.stride[i],
                       (out.sizes[2 + i] - 1 + c.padding[i]) / c.stride[i] + 1});
  }
  const bool has_one_tap = std::ranges::equal(filter.sizes.subspan(2), c.stride, std::less_equal());
  const Bordered source(response, extents, c.parallel_for, has_one_tap);
  const int64_t outputs = filter.sizes[0] / c.groups;
  const int64_t channels = filter.sizes[1];
  const Table filter_channels = filter.along(1);
  const Table image_channels = offsets_of({channels, out.strides[1]});
  for (const Phase& phase : phases_of(c, source, filter, out)) {
    const Table columns = outer_sum(phase.response_taps, offsets_of({outputs, source.stride(1)}));
    const Table rows = outer_sum(phase.filter_taps, offsets_of({outputs, filter.strides[0]}));
    multiply_groups(c, [&](int64_t group) {
      const Product product{
          .left = {source.data() + group * outputs * source.stride(1), phase.response_points,
                   columns},
          .right = {filter.data + group * outputs * filter.strides[0], rows, filter_channels},
          .out = {out.data + group * channels * out.strides[1], phase.image_points, image_channels},
          .bias = bias ? bias + group * channels : nullptr};
      return source.stride(1) == 1 ? product : product.transposed();
    });
  }
}

}  // namespace

std::vector<Extent> Convolution::extents(Offsets filter, Offsets response) const {
  std::vector<Extent> extents;
  for (size_t i = 0; i < stride.size(); ++i) {
    const int64_t last = (response[2 + i] - 1) * stride[i] + (filter[2 + i] - 1) * dilation[i];
    extents.push_back({-padding[i], last + 1 - padding[i]});
  }
  return extents;
}

const Convolution::Method kByProducts{find_response, find_image, find_filter};

}  // namespace instep::cpu::tuned
