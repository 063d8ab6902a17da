// The distances between rows. XLA fuses the differences into their sums, and stores none.

#include <cmath>

#include "instep/lower/arrays.h"
#include "instep/lower/matrices.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

// Along the last dimension.
Value length_of(Value differences, double p) {
  require(p >= 0, "a negative power");
  const Dims last{differences.rank() - 1};
  const Value sizes = abs(differences);
  if (p == 0) return reduce_sum(minimum(ceil(sizes), 1), last);
  if (p == 1) return reduce_sum(sizes, last);
  if (p == 2) return sqrt(reduce_sum(sizes * sizes, last));
  if (std::isinf(p)) return maximum(reduce_max(sizes, last), 0);
  return power(reduce_sum(power(sizes, p), last), 1 / p);
}

// The gradient of the differences.
Value length_backward(Value grad, Value differences, double p, Value length) {
  grad = unsqueeze(grad, grad.rank());
  length = unsqueeze(length, length.rank());
  if (p == 0) return zeros(grad.dtype(), differences.shape());
  const Value share = std::isinf(p) ? convert(equal(abs(differences), length), grad.dtype())
                                    : power(abs(differences) / length, p - 1);
  return select(equal(differences, 0), 0, grad * sign(differences) * share);
}

Value all_differences(Value a, Value b) {
  require_matrices({a, b});
  require(a.size(-1) == b.size(-1), "the sizes differ");
  broadcast_batches(a, b);
  return unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
}

// Each row with each later one, in order.
struct RowPairs {
  explicit RowPairs(Value x) {
    require_matrices({x});
    require(x.rank() == 2, "expected a matrix");
    const int64_t count = x.size(0);
    const Value row = places({count}, 0);
    const Value starts = row * count - row * (row + 1) / 2;
    const Value pair = places({count * (count - 1) / 2}, 0);
    first = search_sorted(starts, pair, /*right=*/true) - 1;
    second = pair - take(starts, 0, first) + first + 1;
    differences = take(x, 0, first) - take(x, 0, second);
  }

  Value first;
  Value second;
  Value differences;
};

INSTEP_LOWER_OFF_CPU("_cdist_forward", [](Value a, Value b, double p) {
  return length_of(all_differences(a, b), p);
});
INSTEP_LOWER_OFF_CPU("_cdist_backward", [](Value grad, Value a, Value b, double p,
                                           Value distances) {
  const Value grads = length_backward(grad, all_differences(a, b), p, distances);
  return reduce_sum(grads, {grads.rank() - 2});
});
INSTEP_LOWER_OFF_CPU("_pdist_forward",
                     [](Value x, double p) { return length_of(RowPairs(x).differences, p); });
INSTEP_LOWER_OFF_CPU("_pdist_backward", [](Value grad, Value x, double p, Value distances) {
  const RowPairs pairs(x);
  const Value grads = length_backward(grad, pairs.differences, p, distances);
  return put(put(zeros(x.dtype(), x.shape()), 0, pairs.first, grads, add), 0, pairs.second, -grads,
             add);
});

}  // namespace
}  // namespace instep::lower
