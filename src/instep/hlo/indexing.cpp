#include "instep/hlo/indexing.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "instep/hlo/division.h"
#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"
#include "instep/hlo/syntax.h"

namespace instep::hlo {
namespace {

Type picked_type(Value x, Value indices) {
  require(is_integer(indices.dtype()) && indices.size(-1) <= x.rank(), "cannot index ", x.type(),
          " by ", indices.type());
  Type picked{x.dtype(), {indices.shape().begin(), indices.shape().end() - 1}};
  picked.shape.insert(picked.shape.end(), x.shape().begin() + indices.size(-1), x.shape().end());
  for (int64_t dim = 0; dim < indices.size(-1); ++dim) {
    require(x.size(dim) > 0 || indices.count() == 0, "cannot index ", x.type());
  }
  return picked;
}

// `words` are those of a rule for the three operands, in which capitals are of the updates alone.
Value emit_scatter(Values operands, std::array<std::string, 3> words, const Combine& combine,
                   Attributes attributes = {}) {
  Builder& builder = operands[0].builder();
  const Type type = operands[0].type();
  Block region = combiner(builder, type.dtype, combine);
  const bool replaces = region.instructions.empty();
  const bool sums = region.instructions.size() == 1 && type.dtype != DType::kBool &&
                    region.instructions[0].name == "stablehlo.add";
  // A rule inside a loop would go unseen.
  const bool stays_whole = builder.is_partitioned() && builder.is_in_region();
  for (Value& x : operands) x = stays_whole ? constrained(x, Sharding::whole()) : x;
  const Value result = builder.emit("stablehlo.scatter", operands, {type}, std::move(attributes),
                                    {std::move(region)})[0];
  if (stays_whole) return constrained(result, Sharding::whole());
  if (builder.is_partitioned()) {
    std::string rule = text(sums ? "+" : "", join(words, ","), "->", words[0]);
    // Only sums can be made from parts of the updates.
    if (!sums) std::ranges::replace_if(rule, [](char c) { return c >= 'A' && c <= 'Z'; }, '.');
    builder.divide_by(std::move(rule));
  }
  // XLA would start the sums from what is added to them later.
  return replaces ? result : builder.pin(result);
}

}  // namespace

Value gather(Value x, Value indices) {
  const Type picked = picked_type(x, indices);
  if (element_count(picked.shape) == 0) return broadcast_to(scalar_like(x, 0), picked.shape);
  return x.builder().emit("stablehlo.gather", {x, indices}, {picked})[0];
}

Value scatter(Value x, Value indices, Value updates, const Combine& combine) {
  const Type picked = picked_type(x, indices);
  require(updates.type() == picked, "cannot scatter ", updates.type(), " for ", picked);
  if (updates.count() == 0) return x;
  std::string batch = letters_for(indices.rank() - 1);
  for (char& letter : batch) letter = static_cast<char>(std::toupper(letter));
  const std::string slice = letters_for(x.rank() - indices.size(-1));
  return emit_scatter({x, indices, updates},
                      {std::string(indices.size(-1), '.') + slice, batch + ".", batch + slice},
                      combine);
}

bool suits_batches(Value x, int64_t dim, Value index) {
  if (!x.builder().is_partitioned() || index.rank() != x.rank() || index.count() == 0) return false;
  const Dims others = other_dims(x.rank(), {dim});
  return x.count() > 0 && pick(x.shape(), others) == pick(index.shape(), others);
}

Value gather_in_batches(Value x, int64_t dim, Value index) {
  const std::string others = join(other_dims(x.rank(), {dim}));
  return x.builder().emit(
      "stablehlo.gather", {x, unsqueeze(index, x.rank())}, {{x.dtype(), index.shape()}},
      verbatim(text("dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [", dim,
                    "], operand_batching_dims = [", others, "], start_indices_batching_dims = [",
                    others, "], start_index_map = [", dim, "], index_vector_dim = ", x.rank(),
                    ">, slice_sizes = ", array_attribute(Shape(x.rank(), 1)))))[0];
}

Value scatter_in_batches(Value x, int64_t dim, Value index, Value updates, const Combine& combine) {
  require(updates.type() == Type{x.dtype(), index.shape()}, "cannot scatter ", updates.type());
  std::string given = letters_for(x.rank());
  given[dim] = 'A';
  const std::string others = join(other_dims(x.rank(), {dim}));
  return emit_scatter(
      {x, unsqueeze(index, x.rank()), updates}, {letters_for(x.rank(), dim), given + ".", given},
      combine,
      verbatim(text("scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [", dim,
                    "], input_batching_dims = [", others, "], scatter_indices_batching_dims = [",
                    others, "], scatter_dims_to_operand_dims = [", dim,
                    "], index_vector_dim = ", x.rank(), ">")));
}

}  // namespace instep::hlo
