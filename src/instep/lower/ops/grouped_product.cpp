// The products of a mixture of experts. Offsets, which are data, divide one dimension into groups.

#include <bit>

#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"
#include "instep/lower/matrices.h"

namespace instep::lower {
namespace {

// The rows of each group, cut into tiles of one size. So shapes are fixed, no row is dropped, and
// less than a tile is wasted on each group.
class Tiling {
 public:
  // `body` gets a tile's first row, its group, a function that takes the tile out of a padded
  // matrix, and the state.
  using Take = std::function<Value(Value)>;
  using Body =
      std::function<Value(Value start, Value group, const Take& take, const Values& state)>;

  Tiling(Value ends, int64_t rows)
      : height_(static_cast<int64_t>(
            std::clamp<uint64_t>(std::bit_floor<uint64_t>(rows / ends.count() / 2), 8, 512))),
        usual_count_(rows / height_ + ends.count() / 2) {
    const int64_t groups = ends.count();
    const Value begins = slice_dim(pad(ends, scalar_like(ends, 0), {1}, {0}), 0, 0, groups);
    const Value counts = (ends - begins + (height_ - 1)) / height_;
    const Value totals = running_sum(counts, 0);
    count_ = reshape(slice_dim(totals, 0, groups - 1, groups), {});
    const Value tile = places({rows / height_ + groups}, 0);
    const Value group = minimum(search_sorted(totals, tile, /*right=*/true), groups - 1);
    const Value start = take(begins, 0, group) + (tile - take(totals - counts, 0, group)) * height_;
    table_ = coordinates({start, take(ends, 0, group), group});
  }

  // So that the last tile lies inside.
  Value padded(Value matrix) const {
    return pad(matrix, scalar_like(matrix, 0), {0, 0}, {height_, 0});
  }

  // The last of the state is what `body` replaces.
  Value fold(Values state, const Body& body) const {
    state.insert(state.begin(), table_);
    return for_loop(
               count_, state,
               [&](Value tile, Values now) {
                 const Value zero = scalar_like(tile, 0);
                 const Value entry = flatten(dynamic_slice(now[0], {tile, zero}, {1, 3}));
                 const auto field = [&](int64_t i) {
                   return reshape(slice_dim(entry, 0, i, i + 1), {});
                 };
                 const Value is_inside = places({height_, 1}, 0) < field(1) - field(0);
                 const Take take = [&](Value x) {
                   return select(is_inside,
                                 dynamic_slice(x, {field(0), zero}, {height_, x.size(1)}), 0);
                 };
                 now.back() = body(field(0), field(2), take, {now.begin() + 1, now.end()});
                 return now;
               },
               usual_count_)
        .back();
  }

 private:
  int64_t height_;
  // With half a tile wasted on each group.
  int64_t usual_count_;
  Value count_;
  // For each tile: its first row, its group's end, and its group.
  Value table_;
};

Value matrix_of(Value batch, Value index) {
  const Value zero = scalar_like(index, 0);
  return reshape(dynamic_slice(batch, {index, zero, zero}, with_size(batch.shape(), 0, 1)),
                 {batch.size(1), batch.size(2)});
}

// Each group of the rows of `a` has its own matrix of `b`.
Value by_rows(Value a, Value b, Value ends) {
  const Tiling tiling(ends, a.size(0));
  const Value all = tiling.fold(
      {tiling.padded(a), b, tiling.padded(zeros(a.dtype(), {a.size(0), b.size(2)}))},
      [](Value start, Value group, const Tiling::Take& take, const Values& state) {
        const DType dtype = state[0].dtype();
        const Value rows =
            matmul(take(state[0]), matrix_of(state[1], group), arithmetic_dtype(dtype));
        // The next tile overwrites those past the group's end.
        return dynamic_update_slice(state[2], convert(rows, dtype), {start, scalar_like(start, 0)});
      });
  // Those past the last group are zeros, even if its matrix has an infinity.
  const Value is_inside = places({a.size(0), 1}, 0) < slice_dim(ends, 0, b.size(0) - 1, b.size(0));
  return select(is_inside, slice_dim(all, 0, 0, a.size(0)), 0);
}

// Each group of the terms has its own sum.
Value by_terms(Value a, Value b, Value ends) {
  const Tiling tiling(ends, b.size(0));
  const DType wide = arithmetic_dtype(a.dtype());
  const Value sums =
      tiling.fold({tiling.padded(turned(a)), tiling.padded(b),
                   zeros(wide, {ends.count(), a.size(0), b.size(1)})},
                  [&](Value start, Value group, const Tiling::Take& take, const Values& state) {
                    const Value sum = matrix_of(state[2], group) +
                                      matmul(turned(take(state[0])), take(state[1]), wide);
                    const Value zero = scalar_like(start, 0);
                    return dynamic_update_slice(state[2], unsqueeze(sum, 0), {group, zero, zero});
                  });
  return convert(sums, a.dtype());
}

Value grouped_product(Value a, Value b, Value offsets, Value bias, std::optional<DType> dtype) {
  require_float(a);
  require_same_dtype({a, b});
  const auto has_rank = [](Value x) { return x.rank() == 2 || x.rank() == 3; };
  require(has_rank(a) && has_rank(b) && a.size(-1) == b.size(-2) && !bias &&
              dtype.value_or(a.dtype()) == a.dtype() && !offsets == (a.rank() + b.rank() == 6),
          "unsuitable operands");
  if (!offsets) {
    const Value plain = convert(matmul(a, b, arithmetic_dtype(a.dtype())), a.dtype());
    return suits_cpu_kernel({a, b})
               ? call_cpu_kernel("matmul", "bmk,bkn,->bmn", {a, b, {}}, {plain.type()})[0]
               : plain;
  }
  const int64_t groups = a.rank() == 3 ? a.size(0) : b.rank() == 3 ? b.size(0) : offsets.count();
  require(offsets.type() == Type{DType::kI32, {groups}}, "unsuitable offsets");
  Shape shape{a.size(-2), b.size(-1)};
  if (a.rank() == b.rank()) shape.insert(shape.begin(), groups);
  if (groups == 0 || a.count() == 0 || b.count() == 0) return zeros(a.dtype(), shape);

  const int64_t length = a.rank() == 3 ? b.size(1) : b.rank() == 3 ? a.size(0) : a.size(1);
  const Value before = slice_dim(pad(offsets, scalar_like(offsets, 0), {1}, {0}), 0, 0, groups);
  context().check_values(offsets >= before, "offs must not be negative, nor decrease.");
  const Value ends = clamp(convert(offsets, DType::kI64), 0, length);
  const char* const rule = a.rank() == 3 ? "mk,k.,->m." : b.rank() == 3 ? "k,kn,->n" : "m.,n,->mn";
  if (suits_cpu_kernel({a, b}))
    return call_cpu_kernel("grouped_matmul", rule, {a, b, ends}, {{a.dtype(), shape}})[0];
  if (a.rank() == 3) return turned(by_rows(turned(b), turned(a), ends));
  return b.rank() == 3 ? by_rows(a, b, ends) : by_terms(a, b, ends);
}

INSTEP_LOWER("_grouped_mm", grouped_product);

}  // namespace
}  // namespace instep::lower
