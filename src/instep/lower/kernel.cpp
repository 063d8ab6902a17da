#include "instep/lower/kernel.h"

#include <algorithm>

namespace instep::lower {

bool suits_cpu_kernel(const Values& operands) {
  return context().target().has_cpu_kernels && std::ranges::all_of(operands, [](Value x) {
           return !x || (is_float(x.dtype()) && x.count() > 0);
         });
}

Values call_cpu_kernel(const std::string& name, const Values& operands, std::vector<Type> results,
                       std::map<std::string, CustomCall::Attribute> attributes) {
  CustomCall call{.target = "instep." + name,
                  .results = std::move(results),
                  .attributes = std::move(attributes)};
  // For each operand: its rank (-1 if it is absent), offset, sizes and strides.
  std::vector<int64_t> views;
  for (const Value x : operands) {
    views.push_back(x ? x.rank() : -1);
    if (!x) continue;
    const auto [storage, strides, offset] = context().strided(x);
    call.operands.push_back(storage);
    views.push_back(offset);
    views.insert(views.end(), x.shape().begin(), x.shape().end());
    views.insert(views.end(), strides.begin(), strides.end());
  }
  call.attributes["views"] = views;
  return call.emit(context());
}

}  // namespace instep::lower
