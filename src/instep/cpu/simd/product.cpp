#include "instep/cpu/simd/product.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "instep/base/processor.h"
#include "instep/cpu/simd/pairs.h"
#include "instep/cpu/simd/panels.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// A block of the right operand stays in the second cache.
constexpr int64_t kBlockFloats = 1 << 16;
constexpr int64_t kMostRows = 1536;
constexpr int64_t kShortestRun = 8;

bool has_runs_of(int64_t length, const std::vector<Run>& runs, int64_t total) {
  return runs.size() == 1 || std::ssize(runs) * length <= total;
}

// A block of the left operand. Floats whose rows are mostly contiguous are read in place.
class LeftBlock {
 public:
  LeftBlock(const Matrix& given, bool has_pairs)
      : matrix_(has_pairs ? paired_.emplace(given.transposed()).matrix().transposed() : given),
        runs_(runs_of(matrix_.columns)) {
    const Matrix matrix = matrix_;
    if (!has_runs_of(kShortestRun, runs_, matrix.width())) {
      packed_.emplace(round_up(matrix.height(), kTileHeight) * matrix.width());
      pack<kTileHeight>(matrix.transposed(), packed_->data());
    } else if (matrix.data.is_narrow()) {
      matrix_ = widened_.emplace(matrix.height(), matrix.width()).whole();
      copy(matrix, matrix_);
    } else {
      return;
    }
    runs_ = {{.offset = 0, .length = matrix.width()}};
  }

  // Points `strip` at the rows from `top` on, and at those that come next.
  void aim(Strip& strip, int64_t top) const {
    const int64_t rows_left = matrix_.height() - top;
    strip.height = packed_ ? std::min(kTileHeight, rows_left) : strip_height(rows_left);
    strip.runs = runs_;
    strip.step = packed_ ? kTileHeight : 1;
    for (int64_t i = 0; i < kTileHeight; ++i) {
      const int64_t next = std::min(top + strip.height + i, matrix_.height() - 1);
      if (packed_) {
        strip.left[i] = packed_->data() + top * matrix_.width() + i;
        strip.upcoming[i] = packed_->data() + next * matrix_.width();
      } else {
        const float* const data = matrix_.data.as<float>();
        strip.left[i] = data + matrix_.rows[top + std::min(i, rows_left - 1)];
        strip.upcoming[i] = data + matrix_.rows[next] + runs_[0].offset;
      }
    }
    strip.upcoming_length = runs_[0].length;
  }

 private:
  std::optional<PairedRows> paired_;
  Matrix matrix_;
  std::vector<Run> runs_;
  std::optional<Scratch> packed_;
  std::optional<ScratchMatrix> widened_;
};

Strip::Addend addend_of(const Product& product) {
  if (product.accumulates) return Strip::Addend::kOut;
  if (!product.bias) return Strip::Addend::kNothing;
  return product.is_bias_by_row ? Strip::Addend::kBiasByRow : Strip::Addend::kBiasByColumn;
}

// Unless `narrow` is null, each strip is also written there, while it is in the cache.
void multiply_block(const LeftBlock& left, const Product& block, const Matrix* narrow) {
  const Packed packed(block.right, multiplies_pairs(block.format()));
  const Panels right = packed.from(0);
  Strip strip{.width = block.out.width(),
              .right = right.data,
              .panel_stride = right.height * kTileWidth,
              .has_pairs = right.has_pairs,
              .addend = addend_of(block),
              .bias = block.bias,
              .fetches = true};
  float* const out = block.out.data.as<float>() + block.out.columns[0];
  for (int64_t top = 0; top < block.out.height(); top += strip.height) {
    left.aim(strip, top);
    for (int64_t i = 0; i < strip.height; ++i) strip.out[i] = out + block.out.rows[top + i];
    if (strip.addend == Strip::Addend::kBiasByRow) strip.bias = block.bias + top;
    for (int64_t i = 0; narrow && i < strip.height; ++i) {
      const auto* const row = (narrow->row(top + i) + narrow->columns[0]).as<uint16_t>();
      for (int64_t j = 0; j < strip.width; j += 2 * kLineFloats) __builtin_prefetch(row + j, 1);
    }
    multiply(strip);
    for (int64_t i = 0; narrow && i < strip.height; ++i)
      (narrow->row(top + i) + narrow->columns[0]).write(strip.out[i], strip.width);
  }
}

// For a result of floats whose columns lie in those runs. Unless `narrow` is null, it gets a copy.
void multiply_in_blocks(const Product& product, const std::vector<Run>& runs,
                        const Matrix* narrow = nullptr) {
  const int64_t height = block_size(product.out.height(), kMostRows, kTileHeight);
  const int64_t depth = Product::block_depth(product.left.width(), product.format());
  const bool has_pairs = multiplies_pairs(product.format());
  const int64_t most_width = kBlockFloats / (has_pairs ? depth / 2 : depth);
  for (int64_t top = 0; top < product.out.height(); top += height) {
    for (int64_t inner = 0; inner < product.left.width(); inner += depth) {
      const Product slab = product.with_rows(top, height).with_depth(inner, depth);
      const LeftBlock left(slab.left, has_pairs);
      const bool finishes = narrow && inner + depth >= product.left.width();
      for (int64_t first = 0; const Run& run : runs) {
        const int64_t width = block_size(run.length, most_width, kTileWidth);
        for (int64_t done = 0; done < run.length; done += width) {
          const Product block = slab.with_columns(first + done, std::min(width, run.length - done));
          const Matrix copied = finishes ? narrow->with_rows(top, block.out.height())
                                               .with_columns(first + done, block.out.width())
                                         : Matrix();
          multiply_block(left, block, finishes ? &copied : nullptr);
        }
        first += run.length;
      }
    }
  }
}

// For any other result, a part is made in floats, and then copied.
void multiply_and_copy(const Product& product) {
  constexpr int64_t kWidestPart = 1024;
  const int64_t width = block_size(product.out.width(), kWidestPart, kTileWidth);
  const int64_t most = std::clamp<int64_t>(kBlockFloats / width, kMostRows / 2, kMostRows);
  const int64_t height = block_size(product.out.height(), most, 4 * kTileHeight);
  const bool is_by_strips = product.out.data.is_narrow() && is_contiguous(product.out.columns);
  const ScratchMatrix floats(height, width);
  for (int64_t top = 0; top < product.out.height(); top += height) {
    for (int64_t first = 0; first < product.out.width(); first += width) {
      Product part = product.with_rows(top, height).with_columns(first, width);
      const Matrix out = std::exchange(part.out, floats.like(part.out));
      if (part.accumulates) copy(out, part.out);
      multiply_in_blocks(part, {{.length = out.width()}}, is_by_strips ? &out : nullptr);
      if (!is_by_strips) copy(part.out, out);
    }
  }
}

// For a narrow result whose sums are one block, only one strip's floats are kept at a time.
void multiply_strip_by_strip(const Product& product) {
  const ScratchMatrix floats(kTileHeight, product.out.width());
  Table rows(product.out.height());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = floats.whole().rows[i % kTileHeight];
  Product in_floats = product;
  in_floats.out = {floats.row(0), rows, floats.whole().columns};
  multiply_in_blocks(in_floats, {{.length = product.out.width()}}, &product.out);
}

void fill_with_bias(const Product& product) {
  if (product.is_bias_by_row) return fill_with_bias(product.transposed());
  const ScratchMatrix row(1, product.out.width());
  row.clear();
  if (product.bias) std::copy_n(product.bias, product.out.width(), row.row(0));
  copy({row.row(0), Table(product.out.height()), row.whole().columns}, product.out);
}

}  // namespace

void multiply_product(const Product& product) {
  if (product.left.width() == 0) return product.accumulates ? void() : fill_with_bias(product);
  const std::vector<Run> runs = runs_of(product.out.columns);
  if (!product.out.data.is_narrow() && has_runs_of(8 * kTileWidth, runs, product.out.width()))
    return multiply_in_blocks(product, runs);
  const bool is_one_block = product.left.width() <= most_block_depth(product.format());
  if (product.out.data.is_narrow() && runs.size() == 1 && is_one_block && !product.accumulates)
    return multiply_strip_by_strip(product);
  multiply_and_copy(product);
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
