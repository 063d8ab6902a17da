#include "instep/cpu/tuned/product.h"

#include <algorithm>

#include "instep/base/processor.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu::tuned {
namespace {

// A product, as units of whole rows or columns of tiles.
struct Units {
  explicit Units(const Product& product)
      // Each thread reads all of the operand that is not split, so split the larger.
      : are_rows(product.out.height() > product.out.width()),
        size(are_rows ? kernels().tile_height : kernels().tile_width),
        count(divide_up(are_rows ? product.out.height() : product.out.width(), size)),
        work(size * std::min(product.out.height(), product.out.width()) *
             (product.left.width() + 1)) {}

  bool are_rows;
  int64_t size;
  int64_t count;
  // Of one.
  int64_t work;
};

}  // namespace

// A strip of the left operand then stays in the first cache.
int64_t Product::block_depth(int64_t depth, Format format) {
  return block_size(depth, most_block_depth(format), 64);
}

Product Product::with_rows(int64_t first, int64_t most) const {
  Product part = *this;
  const int64_t count = std::min(most, out.height() - first);
  part.left = left.with_rows(first, count);
  part.out = out.with_rows(first, count);
  if (bias && is_bias_by_row) part.bias += first;
  return part;
}

Product Product::with_columns(int64_t first, int64_t most) const {
  Product part = *this;
  const int64_t count = std::min(most, out.width() - first);
  part.right = right.with_columns(first, count);
  part.out = out.with_columns(first, count);
  if (bias && !is_bias_by_row) part.bias += first;
  return part;
}

Product Product::with_depth(int64_t first, int64_t most) const {
  Product part = *this;
  const int64_t count = std::min(most, left.width() - first);
  part.left = left.with_columns(first, count);
  part.right = right.with_rows(first, count);
  part.accumulates |= first > 0;
  return part;
}

Product Product::transposed() const {
  return {right.transposed(), left.transposed(), out.transposed(), bias,
          accumulates,        !is_bias_by_row};
}

void multiply_all(std::span<const Product> products, const ParallelFor& parallel_for) {
  int64_t total = 0;
  for (const Product& product : products) {
    const Units units(product);
    total += units.count * units.work;
  }
  // A unit goes to the thread in whose share of the work it starts.
  parallel_for(total, kMultiplicationsForAThread, [&](int64_t begin, int64_t end) {
    for (int64_t start = 0; const Product& product : products) {
      const Units units(product);
      if (units.work == 0) continue;
      const auto before = [&](int64_t place) {
        return std::min(divide_up(std::max<int64_t>(place - start, 0), units.work), units.count);
      };
      if (const int64_t first = before(begin), count = before(end) - first; count > 0) {
        const auto part = units.are_rows ? &Product::with_rows : &Product::with_columns;
        kernels().multiply((product.*part)(first * units.size, count * units.size));
      }
      start += units.count * units.work;
    }
  });
}

}  // namespace instep::cpu::tuned
