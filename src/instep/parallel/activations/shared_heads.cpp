#include "instep/parallel/activations/shared_heads.h"

#include <numeric>

#include "instep/parallel/activations/split.h"

namespace instep::parallel {

using torch::jit::Stack;

std::optional<Stack> attend_with_copied_heads(const c10::OperatorHandle& op,
                                              std::span<const c10::IValue> arguments) {
  // The key and the value follow it, among the arguments and among the gradients.
  const int first = op.schema().argumentIndexWithName("query").value_or(0);
  const at::Tensor& query = arguments[first].toTensor();
  const at::Tensor& key = arguments[first + 1].toTensor();
  const auto split = Split::of(query);
  if (!split || query.dim() != 4 || key.dim() != 4 || key.numel() == 0) return std::nullopt;
  const int64_t ranks = std::ssize(split->group());
  const int64_t heads = key.size(1);
  const int64_t copies = std::lcm(heads, ranks) / heads;
  const Place by_heads{.dim = 1, .run = query.size(1) / ranks, .period = query.size(1)};
  if (copies == 1 || query.size(1) % (heads * copies) != 0 || split->place_in(query) != by_heads) {
    return std::nullopt;
  }
  Stack stack(arguments.begin(), arguments.end());
  for (const int place : {first + 1, first + 2}) {
    stack[place] = arguments[place].toTensor().repeat_interleave(copies, 1);
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
  if (op.schema().name().ends_with("_backward")) {
    for (const int place : {1, 2}) {
      stack[place] = stack[place].toTensor().unflatten(1, {heads, copies}).sum(2);
    }
  }
  return stack;
}

std::optional<Stack> sum_over_copies(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const auto split = Split::of(x);
  const bool converts = !arguments.back().isNone();
  if (!split || split->place_in(x) || converts || !x.is_floating_point() || x.is_neg() ||
      x.dtype() != split->local().dtype()) {
    return std::nullopt;
  }
  Stack stack(arguments.begin(), arguments.end());
  stack[0] = split->among_zeros().as_strided(x.sizes(), x.strides(), x.storage_offset());
  op.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
  return Stack{reduced_parts({stack[0].toTensor()}, collective::Reduce::kSum, split->group())[0]};
}

}  // namespace instep::parallel
