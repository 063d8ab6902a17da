#include "instep/collective/rehearsed.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "instep/lower/dtype.h"
#include "instep/runtime/rehearsal.h"

namespace instep::collective {
namespace {

using runtime::HostData;

std::span<std::byte> memory_of(const at::Tensor& contiguous) {
  return {static_cast<std::byte*>(contiguous.data_ptr()), contiguous.nbytes()};
}

HostData::Arrays meet_on_host(const Collective& collective, const std::vector<hlo::Type>& types,
                              const HostData::Arrays& arrays, const RunOnStream& run) {
  const Collective vote{.name = collective.name,
                        .kind = Kind::kAllReduce,
                        .group = collective.group,
                        .line = collective.line};
  const at::Tensor unknown = at::scalar_tensor(std::ranges::count(arrays, nullptr), at::kLong);
  if (run(vote, {unknown})[0].is_nonzero()) return {};
  Tensors inputs;
  // A fragment neither takes nor gives an empty array.
  for (auto array = arrays.begin(); const hlo::Type& type : types) {
    const at::Tensor& x =
        inputs.emplace_back(at::empty(type.shape, lower::scalar_type_of(type.dtype)));
    if (x.numel() > 0) std::ranges::copy(**array++, memory_of(x).begin());
  }
  HostData::Arrays results;
  for (at::Tensor output : run(collective, inputs)) {
    if (output.numel() == 0) continue;
    output = output.contiguous();
    const std::span bytes = memory_of(output);
    results.push_back(std::make_shared<const HostData::Bytes>(bytes.begin(), bytes.end()));
  }
  return results;
}

}  // namespace

void teach_rehearsal(const Collective& collective, const Tensors& inputs, RunOnStream run) {
  const auto& rehearsal = runtime::Rehearsal::current();
  if (!rehearsal) return;
  std::vector<hlo::Type> types;
  for (const at::Tensor& x : inputs) types.push_back(lower::type_of(x));
  rehearsal->host_data().learn(
      collective.meeting(types).description,
      [collective, types, run = std::move(run)](const HostData::Arrays& arrays) {
        return meet_on_host(collective, types, arrays, run);
      });
}

}  // namespace instep::collective
