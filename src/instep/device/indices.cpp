#include "instep/device/indices.h"

#include <algorithm>

#include <ATen/core/Tensor.h>

namespace instep::device {
namespace {

bool is_given(const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); }

bool is_mask(const c10::IValue& index) {
  return is_given(index) && index.toTensor().scalar_type() == at::kBool;
}

// Whether `values` has more than one element in the dimensions before its last `shared`.
bool varies(const at::Tensor& values, int64_t shared) {
  const auto outer = values.sizes().slice(0, std::max<int64_t>(values.dim() - shared, 0));
  return std::ranges::any_of(outer, [](int64_t size) { return size != 1; });
}

}  // namespace

void prepare_indices(std::span<c10::IValue> arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.is_xla()) return;
  const auto given = arguments[1].toListRef();
  const bool has_one_index = std::ranges::count_if(given, is_given) == 1;
  const bool is_write = arguments.size() > 2 && arguments[2].isTensor();
  c10::List<std::optional<at::Tensor>> indices;
  int64_t dim = 0;
  for (const c10::IValue& index : given) {
    const int64_t first = std::exchange(dim, dim + (is_mask(index) ? index.toTensor().dim() : 1));
    if (!is_given(index)) {
      indices.push_back(std::nullopt);
      continue;
    }
    const at::Tensor& tensor = index.toTensor();
    if (is_mask(index)) {
      // Left as they were, the arguments get eager's error.
      if (dim == first || dim > self.dim()) return;
      if (self.sizes().slice(first, tensor.dim()) != tensor.sizes()) return;
    }
    if (!is_mask(index) ||
        (has_one_index && is_write && !varies(arguments[2].toTensor(), self.dim() - dim))) {
      indices.push_back(tensor.to(self.device()));
      continue;
    }
    for (const at::Tensor& column : tensor.nonzero().to(self.device()).unbind(1)) {
      indices.push_back(column);
    }
  }
  arguments[1] = indices;
}

}  // namespace instep::device
