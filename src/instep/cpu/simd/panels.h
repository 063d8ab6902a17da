#pragma once

#include "instep/cpu/simd/tile.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Copies `matrix` into panels of kWidth columns, each of them row after row, and widens it on the
// way. The last panel is filled up with zeros as far as a tile reads.
template <int64_t kWidth>
void pack(const Matrix& matrix, float* panels);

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

inline Strided strided(const ScratchMatrix& matrix) { return {matrix.row(0), matrix.stride()}; }

// A right operand that has been packed.
struct Panels {
  static int64_t floats_for(int64_t height, int64_t width) {
    return height * round_up(width, kTileWidth);
  }

  float* at(int64_t row, int64_t column) const {
    return data + (column / kTileWidth * height + row) * kTileWidth + column % kTileWidth;
  }
  // The column starts a panel.
  Panels from(int64_t row, int64_t column = 0) const { return {at(row, column), height}; }

  float* data;
  int64_t height;
};

// With their memory.
class Packed {
 public:
  explicit Packed(const Matrix& matrix)
      : height_(matrix.height()), memory_(Panels::floats_for(height_, matrix.width())) {
    pack<kTileWidth>(matrix, memory_.data());
  }

  Panels from(int64_t row, int64_t column = 0) const {
    return Panels{memory_.data(), height_}.from(row, column);
  }

 private:
  int64_t height_;
  Scratch memory_;
};

struct Sizes {
  int64_t height;
  int64_t width;
  int64_t depth;
};

// out = left @ right, or += if it accumulates, for operands that are in the cache. The rows of
// `out` are contiguous.
void multiply(Strided out, Strided left, Panels right, Sizes sizes, bool accumulates = false);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
