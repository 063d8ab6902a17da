#include "instep/parallel/activations/rules.h"

#include <algorithm>
#include <unordered_map>

#include "instep/device/ivalues.h"

namespace instep::parallel {
namespace {

constexpr std::string_view kLabels = "abcdefghijkl";
constexpr std::string_view kBroadcastLabels = "ABCDEFGHIJKL";

struct Call {
  // None if the op has no such argument.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> place = schema.argumentIndexWithName(name);
    return place ? arguments[*place] : c10::IValue();
  }

  std::string labels() const { return std::string(kLabels.substr(0, rank)); }

  // Those that `dim` names. With none named, an op acts on all.
  std::vector<int64_t> dims() const {
    const c10::IValue given = (*this)["dim"];
    std::vector<int64_t> dims;
    if (!given.isNone()) dims = given.isInt() ? std::vector{given.toInt()} : given.toIntVector();
    for (int64_t& dim : dims) dim = c10::maybe_wrap_dim(dim, rank);
    return dims.empty() ? hlo::dim_range(0, rank) : dims;
  }

  std::string labels_but(const std::vector<int64_t>& indivisible) const {
    std::string result = labels();
    for (const int64_t dim : indivisible) result[dim] = Rule::kIndivisible;
    return result;
  }

  const c10::FunctionSchema& schema;
  std::span<const c10::IValue> arguments;
  // That of the first argument.
  int64_t rank = 0;
};

Rule pointwise(const Call& /*call*/) {
  const std::string labels(kBroadcastLabels);
  return {.arguments = {labels}, .results = {labels}, .is_pointwise = true};
}

// As softmax.
Rule along_a_dim(const Call& call) {
  const std::string labels = call.labels_but(call.dims());
  return {.arguments = {labels}, .results = {labels}};
}

Rule selection(const Call& call) {
  Rule rule = along_a_dim(call);
  rule.arguments.emplace_back();
  return rule;
}

Rule padding(const Call& call) {
  const std::vector<int64_t> amounts = call["pad"].toIntVector();
  std::vector<int64_t> padded;
  for (int64_t i = 0; i < std::min(std::ssize(amounts), 2 * call.rank); ++i) {
    if (amounts[i] != 0) padded.push_back(call.rank - 1 - i / 2);
  }
  return {.arguments = {call.labels_but(padded)}, .results = {call.labels_but(padded)}};
}

Rule concatenation(const Call& call) {
  return {.arguments = {call.labels()}, .results = {call.labels()}, .sizes = Rule::Sizes::kSummed};
}

Rule reduction(const Call& call) {
  Rule rule = along_a_dim(call);
  const c10::IValue keeps_dims = call["keepdim"];
  if (keeps_dims.isNone() || !keeps_dims.toBool()) std::erase(rule.results[0], Rule::kIndivisible);
  return rule;
}

// One that the ranks can finish from their parts' results.
template <collective::Reduce kReduce>
Rule linear_reduction(const Call& call) {
  return {.arguments = {call.labels()}, .results = reduction(call).results, .reduce = kReduce};
}

std::string normalized_labels(const Call& call) {
  const auto normalized = static_cast<int64_t>(call["normalized_shape"].toListRef().size());
  return call.labels_but(hlo::dim_range(std::max<int64_t>(call.rank - normalized, 0), call.rank));
}

Rule layer_norm(const Call& call) {
  const std::string x = normalized_labels(call);
  return {.arguments = {x, ""}, .results = {x}};
}

Rule layer_norm_backward(const Call& call) {
  const std::string x = normalized_labels(call);
  return {.arguments = {x, x, "", x, x, ""}, .results = {x, ""}};
}

Rule attention(const Call& /*call*/) {
  return {.arguments = {"bh__", "bh__", "bh__", "BH__"},
          .results = {"bh__", "bh_"},
          .sizes = Rule::Sizes::kGrouped};
}

Rule attention_backward(const Call& /*call*/) {
  return {.arguments = {"bh__", "bh__", "bh__", "bh__", "bh__", "bh_", "BH__"},
          .results = {"bh__"},
          .sizes = Rule::Sizes::kGrouped};
}

// Instep's own op and its derivative. Its arguments start alike.
Rule own_attention(const Call& call) {
  Rule rule{.arguments = {"bh__", "bh__", "bh__", "BH__", "bh", "", "", "", "bh__", "bh__", "bh_"},
            .results = {"bh__"},
            .sizes = Rule::Sizes::kGrouped};
  if (call["grad"].isNone()) rule.results.emplace_back("bh_");
  return rule;
}

using MakeRule = Rule (*)(const Call&);

std::unordered_map<std::string_view, MakeRule> rules_by_name() {
  std::unordered_map<std::string_view, MakeRule> rules{
      {"mm", [](const Call&) { return Rule{{"mk", "kn"}, {"mn"}}; }},
      {"bmm", [](const Call&) { return Rule{{"bmk", "bkn"}, {"bmn"}}; }},
      // Every rank would add the first argument to its part of the sum.
      {"addmm", [](const Call&) { return Rule{{"MN", "m_", "_n"}, {"mn"}}; }},
      {"baddbmm", [](const Call&) { return Rule{{"BMN", "bm_", "b_n"}, {"bmn"}}; }},
      {"sum", linear_reduction<collective::Reduce::kSum>},
      {"mean", linear_reduction<collective::Reduce::kMean>},
      {"cat", concatenation},
      {"index_select", selection},
      {"constant_pad_nd", padding},
      {"native_layer_norm", layer_norm},
      {"native_layer_norm_backward", layer_norm_backward},
      {"attention", own_attention},
      {"attention_backward", own_attention},
      {"_scaled_dot_product_flash_attention_for_cpu", attention},
      {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},
  };
  const auto add = [&](MakeRule rule, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) rules.emplace(name, rule);
  };
  // Those that may lack PyTorch's tag.
  add(pointwise, {"copy",
                  "fill",
                  "zero",
                  "masked_fill",
                  "native_dropout_backward",
                  "elu",
                  "elu_backward",
                  "gelu",
                  "gelu_backward",
                  "hardsigmoid",
                  "hardsigmoid_backward",
                  "hardswish",
                  "hardswish_backward",
                  "hardtanh",
                  "hardtanh_backward",
                  "leaky_relu",
                  "leaky_relu_backward",
                  "mish",
                  "mish_backward",
                  "silu_backward",
                  "softplus",
                  "softplus_backward"});
  add(along_a_dim,
      {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
       "_log_softmax_backward_data", "cumsum", "cumprod", "glu", "glu_backward", "sort", "topk"});
  add(reduction, {"amax", "amin", "max", "min", "argmax", "argmin", "all", "any", "var", "std",
                  "var_mean", "std_mean", "linalg_vector_norm"});
  return rules;
}

}  // namespace

std::optional<Rule> rule_for(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) {
  static const auto kRules = rules_by_name();
  Call call{.schema = op.schema(), .arguments = arguments};
  if (std::ranges::any_of(call.schema.arguments(), &c10::Argument::is_out)) return std::nullopt;
  if (op.hasTag(at::Tag::pointwise)) return pointwise(call);
  std::string_view name = call.schema.name();
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = kRules.find(name);
  if (found == kRules.end()) return std::nullopt;
  device::for_each_tensor(arguments.first(1),
                          [&](const at::Tensor& x) { call.rank = std::max(call.rank, x.dim()); });
  if (call.rank == 0 || call.rank > std::ssize(kLabels)) return std::nullopt;
  return found->second(call);
}

}  // namespace instep::parallel
