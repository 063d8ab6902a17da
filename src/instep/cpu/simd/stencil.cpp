// Convolutions whose groups have few channels, as a depthwise one's have one. Each lane of a vector
// takes a group, so any window, stride and size of image fills the vectors.

#include "instep/cpu/simd/stencil.h"

#include <algorithm>
#include <utility>

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// A few pixels' sums stay in registers, and a few more pixels' arrays in the first cache.
constexpr int64_t kPixelsInRegisters = 8;
constexpr int64_t kPixelsInCache = 64;

// A unit of work is one sample's kLanes groups. Its image, with a border, lies in a plane of
// [cell, input, lane], its response in [output, pixel, lane], and its weights in [output, term,
// lane].
class Stencil {
 public:
  Stencil(const Convolution& c, const Array& image, const Array& filter, const Array& response)
      : c_(c),
        inputs_(filter.sizes[1]),
        outputs_(filter.sizes[0] / c.groups),
        blocks_(divide_up(c.groups, kLanes)),
        image_(image),
        response_(response),
        image_points_(image.points()),
        response_points_(response.points()),
        filter_{filter.data, outer_sum(filter.points(), filter.along(1)), filter.along(0)},
        plane_size_(inputs_ * kLanes),
        terms_(offsets_of({inputs_, kLanes})) {
    const std::vector<Extent> extents = c.extents(filter.sizes, response.sizes);
    for (int64_t i = image.spatial_rank() - 1; i >= 0; --i) {
      const int64_t step = plane_size_;
      for (int64_t& cell : image_cells_) cell += c.padding[i] * step;
      image_cells_ = outer_sum(offsets_of({image.sizes[2 + i], step}), image_cells_);
      corners_ = outer_sum(offsets_of({response.sizes[2 + i], c.stride[i] * step}), corners_);
      terms_ = outer_sum(offsets_of({filter.sizes[2 + i], c.dilation[i] * step}), terms_);
      plane_size_ *= c.padding[i] + std::max(extents[i].end, image.sizes[2 + i]);
    }
    response_cells_ = offsets_of({std::ssize(corners_), kLanes});
    corners_.resize(round_up(std::ssize(corners_), kPixelsInRegisters));
    term_cells_ = offsets_of({std::ssize(terms_), kLanes});
  }

  void respond(const float* bias) const {
    const Scratch weights(blocks_ * weights_size());
    read_filter(weights.data());
    for_each_unit([&](int64_t unit, float* plane, float* response) {
      for (int64_t input = 0; input < inputs_; ++input) move_image(unit, input, plane, false);
      for (int64_t output = 0; output < outputs_; ++output) {
        const Lanes start = bias_of(bias, unit, output, outputs_);
        gather(plane, weights_of(weights.data(), unit % blocks_, output), start.data(), response);
        move_response(unit, output, response, true);
      }
    });
  }

  void find_image(const float* bias) const {
    const Scratch weights(blocks_ * weights_size());
    read_filter(weights.data());
    for_each_unit([&](int64_t unit, float* plane, float* response) {
      std::fill_n(plane, plane_size_, 0.F);
      for (int64_t input = 0; bias && input < inputs_; ++input) {
        const Lanes start = bias_of(bias, unit, input, inputs_);
        for (const int64_t cell : image_cells_)
          std::ranges::copy(start, plane + cell + input * kLanes);
      }
      for (int64_t output = 0; output < outputs_; ++output) {
        move_response(unit, output, response, false);
        scatter(response, weights_of(weights.data(), unit % blocks_, output), plane);
      }
      for (int64_t input = 0; input < inputs_; ++input) move_image(unit, input, plane, true);
    });
  }

  // Each sample has its own sums, so the bits do not depend on the number of threads.
  void find_filter() const {
    const int64_t size = blocks_ * weights_size();
    std::vector<float> sums(image_.sizes[0] * size);
    for_each_unit([&](int64_t unit, float* plane, float* response) {
      for (int64_t input = 0; input < inputs_; ++input) move_image(unit, input, plane, false);
      for (int64_t output = 0; output < outputs_; ++output) {
        move_response(unit, output, response, false);
        correlate(plane, response, weights_of(sums.data(), unit, output));
      }
    });
    for (int64_t count = image_.sizes[0]; count > 1; count -= count / 2) {
      const float* const later = &sums[(count - count / 2) * size];
#pragma omp simd
      for (int64_t i = 0; i < count / 2 * size; ++i) sums[i] += later[i];
    }
    move_filter(sums.data(), true);
  }

 private:
  using Lanes = std::array<float, kLanes>;

  int64_t weights_size() const { return outputs_ * std::ssize(terms_) * kLanes; }
  float* weights_of(float* all, int64_t block, int64_t output) const {
    return all + block * weights_size() + output * std::ssize(terms_) * kLanes;
  }
  int64_t first_group(int64_t unit) const { return unit % blocks_ * kLanes; }
  int64_t lanes_of(int64_t unit) const { return std::min(kLanes, c_.groups - first_group(unit)); }

  Lanes bias_of(const float* bias, int64_t unit, int64_t channel, int64_t channels) const {
    Lanes lanes{};
    for (int64_t i = 0; bias && i < lanes_of(unit); ++i)
      lanes[i] = bias[(first_group(unit) + i) * channels + channel];
    return lanes;
  }

  template <class Action>
  void for_each_unit(Action action) const {
    const int64_t response_size = std::ssize(corners_) * kLanes;
    c_.parallel_for(image_.sizes[0] * blocks_, kElementsForAThread / plane_size_ + 1,
                    [&](int64_t begin, int64_t end) {
                      const Scratch memory(plane_size_ + response_size);
                      std::fill_n(memory.data(), plane_size_ + response_size, 0.F);
                      for (int64_t unit = begin; unit < end; ++unit)
                        action(unit, memory.data(), memory.data() + plane_size_);
                    });
  }

  // Between an array, whose groups are `stride` apart, and their lanes. It writes the array or not.
  void move(int64_t unit, Elements array, Offsets points, int64_t stride, float* lanes,
            Offsets cells, bool writes) const {
    static constexpr auto kAllLanes = offsets_of<kLanes>(1);
    const auto groups = offsets_of<kLanes>(stride);
    const Matrix outer{array + first_group(unit) * stride, points,
                       Offsets(groups).first(lanes_of(unit))};
    const Matrix inner{lanes, cells, Offsets(kAllLanes).first(lanes_of(unit))};
    writes ? copy(inner, outer) : copy(outer, inner);
  }

  Elements channel_of(const Array& x, int64_t unit, int64_t channel) const {
    return x.data + unit / blocks_ * x.strides[0] + channel * x.strides[1];
  }
  void move_image(int64_t unit, int64_t input, float* plane, bool writes) const {
    move(unit, channel_of(image_, unit, input), image_points_, inputs_ * image_.strides[1],
         plane + input * kLanes, image_cells_, writes);
  }
  void move_response(int64_t unit, int64_t output, float* response, bool writes) const {
    move(unit, channel_of(response_, unit, output), response_points_,
         outputs_ * response_.strides[1], response, response_cells_, writes);
  }
  void move_filter(float* weights, bool writes) const {
    const int64_t stride = filter_.columns.size() > 1 ? filter_.columns[1] : 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      for (int64_t output = 0; output < outputs_; ++output) {
        move(block, filter_.data + output * stride, filter_.rows, outputs_ * stride,
             weights_of(weights, block, output), term_cells_, writes);
      }
    }
  }
  void read_filter(float* weights) const {
    std::fill_n(weights, blocks_ * weights_size(), 0.F);
    move_filter(weights, false);
  }

  INSTEP_SIMD void gather(const float* plane, const float* weights, const float* start,
                          float* response) const {
    for (int64_t first = 0; first < std::ssize(corners_); first += kPixelsInRegisters) {
      std::array<const float*, kPixelsInRegisters> corners;
      Floats sums[kPixelsInRegisters];  // NOLINT(modernize-avoid-c-arrays): as in a tile.
#pragma GCC unroll 8
      for (int64_t i = 0; i < kPixelsInRegisters; ++i) {
        corners[i] = plane + corners_[first + i];
        sums[i] = load(start);
      }
      for (const float* next = weights; const int64_t term : terms_) {
        const Floats weight = load(std::exchange(next, next + kLanes));
#pragma GCC unroll 8
        for (int64_t i = 0; i < kPixelsInRegisters; ++i)
          sums[i] = fma(load(corners[i] + term), weight, sums[i]);
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < kPixelsInRegisters; ++i)
        store(response + (first + i) * kLanes, sums[i]);
    }
  }

  INSTEP_SIMD void scatter(const float* response, const float* weights, float* plane) const {
    const int64_t pixels = std::ssize(response_points_);
    const int64_t* const corners = corners_.data();
    for (int64_t first = 0; first < pixels; first += kPixelsInCache) {
      const int64_t end = std::min(first + kPixelsInCache, pixels);
      for (const float* next = weights; const int64_t term : terms_) {
        const Floats weight = load(std::exchange(next, next + kLanes));
#pragma GCC unroll 4
        for (int64_t i = first; i < end; ++i) {
          float* const cell = plane + term + corners[i];
          store(cell, fma(load(response + i * kLanes), weight, load(cell)));
        }
      }
    }
  }

  INSTEP_SIMD void correlate(const float* plane, const float* response, float* weights) const {
    const int64_t pixels = std::ssize(response_points_);
    const int64_t* const corners = corners_.data();
    for (int64_t first = 0; first < pixels; first += kPixelsInCache) {
      const int64_t end = std::min(first + kPixelsInCache, pixels);
      for (float* total = weights; const int64_t term : terms_) {
        constexpr int64_t kSums = 4;
        Floats sums[kSums]{};  // NOLINT(modernize-avoid-c-arrays): as in a tile.
        int64_t i = first;
        for (; i + kSums <= end; i += kSums) {
#pragma GCC unroll 4
          for (int64_t j = 0; j < kSums; ++j) {
            sums[j] = fma(load(plane + term + corners[i + j]), load(response + (i + j) * kLanes),
                          sums[j]);
          }
        }
        for (; i < end; ++i)
          sums[0] = fma(load(plane + term + corners[i]), load(response + i * kLanes), sums[0]);
        store(total, load(total) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
        total += kLanes;
      }
    }
  }

  const Convolution& c_;
  // In a group.
  int64_t inputs_;
  int64_t outputs_;
  int64_t blocks_;
  Array image_;
  Array response_;
  Table image_points_;
  Table response_points_;
  Unfolded filter_;

  int64_t plane_size_;
  // In the plane: each term from a window's corner, each pixel of the image, and each window.
  Table terms_;
  Table image_cells_{0};
  Table corners_{0};
  Table response_cells_;
  Table term_cells_;
};

}  // namespace

const Convolution::Method kByStencil{
    [](const Convolution& c, const Array& image, const Array& filter, const float* bias,
       const Array& out) { Stencil(c, image, filter, out).respond(bias); },
    [](const Convolution& c, const Array& response, const Array& filter, const float* bias,
       const Array& out) { Stencil(c, out, filter, response).find_image(bias); },
    [](const Convolution& c, const Array& image, const Array& response, const Array& out) {
      Stencil(c, image, out, response).find_filter();
    }};

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
