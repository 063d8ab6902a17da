#include "instep/hlo/movement.h"

#include <algorithm>

namespace instep::hlo {
namespace {

void require_one_per_dim(std::string_view name, Value x, size_t count) {
  require(std::ssize(x.shape()) == static_cast<int64_t>(count), name, " of ", x.type(), " got ",
          count, " bounds");
}

void require_block(std::string_view name, Value x, const Values& start, const Shape& sizes) {
  require_one_per_dim(name, x, start.size());
  require_one_per_dim(name, x, sizes.size());
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    require(sizes[dim] <= x.size(dim), name, " of [", join(sizes), "] in ", x.type());
    require(start[dim].rank() == 0 && is_integer(start[dim].dtype()) &&
                start[dim].dtype() == start[0].dtype(),
            name, " starts at ", start[dim].type());
  }
}

}  // namespace

Value iota(Builder& builder, const Type& type, int64_t dim) {
  require(dim >= 0 && dim < type.rank() && type.dtype != DType::kBool, "iota along ", dim, " of ",
          type);
  return builder.emit("stablehlo.iota", {}, {type}, {{"iota_dimension", dim}})[0];
}

Value reshape(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  require(x.count() == element_count(shape), "cannot reshape ", x.type(), " to [", join(shape),
          "]");
  return x.builder().emit("stablehlo.reshape", {x}, {{x.dtype(), shape}})[0];
}

Value unsqueeze(Value x, int64_t dim) {
  require(dim >= 0 && dim <= x.rank(), "cannot insert dimension ", dim, " in ", x.type());
  Shape shape = x.shape();
  shape.insert(shape.begin() + dim, 1);
  return reshape(x, shape);
}

Value transpose(Value x, const Dims& permutation) {
  require(other_dims(x.rank(), permutation).empty(), "[", join(permutation), "] does not permute ",
          x.type());
  if (std::ranges::is_sorted(permutation)) return x;
  return x.builder().emit("stablehlo.transpose", {x}, {{x.dtype(), pick(x.shape(), permutation)}},
                          {{"permutation", permutation}})[0];
}

Value move_dim(Value x, int64_t from, int64_t to) {
  Dims permutation = other_dims(x.rank(), {from});
  require(to >= 0 && to < x.rank(), "no dimension ", to, " in ", x.type());
  permutation.insert(permutation.begin() + to, from);
  return transpose(x, permutation);
}

Value reverse(Value x, const Dims& dims) {
  if (std::ssize(other_dims(x.rank(), dims)) == x.rank()) return x;
  return x.builder().emit("stablehlo.reverse", {x}, {x.type()}, {{"dimensions", dims}})[0];
}

Value broadcast_in_dim(Value x, const Shape& shape, const Dims& dims) {
  require_one_per_dim("broadcast", x, dims.size());
  const Shape targets = pick(shape, dims);
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    require(x.size(dim) == 1 || x.size(dim) == targets[dim], "cannot broadcast ", x.type(), " to [",
            join(shape), "]");
  }
  if (x.shape() == shape && std::ranges::is_sorted(dims)) return x;
  return x.builder().emit("stablehlo.broadcast_in_dim", {x}, {{x.dtype(), shape}},
                          {{"broadcast_dimensions", dims}})[0];
}

Value broadcast_to(Value x, const Shape& shape) {
  return broadcast_in_dim(x, shape, dim_range(std::ssize(shape) - x.rank(), std::ssize(shape)));
}

Value slice(Value x, const Shape& start, const Shape& limit, Shape strides) {
  if (strides.empty()) strides.assign(x.rank(), 1);
  for (const size_t count : {start.size(), limit.size(), strides.size()}) {
    require_one_per_dim("slice", x, count);
  }
  Shape shape;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    require(start[dim] >= 0 && start[dim] <= limit[dim] && limit[dim] <= x.size(dim) &&
                strides[dim] > 0,
            "slice [", join(start), "] to [", join(limit), "] of ", x.type());
    shape.push_back((limit[dim] - start[dim] + strides[dim] - 1) / strides[dim]);
  }
  if (shape == x.shape()) return x;
  return x.builder().emit(
      "stablehlo.slice", {x}, {{x.dtype(), shape}},
      {{"start_indices", start}, {"limit_indices", limit}, {"strides", strides}})[0];
}

Value slice_dim(Value x, int64_t dim, int64_t start, int64_t limit, int64_t stride) {
  require(dim >= 0 && dim < x.rank(), "no dimension ", dim, " in ", x.type());
  Shape starts(x.rank(), 0);
  Shape limits = x.shape();
  Shape strides(x.rank(), 1);
  starts[dim] = start;
  limits[dim] = limit;
  strides[dim] = stride;
  return slice(x, starts, limits, strides);
}

Value dynamic_slice(Value x, const Values& start, const Shape& sizes) {
  require_block("dynamic_slice", x, start, sizes);
  if (sizes == x.shape()) return x;
  Values operands{x};
  operands.insert(operands.end(), start.begin(), start.end());
  return x.builder().emit("stablehlo.dynamic_slice", operands, {{x.dtype(), sizes}},
                          {{"slice_sizes", sizes}})[0];
}

Value dynamic_update_slice(Value x, Value update, const Values& start) {
  require_block("dynamic_update_slice", x, start, update.shape());
  require(x.dtype() == update.dtype(), "cannot update ", x.type(), " with ", update.type());
  if (update.shape() == x.shape()) return update;
  Values operands{x, update};
  operands.insert(operands.end(), start.begin(), start.end());
  return x.builder().emit("stablehlo.dynamic_update_slice", operands, {x.type()})[0];
}

Value concatenate(const Values& parts, int64_t dim) {
  require(!parts.empty(), "nothing to concatenate");
  const Dims kept = other_dims(parts[0].rank(), {dim});
  Type type = parts[0].type();
  type.shape[dim] = 0;
  for (const Value part : parts) {
    require(part.dtype() == type.dtype && part.rank() == type.rank() &&
                pick(part.shape(), kept) == pick(type.shape, kept),
            "cannot concatenate ", parts[0].type(), " and ", part.type(), " along ", dim);
    type.shape[dim] += part.size(dim);
  }
  if (parts.size() == 1) return parts[0];
  return parts[0].builder().emit("stablehlo.concatenate", parts, {type}, {{"dimension", dim}})[0];
}

Value pad(Value x, Value fill, const Shape& low, const Shape& high, Shape interior) {
  if (interior.empty()) interior.assign(x.rank(), 0);
  for (const size_t count : {low.size(), high.size(), interior.size()}) {
    require_one_per_dim("pad", x, count);
  }
  require(fill.type() == Type{.dtype = x.dtype()}, "cannot pad ", x.type(), " with ", fill.type());
  Shape shape = x.shape();
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    shape[dim] += low[dim] + high[dim] + std::max<int64_t>(shape[dim] - 1, 0) * interior[dim];
  }
  return x.builder().emit(
      "stablehlo.pad", {x, fill}, {{x.dtype(), shape}},
      {{"edge_padding_low", low}, {"edge_padding_high", high}, {"interior_padding", interior}})[0];
}

}  // namespace instep::hlo
