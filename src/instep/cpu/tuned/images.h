#pragma once

// A convolution's arrays as matrices.

#include <optional>

#include "instep/base/parallel_for.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned {

// An image or a response is [batch, channels, space...], and a filter [outputs, channels,
// space...].
struct Array {
  int64_t spatial_rank() const { return std::ssize(sizes) - 2; }
  Table along(int64_t dim) const { return offsets_of({sizes[dim], strides[dim]}); }
  // Each point in space, after each offset of `outer`.
  Table points(Table outer = {0}) const;
  int64_t point_count() const;

  Elements data;
  Offsets sizes;
  Offsets strides;
};

// A matrix that owns its offsets.
struct Unfolded {
  Matrix whole() const { return {data, rows, columns}; }
  Matrix group(int64_t index, int64_t groups) const {
    const int64_t width = std::ssize(columns) / groups;
    return whole().with_columns(index * width, width);
  }

  Elements data;
  Table rows;
  Table columns;
};

// A row for each sample and point, and a column for each channel.
inline Unfolded pixels_of(const Array& x) { return {x.data, x.points(x.along(0)), x.along(1)}; }

// The positions [begin, end) along one dimension.
struct Extent {
  int64_t begin;
  int64_t end;
};

// An array that reads as zero anywhere else within the given extents.
class Bordered {
 public:
  // It is a copy in floats with its channels last, unless it needs no border and either is that
  // already or `may_stay`.
  Bordered(const Array& x, const std::vector<Extent>& extents, const ParallelFor& parallel_for,
           bool may_stay = false);

  Elements data() const { return data_; }
  int64_t stride(int64_t dim) const { return strides_[dim]; }

 private:
  Elements data_;
  Table strides_;
  std::optional<Scratch> memory_;
};

}  // namespace instep::cpu::tuned
