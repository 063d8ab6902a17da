#include "instep/cpu/simd/product.h"

#include <algorithm>
#include <optional>

#include "instep/cpu/simd/panels.h"
#include "instep/cpu/simd/tile.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// A strip of the left operand stays in the first cache, and a block of the right in the second.
constexpr int64_t kMostDepth = 256;
constexpr int64_t kBlockFloats = 1 << 16;
constexpr int64_t kMostRows = 1536;
constexpr int64_t kShortestRun = 8;
// With rows further apart, a block falls into too few of the caches' sets.
constexpr int64_t kWidestInPlace = 256;

// The size of the fewest equal blocks of at most about `most`, as a multiple of `unit`.
int64_t block_size(int64_t total, int64_t most, int64_t unit) {
  return round_up(divide_up(total, divide_up(total, most)), unit);
}

std::vector<Run> runs_of(Offsets offsets) {
  if (is_contiguous(offsets)) return {{.offset = offsets[0], .length = std::ssize(offsets)}};
  std::vector<Run> runs;
  for (const int64_t offset : offsets) {
    if (runs.empty() || runs.back().offset + runs.back().length != offset) runs.push_back({offset});
    ++runs.back().length;
  }
  return runs;
}

// The distance between the rows if they are contiguous and evenly spaced, and otherwise zero.
int64_t row_stride(const Source& matrix) {
  const int64_t stride = matrix.height() > 1 ? matrix.rows[1] - matrix.rows[0] : 0;
  return is_evenly_spaced(matrix.rows, stride) && is_contiguous(matrix.columns) ? stride : 0;
}

// A block of the left operand: in place if its rows are mostly contiguous or its columns are
// contiguous and close together, and packed otherwise.
class LeftBlock {
 public:
  explicit LeftBlock(const Source& matrix) : matrix_(matrix) {
    if (const int64_t stride = row_stride(matrix.transposed());
        stride > 0 && stride <= kWidestInPlace) {
      step_ = stride;
      runs_ = {{.offset = matrix.columns[0], .length = matrix.width()}};
      return;
    }
    runs_ = runs_of(matrix.columns);
    if (std::ssize(runs_) * kShortestRun <= matrix.width()) return;
    packed_.emplace(round_up(matrix.height(), kTileHeight) * matrix.width());
    pack<kTileHeight>(matrix.transposed(), packed_->data());
    step_ = kTileHeight;
    runs_ = {{.offset = 0, .length = matrix.width()}};
  }

  // Points `strip` at the rows from `top` on, and at those that come next.
  void aim(Strip& strip, int64_t top) const {
    strip.runs = runs_;
    strip.step = step_;
    for (int64_t i = 0; i < kTileHeight; ++i) {
      const int64_t next = std::min(top + kTileHeight + i, matrix_.height() - 1);
      if (packed_) {
        strip.left[i] = packed_->data() + top * matrix_.width() + i;
        strip.upcoming[i] = packed_->data() + next * matrix_.width();
      } else {
        strip.left[i] = matrix_.row(std::min(top + i, matrix_.height() - 1));
        strip.upcoming[i] = matrix_.row(next) + runs_[0].offset;
      }
    }
    strip.upcoming_length = packed_ || step_ == 1 ? runs_[0].length : 0;
  }

 private:
  Source matrix_;
  std::vector<Run> runs_;
  int64_t step_ = 1;
  std::optional<Scratch> packed_;
};

void multiply_block(const LeftBlock& left, const Product& block, float* panels) {
  Strip strip{.right = panels,
              .panel_stride = block.right.height() * kTileWidth,
              .is_dense = is_contiguous(block.out.columns),
              .accumulates = block.accumulates,
              .bias = block.bias};
  if (block.right.width() == kTileWidth && row_stride(block.right) == kTileWidth) {
    strip.right = block.right.row(0) + block.right.columns[0];  // It is a panel as it stands.
  } else {
    pack<kTileWidth>(block.right, panels);
  }
  for (int64_t top = 0; top < block.out.height(); top += kTileHeight) {
    strip.out = block.out.with_rows(top, std::min(kTileHeight, block.out.height() - top));
    left.aim(strip, top);
    multiply(strip);
  }
}

void fill_with_bias(const Product& product) {
  for (int64_t i = 0; i < product.out.height(); ++i) {
    for (int64_t j = 0; j < product.out.width(); ++j) {
      product.out.row(i)[product.out.columns[j]] = product.bias ? product.bias[j] : 0;
    }
  }
}

void multiply_in_blocks(const Product& product) {
  const int64_t height = block_size(product.out.height(), kMostRows, kTileHeight);
  const int64_t depth = block_size(product.left.width(), kMostDepth, kLineFloats);
  const int64_t width = block_size(product.out.width(), kBlockFloats / depth, kTileWidth);
  const Scratch panels(depth * width);
  for (int64_t top = 0; top < product.out.height(); top += height) {
    for (int64_t inner = 0; inner < product.left.width(); inner += depth) {
      const Product slab = product.with_rows(top, height).with_depth(inner, depth);
      const LeftBlock left(slab.left);
      for (int64_t first = 0; first < product.out.width(); first += width) {
        multiply_block(left, slab.with_columns(first, width), panels.data());
      }
    }
  }
}

// For a result whose columns are contiguous, as an image's channels are when they come first. Tiles
// would write a few floats to each of many lines, so a band is made the other way round, and
// turned.
void multiply_and_turn(const Product& product) {
  constexpr int64_t kBandFloats = 1 << 16;
  const int64_t width = product.out.width();
  const int64_t most = std::clamp(kBandFloats / width, kMostRows / 4, kMostRows);
  const int64_t height = block_size(product.out.height(), most, 4 * kTileHeight);
  const int64_t stride = round_up(width, kLineFloats) | kLineFloats;  // Spreads rows over the sets.
  const Scratch memory(height * stride);
  const Table rows = offsets_of({height, stride});
  const Table columns = offsets_of({width, 1});
  for (int64_t top = 0; top < product.out.height(); top += height) {
    Product band = product.with_rows(top, height);
    const Target out = band.out;
    band.out = Target{memory.data(), rows, columns}.with_rows(0, out.height());
    multiply_in_blocks(band);
    for (int64_t first = 0; const Run& run : runs_of(out.rows)) {
      copy(band.out.with_rows(first, run.length).transposed(),
           {out.data + run.offset, out.columns, {}});
      first += run.length;
    }
  }
}

}  // namespace

void multiply_product(const Product& product) {
  if (product.left.width() == 0) return product.accumulates ? void() : fill_with_bias(product);
  const bool is_turned =
      !product.accumulates && !is_contiguous(product.out.columns) &&
      std::ssize(runs_of(product.out.rows)) * kShortestRun <= product.out.height();
  (is_turned ? multiply_and_turn : multiply_in_blocks)(product);
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
