#include "instep/device/descent.h"

#include <algorithm>

namespace instep::device {
namespace {

using Form = graph::Descent::Form;

bool reduces_first_dim(const lower::Arguments& arguments) {
  const std::optional<int> place = arguments.schema.argumentIndexWithName("dim");
  if (!place || arguments.values[*place].isNone()) return true;
  const c10::IValue& given = arguments.values[*place];
  const std::vector<int64_t> dims =
      given.isInt() ? std::vector{given.toInt()} : given.toIntVector();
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
    return reduces_first_dim(arguments) ? Form::kBatchMean : Form::kLinear;
  }
  if (name == "sum" && tensors == 1) {
    return reduces_first_dim(arguments) ? Form::kBatchSum : Form::kLinear;
  }
  const bool reduces =
      is_one_of({"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "kthvalue", "var",
                 "std", "var_mean", "std_mean", "prod", "nansum", "logsumexp", "linalg_vector_norm",
                 "count_nonzero", "any", "all"});
  if (reduces && tensors == 1 && reduces_first_dim(arguments)) return Form::kBatchReduction;
  // As in x.T @ x.
  if (name == "mm" && arguments.tensors[0]->stride(0) < arguments.tensors[0]->stride(1))
    return Form::kBatchReduction;
  const bool is_linear =
      is_one_of({"add", "sub", "rsub", "neg", "copy", "cat", "collective_inputs"}) ||
      (is_one_of({"lerp"}) && tensors == 2) || (is_one_of({"mul"}) && tensors == 1) ||
      (is_one_of({"div"}) && tensors == 1 && arguments.values.size() == 2 &&
       arguments.items[0].kind == lower::Arguments::Item::Kind::kTensor);
  return is_linear ? Form::kLinear : Form::kOther;
}

}  // namespace

graph::Descent descent_of(const lower::Arguments& arguments, const lower::Plan& plan) {
  const bool is_collective = plan.fragment && plan.fragment->has_effect;
  const auto is_a_part = [](const auto& x) {
    return x->defined() && x->has_storage() && x->nbytes() < x->storage().nbytes();
  };
  return {
      .form = is_collective ? Form::kCollective : form_of(arguments),
      .writes_a_part = !plan.writes.empty() && std::ranges::any_of(arguments.tensors, is_a_part),
      .is_random = plan.is_random};
}

graph::Lineage lineage_of(const at::Tensor& tensor) {
  Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  if (!storage.is_on_host()) return storage.value() ? storage.value()->lineage : graph::Lineage{};
  return storage.is_uploaded() ? graph::Lineage{.extent = storage.value()->lineage.extent}
                               : graph::Lineage{};
}

void set_lineage(const at::Tensor& tensor, const graph::Lineage& lineage) {
  Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  if (storage.value()) storage.value()->lineage = lineage;
}

}  // namespace instep::device
