#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

void require_dense(bool sparse) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !sparse, "The xla device has no sparse gradients. Build the embedding with sparse=False.");
}

// Adds each row of a matrix to the one that `index` names. Rows out of range are skipped.
Value sum_rows(Value rows, Value index, int64_t count) {
  const Type table{rows.dtype(), {count, rows.size(1)}};
  if (count > 0 && suits_cpu_kernel({rows})) {
    return call_cpu_kernel("sum_rows", "rw,r->w", {rows, index}, {table})[0];
  }
  return put(zeros(table.dtype, table.shape), 0, index, rows, add);
}

Value count_rows(Value index, int64_t count) {
  return put(zeros(DType::kI64, {count}), 0, index, full_like(index, 1), add);
}

Value per_count(Value rows, Value counts) {
  return convert(widened(rows) / convert(unsqueeze(maximum(counts, 1), 1), widened(rows).dtype()),
                 rows.dtype());
}

Value embedding(Value weight, Value index, int64_t /*padding*/, bool /*scale_by_frequency*/,
                bool sparse) {
  require_dense(sparse);
  require(weight.rank() == 2, "the table must be a matrix");
  return take(weight, 0, checked(index, weight.size(0)));
}

Value embedding_backward(Value grad, Value index, int64_t rows, int64_t padding,
                         bool scale_by_frequency) {
  index = flatten(as_indices(index));
  index = select(equal(index, padding), -1, index);
  const Value total = sum_rows(reshape(grad, {index.count(), grad.size(-1)}), index, rows);
  return scale_by_frequency ? per_count(total, count_rows(index, rows)) : total;
}

Value renormalize(Value weight, Value index, const Number& most, double order) {
  require(weight.rank() == 2 && std::isfinite(order) && order > 0, "an unusual norm");
  require_float(weight);
  index = flatten(checked(index, weight.size(0), /*from_end=*/true));
  const Value rows = widened(take(weight, 0, index));
  const Value norm = unsqueeze(power(reduce_sum(power(abs(rows), order), {1}), 1 / order), 1);
  const Value limit = most.to(rows.dtype());
  const Value scaled = select(norm > limit, rows * (limit / (norm + 1e-7)), rows);
  return put(weight, 0, index, convert(scaled, weight.dtype()), replace);
}

enum BagMode : uint8_t { kSum, kMean, kMax };

// Returns the bags, and for the backward pass each index's bag, their sizes, and their winners.
Values embedding_bag(Value weight, Value indices, Value offsets, bool scale_by_frequency,
                     int64_t mode, bool sparse, Value sample_weights, bool has_last_offset,
                     int64_t padding) {
  require_dense(sparse);
  require_float(weight);
  require_same_dtype({weight, sample_weights});
  require(weight.rank() == 2 && indices.rank() == 1 && offsets.rank() == 1, "wrong ranks");
  require(!sample_weights || (mode == kSum && sample_weights.shape() == indices.shape()),
          "wrong sample weights");
  require(mode >= kSum && mode <= kMax && !(mode == kMax && scale_by_frequency), "a wrong mode");
  const int64_t bags = offsets.count() - (has_last_offset ? 1 : 0);
  const int64_t length = indices.count();
  const Value index = checked(indices, weight.size(0));
  const Value starts = as_indices(offsets);
  const Value place = places(starts.shape(), 0);
  context().check_values(
      select(equal(place, 0), equal(starts, 0), starts >= take(starts, 0, place - 1)) &
          (starts <= length),
      "offsets must start at 0, never fall, and stay within the indices.");
  const Value bag_of = length == 0 ? index : running_sum(count_rows(starts, length), 0) - 1;
  const Value bag = select(equal(index, padding), -1, bag_of);
  const Value sizes = count_rows(bag, bags);
  Value rows = take(weight, 0, index);
  if (sample_weights) rows = rows * unsqueeze(sample_weights, 1);

  const Shape shape{bags, weight.size(1)};
  Value result = convert(sum_rows(widened(rows), bag, bags), weight.dtype());
  Value winners = sizes;
  if (mode == kMean) result = per_count(result, sizes);
  if (mode == kMax) {
    const Value is_empty = unsqueeze(equal(sizes, 0), 1);
    result = put(broadcast_to(lowest(context(), rows.dtype()), shape), 0, bag, rows, maximum);
    const Value wins =
        select(equal(rows, take(result, 0, bag)) | is_nan(rows), places(rows.shape(), 0), length);
    const Value first = put(zeros(DType::kI64, shape) + length, 0, bag, wins, minimum);
    winners = length == 0 ? first : select(is_empty, 0, take(index, 0, first));
    result = select(is_empty, 0, result);
  }
  const DType word = indices.dtype() == offsets.dtype() ? indices.dtype() : DType::kI64;
  return {result, convert(bag_of, word), convert(sizes, word), convert(winners, word)};
}

// The gradient of each index's bag, and zero for those that are in none.
Value bag_gradients(Value grad, Value bag_of) {
  if (grad.size(0) == 0) return zeros(grad.dtype(), {bag_of.count(), grad.size(1)});
  return select(unsqueeze(bag_of < grad.size(0), 1), take(grad, 0, as_indices(bag_of)), 0);
}

Value embedding_bag_backward(Value grad, Value index, Value /*offsets*/, Value bag_of, Value sizes,
                             Value winners, int64_t rows, bool scale_by_frequency, int64_t mode,
                             bool /*sparse*/, Value sample_weights, int64_t padding) {
  if (mode == kMax) {
    const Value row = select(unsqueeze(equal(sizes, 0), 1), -1, as_indices(winners));
    return put_along(zeros(grad.dtype(), {rows, grad.size(1)}), 0, row, grad, add);
  }
  Value each = bag_gradients(mode == kMean ? per_count(grad, sizes) : grad, bag_of);
  if (sample_weights) each = each * unsqueeze(sample_weights, 1);
  return embedding_backward(each, index, rows, padding, scale_by_frequency);
}

Value sample_weights_backward(Value grad, Value weight, Value index, Value /*offsets*/,
                              Value bag_of, int64_t /*mode*/, int64_t padding) {
  const Value products = widened(bag_gradients(grad, bag_of)) * widened(take(weight, 0, index));
  return convert(select(equal(index, padding), 0, reduce_sum(products, {1})), grad.dtype());
}

INSTEP_LOWER("embedding", embedding);
INSTEP_LOWER("embedding_dense_backward", embedding_backward);
INSTEP_LOWER("embedding_renorm_", renormalize);
INSTEP_LOWER("_embedding_bag", embedding_bag);
INSTEP_LOWER("_embedding_bag_forward_only", embedding_bag);
INSTEP_LOWER("_embedding_bag_backward", embedding_bag_backward);
INSTEP_LOWER("_embedding_bag_per_sample_weights_backward", sample_weights_backward);

}  // namespace
}  // namespace instep::lower
