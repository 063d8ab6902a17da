#include "instep/lower/attention/attention.h"

#include "instep/lower/arrays.h"

namespace instep::lower {

Type Attention::rows() const { return {scale.dtype(), pick(query.shape(), {0, 1, 2})}; }

Type Attention::pairs() const { return {scale.dtype(), with_size(query.shape(), 3, key.size(2))}; }

Type Attention::output_type() const {
  return {query.dtype(), with_size(query.shape(), 3, value.size(3))};
}

Value Attention::per_key_head(Value x) const {
  return reduce_sum(
      reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1), x.size(2), x.size(3)}), {2});
}

}  // namespace instep::lower
