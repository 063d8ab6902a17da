#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "instep/base/elements.h"
namespace instep::cpu::tuned {

constexpr int64_t kLineFloats = 16;

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// A distance between rows that spreads a column over all the sets of a cache.
constexpr int64_t spread(int64_t width) { return round_up(width, kLineFloats) | kLineFloats; }

using Table = std::vector<int64_t>;
using Offsets = std::span<const int64_t>;

// Element (i, j) is at data[rows[i] + columns[j]]. That describes any strided matrix, and the
// patches of an image too.
struct Matrix {
  Elements row(int64_t i) const { return data + rows[i]; }
  int64_t height() const { return std::ssize(rows); }
  int64_t width() const { return std::ssize(columns); }
  Matrix transposed() const { return {data, columns, rows}; }
  Matrix with_rows(int64_t first, int64_t count) const {
    return {data, rows.subspan(first, count), columns};
  }
  Matrix with_columns(int64_t first, int64_t count) const {
    return {data, rows, columns.subspan(first, count)};
  }

  Elements data;
  Offsets rows;
  Offsets columns;
};

// Element (i, j) is at data[i * stride + j * step].
struct Strided {
  Strided from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column * step, stride, step};
  }
  Strided transposed() const { return {data, step, stride}; }

  float* data;
  int64_t stride;
  int64_t step = 1;
};

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

// The offset of each step along it.
Table offsets_of(Axis axis);
template <int64_t kSize>
constexpr std::array<int64_t, kSize> offsets_of(int64_t stride) {
  std::array<int64_t, kSize> offsets{};
  for (int64_t i = 0; i < kSize; ++i) offsets[i] = i * stride;
  return offsets;
}
// Each of `inner` after each of `outer`.
Table outer_sum(Offsets outer, Offsets inner);

// Some offsets at equal distances.
struct Run {
  int64_t offset = 0;
  int64_t length = 0;
};

// Cuts them where they are not neighbours.
std::vector<Run> runs_of(Offsets offsets);

// Between any two layouts and formats.
void copy(const Matrix& from, const Matrix& to);

inline bool is_evenly_spaced(Offsets offsets, int64_t stride) {
  int64_t differences = 0;
#pragma omp simd reduction(| : differences)
  for (size_t i = 1; i < offsets.size(); ++i) differences |= offsets[i] - offsets[i - 1] - stride;
  return differences == 0;
}

inline bool is_contiguous(Offsets offsets) { return is_evenly_spaced(offsets, 1); }

}  // namespace instep::cpu::tuned
