#include "instep/device/descent.h"

#include <algorithm>

namespace instep::device {
namespace {

using Form = graph::Descent::Form;

bool averages_first_dim(const lower::Arguments& arguments) {
  if (arguments.values.size() < 2 || !arguments.values[1].isIntList()) return true;
  const std::vector<int64_t> dims = arguments.values[1].toIntVector();
  const int64_t rank = arguments.tensors[0]->dim();
  return dims.empty() || std::ranges::count(dims, 0) + std::ranges::count(dims, -rank) > 0;
}

Form form_of(const lower::Arguments& arguments) {
  std::string_view name = arguments.schema.name();
  name.remove_prefix(name.rfind(':') + 1);
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name.substr(0, name.find_last_not_of('_') + 1)) > 0;
  };
  const size_t tensors = arguments.tensors.size();
  if (name == "mean" && tensors == 1) {
    return averages_first_dim(arguments) ? Form::kBatchMean : Form::kLinear;
  }
  const bool is_linear =
      is_one_of({"add", "sub", "rsub", "neg", "copy", "cat", "sum", "collective_inputs"}) ||
      (is_one_of({"lerp"}) && tensors == 2) || (is_one_of({"mul"}) && tensors == 1) ||
      (is_one_of({"div"}) && tensors == 1 && arguments.values.size() == 2 &&
       arguments.items[0].kind == lower::Arguments::Item::Kind::kTensor);
  return is_linear ? Form::kLinear : Form::kOther;
}

}  // namespace

graph::Descent descent_of(const lower::Arguments& arguments, const lower::Plan& plan) {
  const bool is_collective = plan.fragment && plan.fragment->has_effect;
  return {.form = is_collective ? Form::kCollective : form_of(arguments),
          .is_random = plan.is_random};
}

graph::Lineage lineage_of(const at::Tensor& tensor) {
  Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  return storage.is_on_host() || !storage.value() ? graph::Lineage{} : storage.value()->lineage;
}

void set_lineage(const at::Tensor& tensor, graph::Lineage lineage) {
  Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  if (storage.value()) storage.value()->lineage = lineage;
}

}  // namespace instep::device
